"""Any ONNX operator, by its name."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.expr.dimensions import OpenSize, size_scalar, size_vector
from strida.expr.expression import Expr
from strida.expr.recording import as_dtype, const, infer_and_record
from strida.expr.trace import TracedOp
from strida.ir.dtypes import DType, is_float, onnx_number
from strida.ir.graph import OPSET, Graph, Node
from strida.ops import functions

if TYPE_CHECKING:
    from onnx.defs import OpSchema


def op(name: str, /, *inputs: Any, outputs: int | None = None, opset: int | None = None, **attributes: Any) -> Any:
    """The result of the operator "Name" or "domain::Name". An input or attribute that is None is left out.

    It gives the outputs that the operator requires, several as a tuple. `outputs` asks for a tuple of so many.
    """
    if not isinstance(name, str):
        raise ModelError(f'op takes the name of an operator first, such as "TopK", not {name!r}')
    if outputs is not None and (not isinstance(outputs, int) or outputs < 1):
        raise ModelError(f"outputs is a count of at least 1, not {outputs!r}")
    domain, _, name = name.rpartition("::")
    domain = "" if domain == "ai.onnx" else domain
    opset = opset or _usual_opset(domain, name)
    node = Node(name, [], [], domain=domain, opset=opset)
    functions.check_supported(Graph(nodes=[node]))
    schema = functions.definition(node)
    _check_takes_tensors(name, schema)
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    operands = _operands(inputs, schema)
    node.attributes = {key: _attribute(key, value, schema) for key, value in attributes.items() if value is not None}
    node.inputs = ["" if x is None else f"x{place}" for place, x in enumerate(operands)]
    node.outputs = [f"y{place}" for place in range(outputs or _required_outputs(node, operands, schema))]
    if violation := functions.violation(node, [None if x is None else x._abstract.info("") for x in operands]):
        raise ModelError(f"{name}: invalid inputs or attributes: {violation}")
    results = infer_and_record(TracedOp(name, operands, node.attributes, domain=domain, opset=opset), len(node.outputs))
    for y in results:
        as_dtype(y.dtype)
    return results[0] if outputs is None and len(results) == 1 else tuple(results)


@functools.cache
def _versions() -> dict[tuple[str, str], list[int]]:
    from onnx import defs

    versions: dict[tuple[str, str], list[int]] = {}
    for schema in defs.get_all_schemas_with_history():
        if not schema.deprecated:
            versions.setdefault((schema.domain, schema.name), []).append(schema.since_version)
    return versions


def _usual_opset(domain: str, name: str) -> int:
    versions = _versions().get((domain, name), [1])
    return max(versions) if domain else max(OPSET, min(versions))


def _check_takes_tensors(name: str, schema: OpSchema | None) -> None:
    if schema is None:
        return
    if any(_kind(key, schema) == "GRAPH" for key in schema.attributes):
        raise UnsupportedError(f"{name} takes a graph; use cond or while_loop")
    for parameter in (*schema.inputs, *schema.outputs):
        if not any(kind.startswith("tensor") for kind in parameter.types):
            raise UnsupportedError(f"expressions are tensors, but {parameter.name!r} of {name} is not")


def _operands(inputs: Sequence[Any], schema: OpSchema | None) -> list[Expr | None]:
    """Python's numbers take the type of a tensor with which the operator's definition has them agree."""
    formal = [parameter.type_str for parameter in schema.inputs] if schema else []
    constraints = [formal[min(place, len(formal) - 1)] if formal else str(place) for place in range(len(inputs))]
    firm: dict[str, DType] = {"tensor(float)": np.dtype("float32"), "tensor(int64)": np.dtype("int64")}
    firm |= {key: x.dtype for key, x in zip(constraints, inputs, strict=True) if hasattr(x, "dtype")}
    return [_operand(x, firm.get(key)) for key, x in zip(constraints, inputs, strict=True)]


def _operand(value: Any, dtype: DType | None) -> Expr | None:
    if value is None or isinstance(value, Expr):
        return value
    if isinstance(value, OpenSize):
        x = size_scalar(value)
    elif isinstance(value, list | tuple) and any(isinstance(size, OpenSize | Expr) for size in value):
        x = size_vector(value)
    else:
        x = const(value)
        truncates = dtype is not None and is_float(x.dtype) and not is_float(dtype) and np.size(value)
        return x if dtype is None or truncates or hasattr(value, "dtype") else const(value, dtype)
    return x if dtype is None else x.astype(dtype)


def _kind(key: str, schema: Any) -> str:
    """ONNX's name for the attribute's type, if it defines one."""
    return str(schema.attributes[key].type.name) if schema and key in schema.attributes else ""


def _attribute(key: str, value: Any, schema: OpSchema | None) -> Any:
    """As a reader of ONNX files would give it."""
    kind = _kind(key, schema)
    if isinstance(value, Expr | OpenSize):
        raise ModelError(f"the attribute {key} must be known before the run, but it is {value!r}")
    if kind == "TENSOR" or (isinstance(value, np.ndarray) and not kind):
        return const(value)._abstract.array
    if isinstance(value, np.dtype | type):
        return onnx_number(as_dtype(value))
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_attribute(key, item, schema) for item in value]
    if not isinstance(value, int | float | str):
        raise ModelError(f"the attribute {key} is a {type(value).__name__}; expected numbers, text or an array")
    return (float if kind.startswith("FLOAT") else int)(value) if isinstance(value, int) else value


def _required_outputs(node: Node, operands: Sequence[Expr | None], schema: OpSchema | None) -> int:
    if (node.domain, node.op) == ("", "Split"):
        lengths = operands[1] if len(operands) > 1 else None
        return int(node.attributes.get("num_outputs", 1)) if lengths is None else len(lengths)
    return max(schema.min_output, 1) if schema else 1
