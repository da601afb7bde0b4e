"""What can be known about a node's results while a model is read: types, sizes and small integer values.

A .mnn file stores none of these, and its converter computes axes from ranks at run time, where ONNX wants attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strida.errors import ModelError, UnsupportedError
from strida.formats.mnn.schema import Layout
from strida.ir.dtypes import Array, DType, of_onnx
from strida.ir.graph import OPSET

Shape = tuple[int | str | None, ...]  # an open size is a name, or None if it has none
Type = tuple[DType, Shape | None]

_SMALL = 64  # elements; enough for any list of sizes, axes or pads


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph under construction. `shape` is None where even the rank depends on the run."""

    name: str
    dtype: DType
    shape: Shape | None
    layout: Layout = Layout.NCHW
    array: Array | None = None  # its content, if that is fixed

    @property
    def sizes(self) -> Shape:
        if self.shape is None:
            raise UnsupportedError("the rank of an input depends on the run")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def fixed_size(self, axis: int) -> int:
        size = self.sizes[axis]
        if not isinstance(size, int):
            raise UnsupportedError(f"size {axis} of an input depends on the run")
        return size

    def numbers(self) -> list[Any]:
        if self.array is None:
            raise UnsupportedError("an input that has to be constant is computed at run time")
        return list(self.array.ravel().tolist())

    @property
    def is_small_constant(self) -> bool:
        return self.array is not None and self.array.size <= _SMALL


@dataclass(frozen=True, eq=False)
class TensorArray(Value):
    """A sequence of tensors. Its type and shape are those of the elements that have been written."""

    written: bool = False
    grows: bool = False  # a write past its end extends it
    blank_length: Value | None = None  # set until it is first written, or enters a subgraph


def common_shape(first: Shape | None, second: Shape | None) -> Shape | None:
    """What is known of a tensor that has either shape."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def either(first: Value, second: Value) -> Value:
    """`first`, but with only what is also known of `second`."""
    if isinstance(first, TensorArray) and isinstance(second, TensorArray) and not (first.written and second.written):
        return replace(first, shape=(second if second.written else first).shape, written=first.written | second.written)
    return replace(first, shape=common_shape(first.shape, second.shape))


def result_types(op: str, inputs: Sequence[Value | None], count: int, attributes: dict[str, Any]) -> list[Type]:
    """Asks ONNX's own rules. Raises ModelError if the inputs do not fit the operator."""
    facts = tuple(x and (x.dtype, x.shape, tuple(x.numbers()) if x.is_small_constant else None) for x in inputs)
    frozen = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in attributes.items())
    return _result_types(op, facts, count, frozen)


@lru_cache(maxsize=4096)  # layers repeat, and each question costs a trip through protobuf
def _result_types(op: str, facts: tuple[Any, ...], count: int, attributes: tuple[tuple[str, Any], ...]) -> list[Type]:
    inputs = [f"input{index}" if fact else "" for index, fact in enumerate(facts)]
    outputs = [f"output{index}" for index in range(count)]
    types, contents = {}, {}
    for name, fact in zip(inputs, facts, strict=True):
        if fact:
            dtype, shape, numbers = fact
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)
            if numbers is not None:
                contents[name] = numpy_helper.from_array(np.array(numbers, dtype).reshape(shape), name)
    node = helper.make_node(op, inputs, outputs, **dict(attributes))
    try:
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, OPSET), node, types, contents)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its inputs do not fit: {error}") from error
    return [_type(found[name].tensor_type) for name in outputs]


def _type(tensor: onnx.TypeProto.Tensor) -> Type:
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
    return of_onnx(tensor.elem_type), sizes if tensor.HasField("shape") else None


def folded(op: str, inputs: Sequence[Value | None], attributes: dict[str, Any]) -> Array | None:
    """The result of arithmetic on sizes, if it is fixed. Everything else is left to the compiler."""
    first = inputs[0]
    if op in ("Shape", "Size") and first and first.shape is not None:
        sizes = first.shape[attributes.get("start") : attributes.get("end")]
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int64) if op == "Shape" else np.array(sizes, np.int64).prod()[...]
    if op not in _FOLDS or not all(x is None or (x.is_small_constant and x.dtype.kind in "ib") for x in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_FOLDS[op](*[x and x.array for x in inputs], **attributes))
    except (IndexError, ValueError):  # may lie in a branch that is never taken
        return None


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts, ends, strict=True)):
        index[n if axes is None else axes[n]] = slice(start, end, 1 if steps is None else steps[n])
    return x[tuple(index)]


_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Min": np.minimum,
    "Max": np.maximum,
    "Neg": np.negative,
    "Abs": np.abs,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "Where": np.where,
    "Identity": lambda x: x,
    "Cast": lambda x, to: x.astype(of_onnx(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
