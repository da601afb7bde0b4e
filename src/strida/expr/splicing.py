"""Calls of a loaded model on expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from strida.errors import InputError, StridaError, UnsupportedError
from strida.expr.expression import Expr
from strida.expr.promotion import as_expr
from strida.expr.recording import SHORTEST_AXIS, const, record
from strida.expr.trace import MODEL, TracedOp, current_block
from strida.ir.dtypes import is_float
from strida.ir.graph import Graph, TensorInfo
from strida.ir.sizes import Sym
from strida.ops.context import NeedsHost
from strida.ops.inference import AbstractValue, infer_graph, open_size
from strida.runtime.inputs import as_array, describe


def splice(graph: Graph, inputs: Mapping[str, Any]) -> list[Expr]:
    """The outputs of `graph`, in order. Each call has state of its own, which starts as the model's is now."""
    names = [info.name for info in graph.inputs]
    if inputs.keys() != set(names):
        raise InputError(f"the model takes {', '.join(map(repr, names))}, but got {', '.join(map(repr, inputs))}")
    if others := [info for info in graph.inputs + graph.outputs if info.kind != "tensor"]:
        raise UnsupportedError(f"expressions are tensors, but the model's {others[0].name!r} is not")
    if graph.state and current_block() is not None:
        raise UnsupportedError("a model that has state cannot be called inside a branch or loop")
    arguments = [_argument(info, inputs[info.name]) for info in graph.inputs]
    return record(
        TracedOp(MODEL, arguments, {"graph": graph}), _abstract_outputs(graph, [x._abstract for x in arguments])
    )


def _argument(info: TensorInfo, value: Any) -> Expr:
    if not isinstance(value, Expr):
        return const(as_array(info, value))
    shape, dtype = value._abstract.shape, value.dtype if info.dtype is None else info.dtype
    fits = dtype == value.dtype or is_float(dtype) or (dtype.kind in "iu" and not is_float(value.dtype))
    if shape is not None and info.shape is not None:
        fixed = [(a, b) for a, b in zip(shape, info.shape, strict=False) if isinstance(a, int) and isinstance(b, int)]
        fits &= len(shape) == len(info.shape) and all(a == b for a, b in fixed)
    if not fits:
        raise InputError(f"the input {info.name!r} is {value!r}; expected {describe(info)}")
    return as_expr(value, dtype)


def _abstract_outputs(graph: Graph, arguments: Sequence[AbstractValue]) -> list[AbstractValue]:
    """By lowering the whole model where that works in one piece, else from what the model declares."""
    if all(x.shape is not None for x in arguments):
        try:
            return infer_graph(graph, arguments, SHORTEST_AXIS)
        except NeedsHost:
            pass
        except StridaError:
            # A whole model can ask more of its open sizes than the search for values finds.
            if not any(isinstance(size, Sym) for x in arguments for size in x.shape or ()):
                raise
    return list(map(_declared, graph.outputs))


def _declared(info: TensorInfo) -> AbstractValue:
    if info.dtype is None:
        raise UnsupportedError(f"the model does not declare the type of {info.name!r}, and it cannot be worked out")
    shape = None if info.shape is None else tuple(size if isinstance(size, int) else open_size() for size in info.shape)
    return AbstractValue(info.dtype, shape)
