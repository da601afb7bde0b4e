"""Operators that only move elements, and so work on quantised tensors as they are stored."""

from __future__ import annotations

import numpy as np
from circle_schema.v0_10.circle.MirrorPadMode import MirrorPadMode

from strida.errors import ModelError
from strida.formats.tflite.lists import list_update
from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.operators.convolution import channels_first, channels_last
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import INT64, Array

# Slice bounds that lie beyond either end of any axis.
AFTER_END, BEFORE_START = 2**62, -(2**62)


@translates("TRANSPOSE")
def transpose(op: Op) -> str:
    order = op.constant(1).tolist()
    if not order:
        return op.stored(0)
    return op.transpose(op.stored(0), *(axis + len(order) if axis < 0 else axis for axis in order))


@translates("CONCATENATION")
def concatenation(op: Op) -> str:
    if op.activation:
        return op.finish(op.node("Concat", *map(op.real, op.positions), axis=op.options.Axis()))
    if update := list_update(op.operator, op.scope.makers):
        whole, index = map(op.scope.value, update)
        index = op.reshape(op.cast(index, INT64), 1, 1)
        index = op.node("Where", op.node("Less", index, ints(0)), ints(AFTER_END), index)  # an error, as in a list
        return op.node("ScatterND", whole, index, op.stored(1))
    return op.node("Concat", *map(op.like_output, op.positions), axis=op.options.Axis())


@translates("PACK")
def pack(op: Op) -> str:
    axis = op.options.Axis()
    return op.node("Concat", *(op.node("Unsqueeze", op.like_output(i), ints(axis)) for i in op.positions), axis=axis)


@translates("UNPACK")
def unpack(op: Op) -> list[str]:
    axis, count = op.options.Axis(), len(op.operator.outputs)
    parts = op.builder.multi("Split", count, op.stored(0), axis=axis, num_outputs=count)
    return [op.node("Squeeze", part, ints(axis)) for part in parts]


@translates("SPLIT")
def split(op: Op) -> list[str]:
    count = len(op.operator.outputs)
    return op.builder.multi("Split", count, op.stored(1), axis=op.axis(0), num_outputs=count)


@translates("SPLIT_V")
def split_by_sizes(op: Op) -> list[str]:
    x, sizes, axis = op.stored(0), op.integers(1), op.axis(2)
    if isinstance(sizes, str) or -1 in sizes:  # -1 takes what the others leave
        others = op.node("Add", op.node("ReduceSum", sizes), ints(1))
        sizes = op.node("Where", op.fold("Less", sizes, ints(0)), op.node("Sub", op.size(x, axis), others), sizes)
    return op.builder.multi("Split", len(op.operator.outputs), x, sizes, axis=axis)


@translates("SLICE")
def slice_by_sizes(op: Op) -> str:
    starts, sizes = op.integers(1), op.integers(2)
    ends = op.fold("Where", op.fold("Less", sizes, ints(0)), ints(AFTER_END), op.fold("Add", starts, sizes))
    return op.node("Slice", op.stored(0), starts, ends)


@translates("STRIDED_SLICE")
def strided_slice(op: Op) -> str:
    """NumPy's indexing: each entry is a range, a single index, a new axis or the ellipsis, as the masks say."""
    options, steps = op.options, op.constant(3).astype(np.int64)
    entries = np.arange(len(steps))

    def flagged(mask: int) -> Array:
        return np.array([mask >> entry & 1 for entry in range(len(steps))], bool)

    ellipsis = flagged(options.EllipsisMask())
    new = flagged(options.NewAxisMask()) & ~ellipsis
    sliced = ~(new | ellipsis)
    single = flagged(options.ShrinkAxisMask()) & sliced
    axes = np.where(np.cumsum(ellipsis) > 0, entries - len(steps), entries)  # from the back, after an ellipsis
    starts, ends, backward = op.integers(1), op.integers(2), (steps < 0) & ~single
    starts = op.fold("Where", flagged(options.BeginMask()), np.where(backward, AFTER_END, 0), starts)
    x = op.stored(0)
    if new.any():
        x = op.node("Unsqueeze", x, axes[new])
    beyond = backward & ~flagged(options.BeginMask()) & sliced & (isinstance(starts, str) or starts < -1)
    if options.Offset() or beyond.any():
        sizes = op.node("Gather", op.sizes(x), np.where(sliced, axes, 0))
        first = op.node("Where", op.fold("Less", starts, ints(0)), op.node("Add", starts, sizes), starts)
    if options.Offset():  # the ends count from where the slice really starts
        ends = op.node("Add", op.node("Min", first, op.node("Sub", sizes, backward.astype(INT64))), ends)
    ends = op.fold("Where", flagged(options.EndMask()), np.where(backward, BEFORE_START, AFTER_END), ends)
    if beyond.any():  # going backward from before the start gives nothing, where ONNX gives the first element
        ends = op.node("Where", op.node("And", beyond, op.node("Less", first, ints(0))), ints(0), ends)
    if single.any():
        is_last = op.fold("Equal", starts, ints(-1))
        following = op.fold("Where", is_last, ints(AFTER_END), op.fold("Add", starts, ints(1)))
        ends = op.fold("Where", single, following, ends)
    if isinstance(starts, str):  # unlike a slice, this has the same shape wherever a loop's counter points
        for entry in entries[single]:
            x = op.node("Gather", x, op.fold("Gather", starts, ints(entry)), axis=int(axes[entry]))
        sliced &= ~single & ~(flagged(options.BeginMask() & options.EndMask()) & (steps == 1))
    if sliced.any():
        bounds = (op.fold("Gather", bound, entries[sliced]) for bound in (starts, ends))
        x = op.node("Slice", x, *bounds, axes[sliced], np.where(single, 1, steps)[sliced])
    return op.node("Squeeze", x, axes[single]) if single.any() else x


