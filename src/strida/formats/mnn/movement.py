"""Operators that make tensors, ask for their sizes, or rearrange them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.errors import UnsupportedError
from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.schema import Layout
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import blob, shaped
from strida.ir.dtypes import INT32, INT64

_CAFFE, _TORCH = 0, 4  # NetSource


@translates("Const", params="Blob")
def const(g: Emitter, op: Op) -> Value:
    return blob(g, op)


@translates("TrainableParam", params="Blob")
def trainable(g: Emitter, op: Op) -> Value:
    """It is state if another operator writes to its tensor, and else an ordinary weight."""
    value, index = blob(g, op), int(op.record.outputIndexes[0])
    if op.scope.writers[index] == 1:
        return value
    if op.scope.callers or value.array is None:
        raise UnsupportedError("only float32 and integer parameters of the main graph can be updated")
    op.scope.trainable[index] = replace(value, array=None)
    return op.scope.trainable[index]


@translates("Identity", "Dropout")
def identity(g: Emitter, op: Op) -> list[Value]:
    return op.inputs


@translates("ConvertTensor", params="TensorConvertInfo")
def convert(g: Emitter, op: Op) -> Value:
    return g.to_layout(op.x, Layout(op.params.dest))


def _as_result(g: Emitter, op: Op, sizes: Value) -> Value:
    return replace(g.cast(sizes, INT32), layout=Layout(op.record.defaultDimentionFormat))


@translates("Shape", params="ShapeParam")
def shape(g: Emitter, op: Op) -> Value:
    x, params = op.x, op.params
    if x.layout == Layout.NC4HW4 and op.record.defaultDimentionFormat == Layout.NHWC:
        x = g.to_layout(x, Layout.NHWC)
    start, end = params.start if params.hasStart else None, params.end if params.hasEnd else None
    return _as_result(g, op, g.node("Shape", x, start=start, end=end))


@translates("Rank")
def rank(g: Emitter, op: Op) -> Value:
    return _as_result(g, op, g.node("Size", g.node("Shape", op.x)))


@translates("Size")
def size(g: Emitter, op: Op) -> Value:
    return _as_result(g, op, g.node("Size", op.x))


@translates("Fill")
def fill(g: Emitter, op: Op) -> Value:
    return replace(g.node("Expand", g.scalar(op.inputs[1]), g.indices(op.x)), layout=op.x.layout)


@translates("ZerosLike")
def zeros_like(g: Emitter, op: Op) -> Value:
    return g.node("Expand", np.zeros((), op.x.dtype), g.node("Shape", op.x))


@translates("EyeLike")
def eye_like(g: Emitter, op: Op) -> Value:
    """Input 1 shifts the diagonal to the right. Any axes before the last two repeat the matrix."""
    shape = g.node("Shape", op.x)
    rows, columns = (g.count_to(g.node("Gather", shape, [axis])) for axis in (-2, -1))
    diagonal = g.node("Add", rows, g.indices(op.inputs[1])) if len(op.inputs) > 1 else rows
    ones = g.cast(g.node("Equal", g.node("Unsqueeze", diagonal, [1]), columns), op.x.dtype)
    return replace(g.node("Expand", ones, shape), layout=op.x.layout)


@translates("Range")
def range_(g: Emitter, op: Op) -> Value:
    return g.node("Range", *[g.scalar(g.cast(x, op.x.dtype)) for x in op.inputs])


@translates("RandomUniform", "RandomNormal", params="RandomUniform")
def random(g: Emitter, op: Op) -> Value:
    """RandomNormal keeps its mean in `low` and its deviation in `high`."""
    like = g.node("Expand", np.zeros((), np.float32), g.indices(op.x))
    keys = ("low", "high") if op.name == "RandomUniform" else ("mean", "scale")
    return g.node(f"{op.name}Like", like, **dict(zip(keys, (op.params.low, op.params.high), strict=True)))


@translates("BroadcastTo", params="Axis")
def broadcast_to(g: Emitter, op: Op) -> Value:
    x, sizes = op.x, g.indices(op.inputs[1])
    if op.params.axis and (added := list(range(x.rank, sizes.fixed_size(0)))):  # the new axes go at the end
        x = g.node("Unsqueeze", x, added)
    return g.node("Expand", x, sizes)


@translates("Tile")
def tile(g: Emitter, op: Op) -> Value:
    return g.node("Tile", op.x, g.indices(op.inputs[1]))


@translates("Reshape", params="Reshape")
def reshape(g: Emitter, op: Op) -> Value:
    x, given = op.x, op.optional(1)
    if x.layout == Layout.NC4HW4 and op.params.dimType == Layout.NHWC:
        x = g.to_layout(x, Layout.NHWC)
        if given is None:  # the elements go in NHWC order, but the listed sizes stay channels first
            dims = op.params.dims.tolist()
            sizes = g.node("Shape", g.node("Reshape", op.x, dims)) if 0 in dims else g.constant(dims, INT64)
            order = [0, *range(2, len(dims)), 1] if len(dims) > 2 else list(range(len(dims)))
            return g.to_layout(g.reshape(x, g.node("Gather", sizes, order)), op.x.layout)
    if given and given.layout == Layout.NHWC:  # from TensorFlow, where 0 does not copy a size
        result = g.reshape(x, g.indices(given))
    else:
        result = g.node("Reshape", x, g.indices(given) if given else op.params.dims.tolist())
    return g.to_layout(result, op.x.layout)


@translates("Flatten", params="Flatten")
def flatten(g: Emitter, op: Op) -> Value:
    first, last = op.params.axis, op.params.endAxis
    if last == 0:
        return g.node("Flatten", op.x, axis=first)
    after = [] if last == -1 else [g.node("Shape", op.x, start=last + 1)]
    return g.reshape(op.x, g.join(g.node("Shape", op.x, end=first), [-1], *after))


def _axes(g: Emitter, op: Op, listed: list[int]) -> Value | list[int] | None:
    return listed or (g.indices(op.inputs[1]) if len(op.inputs) > 1 else None)


@translates("Squeeze", "Unsqueeze", params="SqueezeParam")
def squeeze(g: Emitter, op: Op) -> Value:
    return g.node(op.name, op.x, _axes(g, op, op.params.squeezeDims.tolist()))


@translates("ExpandDims", params="ExpandDims")
def expand_dims(g: Emitter, op: Op) -> Value:
    return g.node("Unsqueeze", op.x, _axes(g, op, []) or [op.params.axis])


@translates("Permute", "Transpose", params="Permute")
def permute(g: Emitter, op: Op) -> Value:
    order = op.inputs[1].numbers() if len(op.inputs) > 1 else op.params.dims.tolist()
    return g.transpose(op.x, [axis % len(order) for axis in order]) if order else g.node("Transpose", op.x)


@translates("Concat", params="Axis")
def concat(g: Emitter, op: Op) -> Value:
    # MNN skips empty inputs, whatever their rank and type.
    parts = [x for x in op.inputs if x.shape is None or 0 not in x.shape] or op.inputs[:1]
    # It reads a size that an input lacks as 1.
    rank = max([1, *(x.rank for x in parts if x.shape is not None)])
    parts = [x if x.shape is None or x.rank == rank else g.node("Unsqueeze", x, [*range(x.rank, rank)]) for x in parts]
    return g.node("Concat", *[g.cast(x, parts[0].dtype) for x in parts], axis=op.params.axis)


@translates("Pack", params="PackParam")
def pack(g: Emitter, op: Op) -> Value:
    return g.node("Concat", *[g.node("Unsqueeze", x, [op.params.axis]) for x in op.inputs], axis=op.params.axis)


@translates("Unpack", params="Axis")
def unpack(g: Emitter, op: Op) -> list[Value]:
    return [g.node("Gather", op.x, np.array(index), axis=op.params.axis) for index in range(op.output_count)]


@translates("Slice", params="Slice")
def split(g: Emitter, op: Op) -> list[Value]:
    x, axis, count, points = op.x, op.params.axis, op.output_count, op.params.slicePoints.tolist()
    if len(op.inputs) > 1:
        if op.inputs[1].array is None:
            return g.multi("Split", count, x, g.indices(op.inputs[1]), axis=axis)
        points = op.inputs[1].numbers()
    if op.params.sourceType == _CAFFE:
        bounds = [0, *points, END]
    elif len(points) == 1 and op.params.sourceType == _TORCH:
        bounds = [points[0] * index for index in range(count + 1)]
    elif len(points) <= 1:
        return g.multi("Split", count, x, axis=axis, num_outputs=count)
    else:
        # One size may be -1, for the rest. The parts after it are counted from the end.
        rest = points.index(-1) if -1 in points else len(points)
        bounds = [sum(points[:n]) if n <= rest else -sum(points[n:]) or END for n in range(len(points) + 1)]
    return [g.node("Slice", x, [bounds[n]], [bounds[n + 1]], [axis]) for n in range(count)]


@translates("Padding", params="PadParam")
def pad(g: Emitter, op: Op) -> Value:
    mode = choose({0: "constant", 1: "reflect", 2: "symmetric", 3: "edge"}, op.params.mode, "padding mode")
    pairs = g.reshape(g.indices(op.inputs[1]), [-1, 2])
    if mode == "symmetric":
        return _mirrored(g, op.x, pairs.numbers())
    filler = g.scalar(g.cast(op.inputs[2], op.x.dtype)) if len(op.inputs) > 2 else None
    return g.node("Pad", op.x, g.reshape(g.transpose(pairs, [1, 0]), [-1]), filler, mode=mode)


def _mirrored(g: Emitter, x: Value, pads: list[int]) -> Value:
    """Reflection that repeats the edge, which ONNX's Pad lacks."""
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        head = [g.node("Slice", x, [before - 1], [-END], [axis], [-1])] if before else []
        tail = [g.node("Slice", x, [-1], [-after - 1], [axis], [-1])] if after else []
        x = g.node("Concat", *head, x, *tail, axis=axis) if head or tail else x
    return x


