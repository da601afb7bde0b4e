"""Operators that combine, rank or search the elements along axes."""

from __future__ import annotations

import numpy as np

from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import computes, translates
from strida.ir.dtypes import BOOL, INT64, UINT8, is_integer

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}
_SEGMENT_REDUCTIONS = {
    "SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_SUM": "add",
}


@computes(*_REDUCTIONS)
def reduction(op: Op) -> str:
    axes, rank, logical = op.flat_integers(1), op.input(0).rank, op.input(0).dtype == BOOL
    if not isinstance(axes, str):  # TFLite lets an axis be named twice
        axes = np.unique(np.where(axes < 0, axes + rank, axes))
    x = op.cast(op.stored(0), UINT8) if logical else op.real(0)
    y = op.node(_REDUCTIONS[op.name], x, axes, keepdims=int(op.options.KeepDims()), noop_with_empty_axes=1)
    return op.cast(y, BOOL) if logical else y


def _comparable(op: Op) -> str:
    """Quantisation keeps the order of values, so they are compared as they are stored."""
    return op.cast(op.stored(0), UINT8) if op.input(0).dtype == BOOL else op.stored(0)


@translates("ARG_MAX", "ARG_MIN")
def arg_extreme(op: Op) -> str:
    kind = "ArgMax" if op.name == "ARG_MAX" else "ArgMin"
    return op.cast(op.node(kind, _comparable(op), axis=op.axis(1), keepdims=0), op.output.dtype)


@translates("TOPK_V2")
def top_k(op: Op) -> list[str]:
    values, indices = op.builder.multi("TopK", 2, op.stored(0), op.flat_integers(1), axis=-1)
    return [values, op.cast(indices, op.operator.outputs[1].dtype)]


@computes("CUMSUM")
def cumulative_sum(op: Op) -> str:
    axis, options = op.fold("Reshape", op.integers(1), ints()), op.options
    return op.node("CumSum", op.real(0), axis, exclusive=int(options.Exclusive()), reverse=int(options.Reverse()))


@translates("UNIQUE")
def unique(op: Op) -> list[str]:
    x = op.integers(0) if is_integer(op.output.dtype) else op.stored(0)  # onnxruntime lacks int32 here
    values, _, positions = op.builder.multi("Unique", 3, x, sorted=0)
    return [op.cast(values, op.output.dtype), op.cast(positions, op.operator.outputs[1].dtype)]


@translates("WHERE")
def where(op: Op) -> str:
    return op.transpose(op.node("NonZero", op.cast(op.stored(0), BOOL)), 1, 0)


@translates(*_SEGMENT_REDUCTIONS)
def segment_reduction(op: Op) -> str:
    data, segments, kind = op.stored(0), op.integers(1), _SEGMENT_REDUCTIONS[op.name]
    count: Value
    if op.name == "SEGMENT_SUM":
        count = op.node("Add", op.node("ReduceMax", op.vector(-1, segments)), ints(1))
    else:
        count = op.flat_integers(2)
    limits = np.iinfo(op.output.dtype) if is_integer(op.output.dtype) else np.finfo(op.output.dtype)
    neutral = np.array({"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[kind], op.output.dtype)
    # A negative segment drops its data: those go to one spare row at the end.
    start = op.node("Expand", neutral, op.vector(op.fold("Add", count, ints(1)), op.sizes(data, op.input(1).rank)))
    rows = op.node("Unsqueeze", op.node("Max", segments, np.array(-1, INT64)), ints(-1))
    return op.slice(op.node("ScatterND", start, rows, data, reduction=kind), 0, 0, -1)
