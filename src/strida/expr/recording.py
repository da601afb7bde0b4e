"""Records the inputs, constants and parameters that a graph starts from, and operators applied to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strida.errors import ModelError, UnsupportedError
from strida.expr.expression import Expr, Layout
from strida.expr.trace import CONSTANT, INPUT, PARAMETER, TracedOp
from strida.ir import dtypes
from strida.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from strida.ir.sizes import Size
from strida.ops.inference import AbstractValue, infer_node, open_size

SHORTEST_AXIS = 1  # shapes are stated for open axes that are not empty, so that x[-1:] has the length 1
_REARRANGING = ("Reshape", "Transpose")  # after these, a layout no longer says which axis is which


def input(
    name: str, shape: Sequence[int | str | None], dtype: DTypeLike = "float32", *, layout: Layout = "NCHW"
) -> Expr:
    """An input of the model. A size that is a name, None or -1 is open: it may change from run to run."""

    def size(axis: int, given: int | str | None) -> Size:
        if given is None or given == -1:
            return open_size(f"{name}_{axis}")
        if isinstance(given, str):
            return open_size(str(given))
        if not isinstance(given, int | np.integer) or given < 0:
            raise ModelError(f"a size is a count, a name or None, but the input {name!r} has {given!r}")
        return int(given)

    if isinstance(shape, int | str):
        shape = (shape,)
    abstract = AbstractValue(as_dtype(dtype), tuple(size(axis, given) for axis, given in enumerate(shape)))
    return record(TracedOp(INPUT, block=None), [abstract], layout)[0].named(name)


def const(value: ArrayLike, dtype: DTypeLike | None = None, *, layout: Layout = "NCHW") -> Expr:
    """A copy of `value`. Python's floats become float32 and its integers int64; an array keeps its type."""
    array = _as_array(value, dtype)
    traced = TracedOp(CONSTANT, attributes={"value": array}, block=None)
    return record(traced, [AbstractValue(array.dtype, array.shape, array)], layout)[0]


def borrowed(array: Array, kind: str = CONSTANT) -> Expr:
    """A weight that is neither copied nor looked at until it is compiled, such as one in a mapped file."""
    traced = TracedOp(kind, attributes={"value": array}, block=None)
    return record(traced, [AbstractValue(array.dtype, array.shape)])[0]


def parameter(
    value: ArrayLike, name: str | None = None, dtype: DTypeLike | None = None, *, layout: Layout = "NCHW"
) -> Expr:
    """A weight. It becomes state, which starts as `value`, if it is in the `updates` of `strida.build`."""
    array = _as_array(value, dtype)
    (x,) = record(
        TracedOp(PARAMETER, attributes={"value": array}, block=None), [AbstractValue(array.dtype, array.shape)], layout
    )
    return x if name is None else x.named(name)


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        found = dtypes.named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError as error:
        raise ModelError(f"{dtype!r} is not an element type") from error
    if found.kind not in "biu" and not (found.kind in "fV" and dtypes.is_float(found)):
        raise UnsupportedError(f"expressions hold booleans, integers and floats, not {found}")
    return found.newbyteorder("=") if not found.isnative else found


def _as_array(value: ArrayLike, dtype: DTypeLike | None) -> Array:
    try:
        array = np.array(value, None if dtype is None else as_dtype(dtype), order="C")
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"cannot make a tensor of this {type(value).__name__}: {error}") from error
    from_python = dtype is None and array.dtype == FLOAT64 and not hasattr(value, "dtype")
    return array.astype(FLOAT32 if from_python else as_dtype(array.dtype), copy=False)


def check_layout(layout: Layout) -> Layout:
    if layout not in get_args(Layout):
        raise ModelError(f"there is no layout {layout!r}; choose from {', '.join(get_args(Layout))}")
    return layout


def record(traced: TracedOp, abstracts: Sequence[AbstractValue], layout: Layout = "NCHW") -> list[Expr]:
    """The outputs of an operator whose types are already known."""
    traced.outputs = outputs = [Expr(traced, abstract, check_layout(layout)) for abstract in abstracts]
    return list(outputs)


def apply(op: str, *inputs: Expr | None, **attributes: Any) -> Expr:
    """The output of an ONNX operator. An input that is None is omitted."""
    return apply_many(op, 1, *inputs, **attributes)[0]


def apply_many(op: str, count: int, *inputs: Expr | None, **attributes: Any) -> list[Expr]:
    while inputs[-1] is None:
        inputs = inputs[:-1]
    return infer_and_record(TracedOp(op, inputs, attributes), count)


def infer_and_record(traced: TracedOp, count: int) -> list[Expr]:
    op, operands = traced.op, [None if x is None else x._abstract for x in traced.inputs]
    abstracts = infer_node(op, operands, traced.attributes, count, SHORTEST_AXIS, traced.domain, traced.opset)
    present = [x for x in traced.inputs if x is not None]
    rank = len(abstracts[0].shape or ())
    tagged = [x.layout for x in present if x.layout != "NCHW" and len(x._abstract.shape or ()) == rank]
    return record(traced, abstracts, tagged[0] if tagged and op not in _REARRANGING else "NCHW")