@translates("Reverse")
def reverse(g: Emitter, op: Op) -> Value:
    axes = op.inputs[1].numbers()
    return g.node("Slice", op.x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))


@translates("ReverseSequence", params="ReverseSequenceParam")
def reverse_sequence(g: Emitter, op: Op) -> Value:
    """ONNX wants the batch and the time to be the first two axes."""
    axes = list(range(op.x.rank))
    leading = [axes[op.params.batchDim], axes[op.params.seqDim]]
    order = leading + [axis for axis in axes if axis not in leading]
    result = g.node("ReverseSequence", g.transpose(op.x, order), g.indices(op.inputs[1]), batch_axis=0, time_axis=1)
    return g.transpose(result, np.argsort(order).tolist())


@translates("DepthToSpace", "SpaceToDepth", params="DepthSpaceParam")
def depth_space(g: Emitter, op: Op) -> Value:
    mode, block = choose({0: "DCR", 1: "CRD"}, op.params.mode, "mode"), op.params.blockSize

    def to_depth(x: Value) -> Value:
        result = g.node("SpaceToDepth", x, blocksize=block)
        if mode == "DCR":  # the only order that ONNX has in this direction
            return result
        split = g.reshape(result, g.join(g.node("Shape", x, end=1), [block**2, -1], g.node("Shape", result, start=2)))
        merged = g.reshape(g.transpose(split, [0, 2, 1, 3, 4]), g.node("Shape", result))
        return replace(merged, shape=result.shape)

    if op.name == "SpaceToDepth":
        return g.as_image(op.x, to_depth)
    return g.as_image(op.x, lambda x: g.node("DepthToSpace", x, blocksize=block, mode=mode))