def _pad_amounts(op: Op, position: int) -> Value:
    """From a (before, after) pair per axis to ONNX's order: all that go before, then all that go after."""
    return op.fold("Reshape", op.fold("Transpose", op.integers(position)), ints(-1))


@translates("PAD", "PADV2")
def pad(op: Op) -> str:
    filler = op.reshape(op.like_output(2)) if op.has(2) else op.output.zero
    return op.node("Pad", op.stored(0), _pad_amounts(op, 1), filler)


@translates("MIRROR_PAD")
def mirror_pad(op: Op) -> str:
    x = op.stored(0)
    if op.options.Mode() == MirrorPadMode.REFLECT:
        return op.node("Pad", x, _pad_amounts(op, 1), mode="reflect")
    for axis, (before, after) in enumerate(op.constant(1).tolist()):  # ONNX has no mode that repeats the edge
        head = [op.slice(x, axis, before - 1, BEFORE_START, -1)] if before else []
        tail = [op.slice(x, axis, -1, -1 - after, -1)] if after else []
        if head or tail:
            x = op.node("Concat", *head, x, *tail, axis=axis)
    return x


@translates("TILE")
def tile(op: Op) -> str:
    return op.node("Tile", op.stored(0), op.integers(1))


@translates("REVERSE_V2")
def reverse(op: Op) -> str:
    count = op.axis_count(1)
    starts, ends, steps = (ints(*[bound] * count) for bound in (-1, BEFORE_START, -1))
    return op.node("Slice", op.stored(0), starts, ends, op.flat_integers(1), steps)


@translates("REVERSE_SEQUENCE")
def reverse_sequence(op: Op) -> str:
    leading = [op.options.BatchDim(), op.options.SeqDim()]  # ONNX wants these two first
    order = leading + [axis for axis in range(op.input(0).rank) if axis not in leading]
    y = op.node("ReverseSequence", op.transpose(op.stored(0), *order), op.integers(1), batch_axis=0, time_axis=1)
    return op.transpose(y, *np.argsort(order).tolist())


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def depth_and_space(op: Op) -> str:
    kind = "DepthToSpace" if op.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    y = op.node(kind, op.transpose(op.stored(0), *channels_first()), blocksize=op.options.BlockSize())
    return op.transpose(y, *channels_last())


def _blocks(op: Op) -> tuple[Array, list[int]]:
    """The block sizes, and the order that takes [batch, size, block, ..., channels] to blocks first."""
    blocks = op.constant(1).astype(np.int64)
    if (blocks < 1).any():
        raise ModelError(f"{op.label} has the block sizes {blocks.tolist()}; they must be at least 1")
    end = 2 * len(blocks) + 1
    return blocks, [*range(2, end, 2), 0, *range(1, end, 2), end]


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(op: Op) -> str:
    blocks, order = _blocks(op)
    count = len(blocks)
    x = op.node("Pad", op.stored(0), _pad_amounts(op, 2), op.output.zero, ints(*range(1, count + 1)))
    batch, channels = op.size(x, 0), op.sizes(x, count + 1)
    sizes = [op.node("Div", op.size(x, axis + 1), blocks[axis : axis + 1]) for axis in range(count)]
    pairs: list[int | Value] = [part for size, block in zip(sizes, blocks, strict=True) for part in (size, int(block))]
    x = op.transpose(op.reshape(x, batch, *pairs, op.node("ReduceProd", op.vector(1, channels))), *order)
    return op.reshape(x, op.node("Mul", batch, ints(blocks.prod())), *sizes, channels)


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(op: Op) -> str:
    blocks, order = _blocks(op)
    x, count = op.stored(0), len(blocks)
    batch = op.node("Div", op.size(x, 0), ints(blocks.prod()))
    sizes, channels = op.sizes(x, 1, count + 1), op.sizes(x, count + 1)
    x = op.reshape(x, blocks, batch, sizes, op.node("ReduceProd", op.vector(1, channels)))
    grown = op.node("Mul", sizes, blocks)
    x = op.reshape(op.transpose(x, *np.argsort(order).tolist()), batch, grown, channels)
    before, after = (op.fold("Gather", op.fold("Transpose", op.integers(2)), np.array(side)) for side in (0, 1))
    return op.node("Slice", x, before, op.node("Sub", grown, after), ints(*range(1, count + 1)))


@translates("DILATE")
def dilate(op: Op) -> str:
    """Puts filler after each element, on an axis of its own, and drops what follows the last."""
    x, filler = op.stored(0), op.reshape(op.stored(2))
    for axis, dilation in enumerate(op.constant(1).tolist()):
        if dilation > 1:
            extra = ints(axis + 1)
            spaced = op.node("Pad", op.node("Unsqueeze", x, extra), ints(0, dilation - 1), filler, extra)
            sizes = op.node("Mul", op.sizes(x), np.where(np.arange(op.input(0).rank) == axis, dilation, 1))
            x = op.slice(op.reshape(spaced, sizes), axis, 0, 1 - dilation)
    return x
