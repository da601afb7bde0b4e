"""Operators that pick or place elements by position."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.values import Value
from strida.ir.dtypes import BOOL, INT32, INT64

_MASK_BITS = 32
_REDUCTIONS = {-1: None, 0: "add", 2: "mul", 8: "min", 9: "max"}  # by BinaryOpOperation


@translates("SliceTf")
def slice_by_size(g: Emitter, op: Op) -> Value:
    starts, sizes = g.indices(op.inputs[1]), g.indices(op.inputs[2])
    if starts.array is None or min(starts.numbers(), default=0) < 0:
        starts = g.node("Where", g.node("Less", starts, 0), g.node("Add", starts, g.node("Shape", op.x)), starts)
    ends = g.node("Where", g.node("Less", sizes, 0), [END], g.node("Add", starts, sizes))
    return g.node("Slice", op.x, starts, ends)


@translates("StridedSlice", params="StridedSliceParam")
def strided_slice(g: Emitter, op: Op) -> Value:
    if op.params.fromType == 1:
        return g.node("Slice", op.x, *map(g.indices, op.inputs[1:]))
    if len(op.inputs) < 5:
        return _masked_slice(g, op, op.x)
    # An assignment to the slice: slicing the elements' numbers tells where each new value goes.
    shape = g.node("Shape", op.x)
    numbers = g.count_to(g.node("Size", op.x))
    places = _masked_slice(g, op, g.reshape(numbers, shape))
    updates = g.reshape(g.node("Expand", op.inputs[4], g.node("Shape", places)), [-1])
    return g.reshape(g.node("ScatterND", g.reshape(op.x, [-1]), g.reshape(places, [-1, 1]), updates), shape)


def _masked_slice(g: Emitter, op: Op, x: Value) -> Value:
    """TensorFlow's form: one entry for each item of a Python subscript, with bit masks for the special ones."""
    starts, ends = g.indices(op.inputs[1]), g.indices(op.inputs[2])
    count = starts.fixed_size(0)
    if count > _MASK_BITS:
        raise ModelError(f"its subscript has {count} entries")
    steps = g.indices(op.inputs[3]) if len(op.inputs) > 3 else g.constant([1] * count, INT64)
    no_start, no_end, ellipsis, new, shrunk = (
        np.array([getattr(op.params, f"{name}Mask") >> entry & 1 for entry in range(count)], BOOL)
        for name in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    )
    new &= ~ellipsis
    shrunk &= ~(ellipsis | new)
    # Entries after an ellipsis count their axes from the end, so the rank is not needed.
    axes = np.arange(count) - np.where(np.cumsum(ellipsis) > 0, count, 0)
    if new.any():
        x = g.node("Unsqueeze", x, axes[new].tolist())
    if shrunk.any():
        after = g.node("Where", g.node("Equal", starts, -1), [END], g.node("Add", starts, 1))
        ends, steps = g.node("Where", shrunk, after, ends), g.node("Where", shrunk, [1], steps)
    backwards = g.node("Less", steps, 0)
    if (whole_start := no_start & ~shrunk).any():
        starts = g.node("Where", whole_start, g.node("Where", backwards, [END], [0]), starts)
    if (whole_end := no_end & ~shrunk).any():
        ends = g.node("Where", whole_end, g.node("Where", backwards, [-END], [END]), ends)
    sliced = np.flatnonzero(~(ellipsis | new)).tolist()
    if len(sliced) < count:
        starts, ends, steps = (g.node("Gather", entries, sliced) for entries in (starts, ends, steps))
    if sliced:
        x = g.node("Slice", x, starts, ends, axes[sliced].tolist(), steps)
    return g.node("Squeeze", x, axes[shrunk].tolist()) if shrunk.any() else x


@translates("Crop", params="Crop")
def crop(g: Emitter, op: Op) -> Value:
    """Cuts the axes from `axis` on down to the sizes of input 1. A lone offset holds for them all."""
    axes = list(range(op.x.rank))[op.params.axis :]
    offsets = np.broadcast_to(op.params.offset.tolist() or 0, len(axes)).tolist()
    return g.node("Slice", op.x, offsets, g.node("Add", g.node("Shape", op.inputs[1], start=axes[0]), offsets), axes)