@translates("SpaceToBatchND", "BatchToSpaceND", params="SpaceBatch")
def space_batch(g: Emitter, op: Op) -> Value:
    listed = op.params.blockShape.int32s.tolist(), op.params.padding.int32s.tolist()
    blocks, pads = (op.inputs[1].numbers(), op.inputs[2].numbers()) if len(op.inputs) > 2 else listed
    rows, columns = [*blocks, 1][:2]
    top, bottom, left, right = shaped(np.array([*pads, 0, 0][:4]), [4]).tolist()

    def size(x: Value, axis: int, op_type: str = "Mul", by: int = 1) -> Value:
        return g.node(op_type, g.node("Shape", x, start=axis, end=axis + 1), by)

    def to_batch(x: Value) -> Value:
        x = g.node("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
        channels, height, width = size(x, 1), size(x, 2, "Div", rows), size(x, 3, "Div", columns)
        x = g.transpose(g.reshape(x, g.join([-1], channels, height, [rows], width, [columns])), [3, 5, 0, 1, 2, 4])
        return g.reshape(x, g.join([-1], channels, height, width))

    def to_space(x: Value) -> Value:
        merged = g.join([-1], size(x, 1), size(x, 2, by=rows), size(x, 3, by=columns))
        x = g.transpose(g.reshape(x, g.join([rows, columns, -1], g.node("Shape", x, start=1))), [2, 3, 4, 0, 5, 1])
        return g.node("Slice", g.reshape(x, merged), [top, left], [-bottom or END, -right or END], [2, 3])

    return g.as_image(op.x, to_batch if op.name == "SpaceToBatchND" else to_space)
