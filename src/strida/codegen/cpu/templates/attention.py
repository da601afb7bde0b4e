"""Attention in tiles, with an online softmax, so that only a block of scores exists at a time.

Each lane of a vector is one query. Both products are then transposed, `K Q^T` and `V^T P^T`, which lets the
register tile read keys and values where they lie, and needs no sums across lanes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strida import tuning
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.target import Target
from strida.codegen.cpu.templates.tile import Tile
from strida.codegen.kernel import maths
from strida.codegen.kernel.ir import F32, Index, Value
from strida.codegen.point import Epilogue, Point, fold_lanes
from strida.ir.attention import Attention
from strida.ir.padding import contiguous_rows
from strida.ir.sizes import Size, ceil_div, expected, product
from strida.ir.tensor import IOTA, Map, Tensor
from strida.ir.term import Term
from strida.passes.attention import only_shifts
from strida.passes.formula import Formula
from strida.passes.schedule import Anchor, Group

_MASKED = -1e30  # masks add -inf or the lowest float, and no real score comes near this


@dataclass(eq=False, repr=False)
class TiledAttention(Anchor):
    """See `strida.ir.attention.Attention`."""

    score: tuple[Term, ...]
    zero_if_nan: bool
    tile: Tile


def tiled(op: Attention, target: Target) -> Tensor:
    queries = op.shape[-2]
    widths = 1, 2, 4  # the softmax works on whole rows of the tile, and LLVM takes other widths apart
    tile = Tile.choose(target, "float32", queries if isinstance(queries, int) else tuning.OPEN_QUERIES, widths)

    def by_query(mask: Tensor) -> Tensor:
        """With the queries next to each other in memory, and padded to whole vectors."""
        if mask.region.strides[-2] == 0 or mask.buffer is IOTA:
            return mask
        stored = contiguous_rows(mask.unbroadcast().move_axis(-2, -1), tile.columns)
        return stored.slice(-1, 0, queries).move_axis(-1, -2).broadcast(mask.shape)

    q, keys, values = op.operands[:3]
    if expected(queries) >= tuning.QUERIES_TO_GATHER_HEADS and len({q.buffer, keys.buffer, values.buffer}) == 3:
        keys, values = _by_head(keys.move_axis(-1, -2)).move_axis(-1, -2), _by_head(values)
    operands = (q, keys, values, *map(by_query, op.operands[3:]))
    return TiledAttention(op.dtype, op.shape, operands, op.flops, op.score, op.zero_if_nan, tile).tensor


def _by_head(x: Tensor) -> Tensor:
    """A copy with a head's rows next to each other, so that they stream. It is made only of a temporary, whose
    memory it then frees.
    """
    is_temporary = isinstance(x.buffer, Map | Anchor) and x.unbroadcast().size == x.buffer.size
    if not is_temporary or x.region.strides[-2] == x.shape[-1]:
        return x
    return x.unbroadcast().copy().broadcast(x.shape)


def attention(k: Kernel, group: Group) -> str:
    assert isinstance(group.anchor, TiledAttention)
    _Attention(k, group.anchor, Epilogue(k, group.formula, group.write)).write()
    return "attention"


class _Attention:
    def __init__(self, k: Kernel, op: TiledAttention, epilogue: Epilogue) -> None:
        self.k, self.op, self.epilogue = k, op, epilogue
        self.batch, self.queries, self.size = op.shape[:-2], op.shape[-2], op.shape[-1]
        self.depth, self.keys = op.operands[1].shape[-2:]
        self.tile, self.width = op.tile, op.tile.columns
        self.block = max(tuning.SCORE_BLOCK_BYTES // (4 * self.width * self.tile.rows), 1) * self.tile.rows
        self.packed = k.scratch(F32, self.depth * self.width)
        self.scores = k.scratch(F32, self.block * self.width)
        self.result = k.scratch(F32, self.size * self.width)
        self.sums = k.array(F32, self.tile.rows * self.width)
        self.table = k.array(F32.pointer, self.tile.rows)

    def write(self) -> None:
        k, op, width = self.k, self.op, self.width
        formula = Formula(list(op.score), list(op.operands[3:]))
        score = Point(k, formula, len(op.shape)).hoist(range(len(op.shape)))
        for batch, first, last in k.tasks(*self.batch, ceil_div(self.queries, width)):
            q, keys, values = (k.address(x) + k.offset(batch, x.region.strides[:-2]) for x in op.operands[:3])
            for start in k.range(first * width, last * width, width):
                self.pack_queries(q, start)
                at = score.moved(dict(enumerate(batch))).widened(len(batch), start, width).hoist([len(batch) + 1])
                # Not -inf: a block in which every key is masked must give weights of 0, not NaN.
                peak, total = (k.variable(value, F32.wide(width)) for value in (float(np.finfo("f").min), 0.0))
                for column in k.range(0, k.size(self.size)):
                    (self.result + column * width).store(k.value(0.0, F32.wide(width)))
                for key, count in self.blocks(at, peak):
                    self.multiply_keys(keys, key, count)
                    self.add_values(values, key, count, self.softmax(at, key, count, peak, total))
                self.finish(batch, start, total.load())

    def blocks(self, at: Point, peak: Value) -> Iterator[tuple[Value, Value]]:
        """Loops over the keys. Those at the end that are masked for all these queries, as by padding or a causal mask,
        would get weights of 0. They count only for a query that sees no key at all.
        """
        k, keys = self.k, self.k.size(self.keys)
        first, end = k.variable(0), k.variable(keys)
        if only_shifts(self.op.score) and any(x.region.strides[-1] != 0 for x in self.op.operands[3:]):
            with k.repeat():
                k.leave_if(end.load().eq(0))
                shift = at.moved({len(self.batch) + 1: end.load() - 1}).result(k.value(0.0, F32.wide(self.width)))
                k.leave_if(fold_lanes("max", ~(shift < _MASKED)))
                end.store(end.load() - 1)
        with k.repeat():
            with k.when(first.load() >= end.load()):
                k.leave_if(end.load().eq(keys) | fold_lanes("min", peak.load() > _MASKED / 2))
                end.store(keys)
            count = k.min(end.load() - first.load(), self.block)
            yield first.load(), count
            first.store(first.load() + count)

    def fill_table(self, first: Value, stride: Size, count: Index) -> None:
        for row in range(self.tile.rows):
            (self.table + row).store(first + self.k.min(row, self.k.value(count) - 1) * self.k.size(stride))

    def pack_queries(self, q: Value, start: Value) -> None:
        """Spare lanes repeat the last query."""
        k, (row_stride, stride) = self.k, self.op.operands[0].region.strides[-2:]
        for lane in k.range(0, self.width):
            row = q + k.min(start + lane, k.size(self.queries) - 1) * k.size(row_stride)
            for index, lanes in k.vectors(0, k.size(self.depth), self.depth, [4]):
                for offset in range(lanes):
                    value = (row + (index + offset) * k.size(stride)).load(fixed=True)
                    (self.packed + lane + index * self.width + offset * self.width).store(value)

    def multiply_keys(self, keys: Value, first: Value, count: Value) -> None:
        k, (stride, key_stride) = self.k, self.op.operands[1].region.strides[-2:]
        for start in k.range(0, count, self.tile.rows):
            self.fill_table(keys + (first + start) * k.size(key_stride), key_stride, count - start)
            scores, step = self.scores + start * self.width, None if stride == 1 else k.size(stride)
            self.tile.multiply(
                k, (count - start, self.keys), self.table, self.packed, scores, k.size(self.depth), step=step
            )

    def softmax(self, at: Point, first: Value, count: Value, peak: Value, total: Value) -> Value:
        """Turns a block of scores into weights. Returns the factor by which the earlier blocks' weights shrink."""
        k, old_peak = self.k, peak.load()
        for key in k.range(0, count):
            place = self.scores + key * self.width
            score = at.moved({len(self.batch) + 1: first + key}).result(place.load(self.width))
            place.store(score)
            peak.store(k.max(score, peak.load()))  # a NaN is skipped here, and reaches the total by itself
        shrink = maths.exp_of_negative(old_peak - peak.load())
        total.store(total.load() * shrink)
        for key in k.range(0, count):
            place = self.scores + key * self.width
            weight = maths.exp_of_negative(place.load(self.width) - peak.load())
            place.store(weight)
            total.store(total.load() + weight)
        return shrink

    def add_values(self, values: Value, first: Value, count: Value, shrink: Value) -> None:
        k, (key_stride, stride) = self.k, self.op.operands[2].region.strides[-2:]
        size, step = k.size(self.size), k.size(key_stride)
        for start in k.range(0, size, self.tile.rows):
            self.fill_table(values + first * step + start * k.size(stride), stride, size - start)
            self.tile.multiply(k, (size - start, self.size), self.table, self.scores, self.sums, count, step=step)
            for row in k.range(0, k.min(size - start, self.tile.rows)):
                place = self.result + (start + row) * self.width
                place.store(k.fma(place.load(self.width), shrink, (self.sums + row * self.width).load(self.width)))

    def finish(self, batch: list[Index], start: Value, total: Value) -> None:
        k, width = self.k, self.width
        scale = 1 / total
        for column in k.range(0, k.size(self.size)):
            value = (self.result + column * width).load(width) * scale
            (self.result + column * width).store(k.select(total > 0, value, 0.0) if self.op.zero_if_nan else value)
        strides = [product(self.op.shape[axis + 1 : -1]) for axis in range(len(batch))]
        first_row = start + k.offset(batch, strides)
        for lane in k.range(0, k.min(k.size(self.queries) - start, width)):
            row = self.epilogue.row(self.epilogue.start, first_row + lane)
            for first, lanes in k.vectors(0, k.size(self.size), self.size, [k.target.lanes]):
                place = self.result + lane + first * width
                values = k.vector([(place + offset * width).load() for offset in range(lanes)])
                row.widened(len(self.epilogue.row_axes), first, lanes).finish(values)