@translates("Gather", "GatherV2", params="Axis")
def gather(g: Emitter, op: Op) -> Value:
    x, indices, axis = op.x, op.inputs[1], None if op.params else op.optional(2)
    if axis is None or axis.array is not None:
        return g.node("Gather", x, indices, axis=axis.numbers()[0] if axis else op.params.axis)
    # The converter computes the axis from the rank, so where that is open the axis is too.
    shape = g.node("Shape", x)
    axis = g.node("Mod", g.indices(axis), g.node("Shape", shape))
    before, after = g.node("Slice", shape, [0], axis), g.node("Slice", shape, g.node("Add", axis, 1), [END])
    three_axes = g.join(g.node("ReduceProd", before), g.node("Gather", shape, axis), g.node("ReduceProd", after))
    folded = g.reshape(x, three_axes)
    return g.reshape(g.node("Gather", folded, indices, axis=1), g.join(before, g.node("Shape", indices), after))


@translates("GatherND", params="Axis")
def gather_nd(g: Emitter, op: Op) -> Value:
    indices, batch_rank = g.cast(op.inputs[1], INT64), op.params.axis
    if batch_rank:
        # MNN reads every item from the first one's start, so its converter adds a multiple of the indexed sizes.
        depth = g.node("Shape", indices, start=-1)
        indices = g.node("Mod", indices, g.node("Slice", g.node("Shape", op.x, start=batch_rank), [0], depth))
    return g.node("GatherND", op.x, indices, batch_dims=batch_rank)


def _axis_input(op: Op, index: int) -> int:
    return int(op.inputs[index].numbers()[0]) if len(op.inputs) > index else 0


@translates("GatherElements")
def gather_elements(g: Emitter, op: Op) -> Value:
    return g.node("GatherElements", op.x, op.inputs[1], axis=_axis_input(op, 2))


def _reduction(op: Op) -> str | None:
    return choose(_REDUCTIONS, op.params.opType, "scatter reduction") if op.params else None


@translates("ScatterElements", params="BinaryOp")
def scatter_elements(g: Emitter, op: Op) -> Value:
    return g.node("ScatterElements", *op.inputs[:3], axis=_axis_input(op, 3), reduction=_reduction(op))


@translates("ScatterNd", params="BinaryOp")
def scatter_nd(g: Emitter, op: Op) -> Value:
    indices, updates, shape = op.inputs[:3]
    base = op.optional(3) or g.node("Expand", np.zeros((), updates.dtype), g.indices(shape))
    result = g.node("ScatterND", base, g.cast(indices, INT64), updates, reduction=_reduction(op))
    return replace(result, layout=updates.layout)


@translates("Where")
def non_zero(g: Emitter, op: Op) -> Value:
    """Lists the positions of the elements that are above zero."""
    positions = g.node("NonZero", g.node("Greater", op.x, 0))
    return g.cast(g.transpose(positions, [1, 0]), INT32)


@translates("OneHot", params="OneHotParam")
def one_hot(g: Emitter, op: Op) -> Value:
    indices, depth, on, off = op.inputs
    axis = op.params.axis
    classes = g.count_to(g.cast(depth, INT32))
    if trailing := -axis - 1 if axis < 0 else indices.rank - axis:
        classes = g.node("Unsqueeze", classes, list(range(1, trailing + 1)))
    hits = g.node("Equal", g.node("Unsqueeze", g.cast(indices, INT32), [axis]), classes)
    return g.node("Where", hits, g.scalar(on), g.scalar(off))


@translates("ArgMax", "ArgMin", params="ArgMax")
def arg_extreme(g: Emitter, op: Op) -> Value:
    if op.params.outMaxVal or op.params.topK > 1:
        raise UnsupportedError("Caffe's form, which gives values or several positions, is not supported")
    return g.cast(g.node(op.name, op.x, axis=op.params.axis, keepdims=0), INT32)


@translates("TopKV2", params="TopKV2")
def top_k(g: Emitter, op: Op) -> list[Value]:
    axis = _axis_input(op, 2) if len(op.inputs) > 2 else -1
    values, positions = g.multi("TopK", 2, op.x, g.indices(op.inputs[1]), axis=axis, largest=op.params.largest)
    return [values, g.cast(positions, INT32)]
