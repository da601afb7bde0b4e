"""Strided copies, which is all that a static model keeps of data movement, and loops over them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.records import Record, item
from strida.formats.mnn.registry import Op, operator_name, translates
from strida.formats.mnn.translation import apply
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import runtime_dtype, shaped
from strida.ir.dtypes import INT64, Array


@dataclass
class View:
    """A block of elements within a flattened tensor."""

    offset: int
    sizes: list[int]
    strides: list[int]

    def check(self, length: int) -> None:
        reaches = [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        lowest, highest = (self.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        if min(self.sizes) < 1 or lowest < 0 or highest >= length:
            raise ModelError(f"a region of {self.sizes} from {lowest} to {highest} does not fit {length} elements")

    def axes_by_stride(self) -> list[int]:
        """The axes along which the position changes, outermost first."""
        moving = [axis for axis, size in enumerate(self.sizes) if size > 1 and self.strides[axis]]
        return sorted(moving, key=lambda axis: -abs(self.strides[axis]))

    def positions(self, g: Emitter) -> Value:
        """Written as a sum of ranges, so that the graph stays small."""
        total = g.constant(self.offset, INT64)
        for size, stride in zip(self.sizes, self.strides, strict=True):
            steps = g.node("Range", *[np.array(number, INT64) for number in (0, size, 1)])
            total = g.node("Add", g.node("Unsqueeze", total, [-1]), g.node("Mul", steps, stride))
        return total


def _length(x: Value) -> int:
    return math.prod(x.fixed_size(axis) for axis in range(x.rank))


def _read(g: Emitter, x: Value, view: View) -> Value:
    """The block, as slices and reshapes where its axes nest, and else as a gather."""
    if x.shape is None or not all(isinstance(size, int) for size in x.shape):
        return _gathered(g, x, view)
    length, offset, order = _length(x), view.offset, view.axes_by_stride()
    view.check(length)
    block, outer = g.reshape(x, [length]), list[int]()
    for depth, axis in enumerate(order):
        size, stride = view.sizes[axis], view.strides[axis]
        start = min(offset, length - size * stride)
        inner_reach = sum((view.sizes[n] - 1) * abs(view.strides[n]) for n in order[depth + 1 :])
        if start < 0 or offset - start + inner_reach >= stride:
            return _gathered(g, x, view)
        outer.append(size)
        block = g.reshape(_cut(g, block, start, size * stride), [*outer, stride])
        length, offset = stride, offset - start
    block = g.transpose(g.reshape(_cut(g, block, offset, 1), outer), np.argsort(order).tolist())
    block = g.reshape(block, [size if axis in order else 1 for axis, size in enumerate(view.sizes)])
    return block if block.shape == tuple(view.sizes) else g.node("Expand", block, view.sizes)


def _gathered(g: Emitter, x: Value, view: View) -> Value:
    return g.node("Gather", g.reshape(x, [-1]), view.positions(g))


def _cut(g: Emitter, x: Value, start: int, count: int) -> Value:
    return x if count == x.sizes[-1] else g.node("Slice", x, [start], [start + count], [-1])


def _as_rows(view: View, length: int) -> tuple[int, int] | None:
    """Its rows and columns, if the view is a band of columns of a matrix with `length` elements."""
    width, rows, pitch = 1, 1, length
    for axis in reversed(view.axes_by_stride()):
        size, stride = view.sizes[axis], view.strides[axis]
        if rows == 1 and stride == width:
            width *= size
        elif rows == 1:
            rows, pitch = size, stride
        elif stride == rows * pitch:
            rows *= size
        else:
            return None
    return (rows, width) if rows * pitch == length and rows * width == math.prod(view.sizes) else None


def _assemble(g: Emitter, blocks: Sequence[tuple[Value, View]], shape: list[int]) -> Value:
    """Places each block at its view: by concatenation if they lie side by side, and else by scattering into zeros."""
    length = math.prod(shape)
    for _, view in blocks:
        view.check(length)
    bands, column, row_counts = [], 0, set()
    for block, view in sorted(blocks, key=lambda pair: pair[1].offset):
        if (matrix := _as_rows(view, length)) and view.offset == column:
            order = view.axes_by_stride()
            order += [axis for axis in range(len(view.sizes)) if axis not in order]
            bands.append(g.reshape(g.transpose(block, order), matrix))
            row_counts.add(matrix[0])
            column += matrix[1]
    if len(bands) == len(blocks) and len(row_counts) == 1 and row_counts.pop() * column == length:
        return g.reshape(bands[0] if len(bands) == 1 else g.node("Concat", *bands, axis=1), shape)
    result = g.node("Expand", np.zeros((), blocks[0][0].dtype), [length])
    for block, view in blocks:
        result = g.node("ScatterND", result, g.node("Unsqueeze", view.positions(g), [-1]), block)
    return g.reshape(result, shape)


def _view(record: Record, sizes: Array) -> View:
    return View(record.offset, sizes.tolist(), record.stride.tolist())


@translates("Raster", params="Extra")
def raster(g: Emitter, op: Op) -> Value:
    """Input n feeds region n. The regions are among the parameters, or in a static model beside the result."""
    if lists := {entry.key: entry.list.i for entry in op.params.attr}:
        if not {"shape", "region"} <= set(lists):
            raise ModelError("it lacks a shape or regions")
        shape = lists["shape"].tolist()
        rows = shaped(lists["region"], [-1, 11]).tolist()
        regions = [(View(row[0], row[8:], row[1:4]), View(row[4], row[8:], row[5:8])) for row in rows]
    else:
        shape = op.described().blob.dims.tolist()
        regions = [(_view(entry.src, entry.size), _view(entry.dst, entry.size)) for entry in op.described().regions]
    pairs = zip(op.inputs, regions, strict=True)
    if blocks := [(_read(g, x, source), target) for x, (source, target) in pairs if all(source.sizes)]:
        return _assemble(g, blocks, shape)
    return g.node("Expand", np.zeros((), runtime_dtype(op.described().blob.dataType)), shape)


@translates("While.LoopParam", params="LoopParam")
def region_loop(g: Emitter, op: Op) -> Value:
    """A batched product, a broadcast or a gather. The passes are independent, so they become one more axis."""
    loop = op.params
    targets = {int(command.indexes[0]) for command in loop.commands}
    dependent = any(command.fuse >= 0 or targets & set(command.indexes[1:].tolist()) for command in loop.commands)
    dependent |= not set(op.record.outputIndexes.tolist()).isdisjoint(op.record.inputIndexes.tolist())  # in place
    scatters = any(command.iterIndexes[0] >= 0 for command in loop.commands)
    if dependent or scatters or targets != set(loop.outputIndexes.tolist()) or len(targets) != 1:
        raise UnsupportedError("a static loop that scatters, or whose passes depend on each other, is not supported")
    tensors = dict(zip(loop.inputIndexes.tolist(), op.inputs, strict=True))
    blocks = [_run_command(g, op, command, tensors) for command in loop.commands]
    return _assemble(g, blocks, op.described().blob.dims.tolist())


def _run_command(g: Emitter, op: Op, command: Record, tensors: dict[int, Value]) -> tuple[Value, View]:
    passes, is_product = op.params.loopNumber, operator_name(command.op) == "MatMul"
    # A product's three sizes are its rows, its inner size and its columns; each operand uses two, and a bias one.
    axes_used = [[0, 2], [0, 1], [1, 2], [0, 2]] if is_product else [[0, 1, 2]] * 3

    def view(n: int, step: int) -> View:
        record, axes = item(command.view, n, "view"), axes_used[n]
        strides = [0, 1] if is_product and n == 3 else record.stride[axes].tolist()
        return View(record.offset, [passes, *command.size[axes].tolist()], [step, *strides])

    def tensor(index: int) -> Value:
        if index not in tensors:
            raise ModelError(f"its command reads tensor {index}, which is not an input")
        return tensors[index]

    def operand(n: int) -> Value:
        x, step, counter = tensor(int(command.indexes[n])), int(command.steps[n]), int(command.iterIndexes[n])
        if counter < 0:
            return _read(g, x, view(n, step))
        within, chosen = view(n, 0), g.cast(g.reshape(tensor(counter), [passes]), INT64)
        if step > 0:  # view every pass that could be asked for, and pick among them
            reach = sum((size - 1) * stride for size, stride in zip(within.sizes, within.strides, strict=True))
            within.sizes[0], within.strides[0] = (_length(x) - 1 - within.offset - reach) // step + 1, step
        return g.node("Gather", _read(g, x, within), chosen)

    operands = [operand(n) for n in range(1, len(command.indexes))]
    if is_product:  # the views already account for transposed operands
        result = g.node("MatMul", *operands[:2])
        result = g.node("Add", result, operands[2]) if len(operands) > 2 else result
    elif operator_name(command.op).startswith("UnaryOp") and not command.op.main:  # a plain copy
        result = operands[0]
    else:
        result = apply(g, op.scope, command.op, operands)[0]
    return result, view(0, int(command.steps[0]))
