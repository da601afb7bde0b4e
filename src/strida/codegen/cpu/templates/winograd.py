"""Winograd's convolution, in one or two dimensions, which trades multiplications for additions.

Each patch of the image is transformed to a few points (see `cook_toom`). Summed over the channels, the products at
each point are an ordinary matrix product, and transforming those back gives a patch of the result. In a volume, the
planes under the window count as further channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strida import tuning
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.passes.products import matmul, panels
from strida.codegen.cpu.templates.cook_toom import Transform, transform
from strida.codegen.cpu.templates.tile import Tile
from strida.codegen.kernel.ir import F32, I64, Index, Value
from strida.codegen.operands import with_spatial_axes
from strida.codegen.point import Epilogue
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32
from strida.ir.estimates import ample
from strida.ir.padding import contiguous_rows
from strida.ir.primitives import Conv, MatMul, Window
from strida.ir.sizes import Shape, ceil_div, expected, product, round_up
from strida.ir.tensor import Tensor, constant
from strida.passes.schedule import Anchor, Group

_MOST_POINTS = {1: 8, 2: 6}  # by the number of axes; rounding errors multiply, and stay near 1e-6 within these


@dataclass(eq=False, repr=False)
class Winograd(Anchor):
    """The operands are an image [N, D, H, W, C], a pixel of zeros, and weights [panels, points * depth * columns]."""

    tile: Tile
    window: Window
    patch: tuple[int, ...]  # the outputs that one transform gives, along H and W

    @property
    def transforms(self) -> list[Transform]:
        return list(map(transform, self.patch, self.window.kernel[1:]))


def _patch_grid(shape: Shape, window: Window, patch: Sequence[int]) -> Shape:
    """The planes, and their patches down and across. Dilation makes several plain convolutions, interleaved."""
    axes = zip(shape[2:4], patch, window.dilations[1:], strict=True)
    return shape[0] * shape[1], *(ceil_div(size, m * gap) * gap for size, m, gap in axes)


def _typical(shape: Shape) -> Shape:
    return expected(shape[0]), *(ample(size, tuning.AMPLE_PIXELS) for size in shape[1:])


def cheapest_patch(op: Conv, tile: Tile) -> tuple[int, ...] | None:
    """The patch with the least estimated time, or None if direct convolution has it."""
    channels, outputs = map(guards.static, op.operands[1].shape[-2:])
    if op.groups > 1 or tile.product != "float32" or len(op.window.kernel) > 3:
        return None
    _, window, shape = with_spatial_axes(3, op.operands[0], op.window, op.shape)
    planes, *kernel = window.kernel
    axes = sum(taps > 1 for taps in kernel)
    if max(window.strides[1:]) > 1 or not axes or channels < tuning.WINOGRAD_FEWEST_CHANNELS:
        return None
    typical = _typical(shape)
    depth, columns = planes * channels, outputs + -outputs % tile.columns

    def cost(patch: tuple[int, ...] | None, scale: float) -> float:
        """In multiply-adds of one lane."""
        points = math.prod(kernel if patch is None else (m + r - 1 for m, r in zip(patch, kernel, strict=True)))
        count = math.ceil(scale * expected(product(_patch_grid(typical, window, patch or (1, 1)))))
        products = points * depth * columns * (count + 1.0)
        # Each pass of a transform loads, combines and stores every value.
        values = 0 if patch is None else points * count * (depth + tuning.WINOGRAD_RESULT_COST * columns)
        transforms = values * (tuning.WINOGRAD_TRANSFORM_COST + tuning.WINOGRAD_AXIS_COST * axes)
        fetching = points * depth * columns * tile.lanes  # a weight from memory takes about a vector's multiply-add
        if patch and not op.operands[1].is_constant:  # each run transforms them, and stores the result
            transforms += points * depth * columns * (math.prod(kernel) + tuning.WINOGRAD_WEIGHT_COST * tile.lanes)
        margin = 1 if patch is None else tuning.WINOGRAD_MARGIN
        return (max(products, fetching) + min(products, fetching) / 3 + transforms) * margin

    choices = [[m for m in (2, 4, 6) if m + r - 1 <= _MOST_POINTS[axes] and r % 2] if r > 1 else [1] for r in kernel]
    patches = [None, *itertools.product(*choices)]
    scales = (1.0,) if isinstance(op.size, int) else tuning.WINOGRAD_SCALES
    least = {scale: min(cost(patch, scale) for patch in patches) for scale in scales}
    return min(patches, key=lambda patch: sum(cost(patch, scale) / least[scale] for scale in scales))


def convolve(op: Conv, tile: Tile, patch: tuple[int, ...]) -> Tensor:
    image, window, shape = with_spatial_axes(3, op.operands[0], op.window, op.shape)
    (planes, *kernel), (channels, outputs) = window.kernel, op.operands[1].shape[-2:]
    depth, patches = planes * channels, product(_patch_grid(_typical(shape), window, patch))
    if (
        expected(ceil_div(patches, tuning.WINOGRAD_FEWEST_TILES * tile.rows) * ceil_div(outputs, tile.columns))
        < tuning.WINOGRAD_FEW_TASKS
    ):
        tile = Tile.choose(tile.target, tile.product, min(tile.columns, 2 * tile.lanes))
    matrix = np.kron(*(transform(m, r).weights for m, r in zip(patch, kernel, strict=True)))
    by_tap = op.operands[1].reshape((*window.kernel, channels, outputs)).move_axis(0, 2)
    # Packing first leaves the transform a plain matrix product, with nothing to rearrange afterwards.
    packed = panels(by_tap.reshape((product(kernel) * depth, outputs)), tile)
    weights = build.matmul(
        constant(matrix, FLOAT32), packed.reshape((packed.shape[0], matrix.shape[1], depth * tile.columns))
    )
    if isinstance(weights.buffer, MatMul) and not weights.is_constant:
        weights = matmul(weights.buffer, Tile.choose(tile.target, tile.product, weights.shape[-1]))
    operands = contiguous_rows(image), op.operands[2].broadcast((channels,)).copy(), weights
    return Winograd(op.dtype, shape, operands, op.flops, tile, window, patch).tensor


def winograd(k: Kernel, group: Group) -> str:
    assert isinstance(group.anchor, Winograd)
    _Winograd(k, group.anchor, Epilogue(k, group.formula, group.write)).write()
    return "winograd"


class _Winograd:
    """A task transforms a block of patches, then for each panel multiplies at every point and transforms back."""

    def __init__(self, k: Kernel, op: Winograd, epilogue: Epilogue) -> None:
        self.k, self.op, self.tile, self.epilogue = k, op, op.tile, epilogue
        self.spans = [each.points for each in op.transforms]
        self.points, self.depth = math.prod(self.spans), op.window.kernel[0] * op.operands[0].shape[-1]
        self.grid = _patch_grid(op.shape, op.window, op.patch)
        self.count = product(self.grid)
        fitting = k.target.cache_bytes // 2 // (self.points * expected(self.depth) * 4 * self.tile.rows)
        most = min(max(fitting, tuning.WINOGRAD_FEWEST_TILES), tuning.WINOGRAD_MOST_TILES) * self.tile.rows
        self.blocks = ceil_div(self.count, most)
        self.block = round_up(ceil_div(self.count, self.blocks), self.tile.rows)
        # An odd number of cache lines between points, or they would all compete for one set of the cache.
        self.data_stride = round_up(self.block * self.depth, 32) + 16
        self.sums_stride = round_up(self.block * self.tile.columns, 32) + 16
        self.data = k.scratch(F32, self.points * self.data_stride)
        self.sums = k.scratch(F32, self.points * self.sums_stride)
        self.halfway = k.array(F32, self.points * self.tile.lanes)  # between the two axes' transforms

    def write(self) -> None:
        k, tile, channels, columns = self.k, self.tile, self.op.operands[0].shape[-1], self.op.shape[-1]
        planes = self.op.window.kernel[0]
        k.most_parts = ceil_div(self.blocks, 2)  # each part of a block repeats the block's transform
        grid = ceil_div(self.count, self.block), ceil_div(columns, tile.columns)
        for (block,), first_panel, end_panel in k.tasks(*grid):
            first = block * k.size(self.block)
            count = k.min(k.size(self.count) - first, k.size(self.block))
            corners = k.array(I64, 3 * tuning.WINOGRAD_MOST_TILES * tile.rows)
            for patch in k.range(0, count):
                corner = self.corner(first + patch)
                for axis, value in enumerate(corner):
                    (corners + patch * 3 + axis).store(value)
                for tap in k.range(0, planes) if planes > 1 else [k.value(0)]:
                    table, target = self.pixels(corner, tap), self.data + (patch * planes + tap) * k.size(channels)
                    for channel, width in k.vectors(0, k.size(channels), channels, [tile.lanes]):
                        self.transform_data(table, target, channel, width)
            for panel in k.range(first_panel, end_panel):
                self.multiply(panel, count)
                start = panel * tile.columns
                for patch in k.range(0, count):
                    corner = [(corners + patch * 3 + axis).load() for axis in range(3)]
                    stop = k.min(start + tile.columns, k.size(columns))
                    for column, width in k.vectors(start, stop, columns, [tile.lanes]):
                        self.transform_sums(corner, self.sums + patch * tile.columns + (column - start), column, width)

    def corner(self, patch: Value) -> list[Index]:
        """The plane, row and column of a patch's first output."""
        plane, *indices = self.k.unravel(patch, self.grid)
        for axis, (m, gap) in enumerate(zip(self.op.patch, self.op.window.dilations[1:], strict=True)):
            laps, phase = self.k.unravel(indices[axis], (self.grid[1 + axis] // gap, gap))
            indices[axis] = laps * self.k.size(m * gap) + phase
        return [plane, *indices]

    def pixels(self, corner: Sequence[Index], tap: Value) -> Value:
        """A table of pointers to the pixels under a patch, in one plane. Those outside the image point at zeros."""
        k, (image, zeros, _), (height, width) = self.k, self.op.operands, self.spans
        _, (stride, _, _), (plane_gap, row_gap, gap), (front, top, left) = self.op.window
        item, plane = k.unravel(corner[0], self.op.shape[:2])
        z = tap * plane_gap + plane * stride - k.size(front)
        table = k.array(F32.pointer, self.points)
        for row in k.range(0, height):
            y = corner[1] - k.argument(top) + row * k.size(row_gap)
            for column in k.range(0, width):
                x = corner[2] - k.argument(left) + column * k.size(gap)
                inside = k.within(z, image.shape[1]) & k.within(y, image.shape[2]) & k.within(x, image.shape[3])
                pixel = k.address(image) + k.offset([item, z, y, x], image.region.strides[:4])
                (table + row * width + column).store(k.select(inside, pixel, k.address(zeros)))
        return table

    def rows_of(
        self, read: Callable[[Index], Value], down: Callable[[Sequence[Value]], list[Value]], count: int, size: int
    ) -> Iterator[tuple[Index, list[Value]]]:
        """Transforms each column of a patch with `down`, then loops over the `count` rows that this gives."""
        k, (height, width), lanes = self.k, self.spans, self.tile.lanes
        if height == 1:
            yield 0, [read(column) for column in range(width)]
            return
        for x in k.range(0, width):
            for row, value in enumerate(down([read(x + row * width) for row in range(height)])):
                (self.halfway + (x + row * width) * lanes).store(value)
        for y in k.range(0, count):
            yield y, [(self.halfway + (y * width + column) * lanes).load(size) for column in range(width)]

    def transform_data(self, table: Value, target: Value, channel: Index, size: int) -> None:
        (down, across), step = self.op.transforms, self.k.size(self.data_stride)

        def read(point: Index) -> Value:
            return ((table + point).load() + channel).load(size, fixed=True)

        for row, line in self.rows_of(read, down.of_inputs, down.points, size):
            place = target + row * across.points * step + channel
            for value in across.of_inputs(line):
                place.store(value)
                place += step

    def multiply(self, panel: Value, count: Value) -> None:
        k, tile, depth = self.k, self.tile, self.k.size(self.depth)
        table, words = k.array(F32.pointer, tile.rows), self.depth * tile.columns
        for point in k.range(0, self.points):
            weights = k.address(self.op.operands[2]) + (panel * self.points + point) * k.size(words)
            for start in k.range(0, count, tile.rows):
                data = self.data + point * k.size(self.data_stride)
                for row in range(tile.rows):
                    (table + row).store(data + k.min(start + row, count - 1) * depth)
                sums = self.sums + point * k.size(self.sums_stride) + start * tile.columns
                ahead = tile.prefetching(k, weights, self.depth, start, self.block)
                tile.multiply(k, (count - start, self.count), table, weights, sums, depth, ahead=ahead)

    def transform_sums(self, corner: Sequence[Index], sums: Value, column: Index, size: int) -> None:
        k, op, (down, across) = self.k, self.op, self.op.transforms
        step, (row_gap, gap) = k.size(self.sums_stride), map(k.size, op.window.dilations[1:])
        height, width = map(k.size, op.shape[2:4])
        at = self.epilogue.columns(column, size)

        def read(point: Index) -> Value:
            return (sums + point * step).load(size)

        for row, line in self.rows_of(read, down.of_products, op.patch[0], size):
            y = k.value(corner[1] + row * row_gap)
            with k.when(y < height):
                position = (y + corner[0] * height) * width
                for number, value in enumerate(across.of_products(line)):
                    x = k.value(corner[2] + number * gap)
                    with k.when(x < width):
                        self.epilogue.row(at, position + x).finish(value)
