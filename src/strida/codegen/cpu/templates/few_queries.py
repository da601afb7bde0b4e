"""Attention for very few queries (see `strida.codegen.key_shares`). Vectors lie along each key and each value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strida import tuning
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.target import Target
from strida.codegen.kernel import maths
from strida.codegen.kernel.ir import F32, Index, Value
from strida.codegen.key_shares import KeyShares, has_few_queries, split_keys, suits_shares
from strida.codegen.point import Point, fold_lanes
from strida.ir.attention import Attention
from strida.ir.dtypes import ALIGNMENT, FLOAT32
from strida.ir.sizes import ceil_div, hint
from strida.ir.tensor import Tensor
from strida.passes.attention import only_shifts
from strida.passes.schedule import Group


def fits(op: Attention, target: Target) -> bool:
    """Whether this template or the tiled one can take it."""
    return not has_few_queries(op) or suits_shares(op, target.lanes)


def in_shares(op: Attention) -> Tensor:
    return split_keys(op, tuning.CPU_ENOUGH_TASKS)


def attention(k: Kernel, group: Group) -> str:
    assert isinstance(group.anchor, KeyShares) and len(group.formula.terms) == 1
    _Attention(k, group.anchor, group.write).write()
    return "few_queries"


class _Rows:
    """The keys or the values of one head."""

    def __init__(self, k: Kernel, operands: Sequence[Tensor], batch: Sequence[Index]) -> None:
        (x, offsets), axis = operands, len(batch)
        self.k, self.x, self.steps = k, x, [k.size(y.region.strides[axis]) for y in (x, offsets)]
        self.start, self.offsets = (k.address(y) + k.offset(batch, y.region.strides[:axis]) for y in (x, offsets))

    def load(self, key: Value, columns: range) -> list[Value]:
        k, dtype = self.k, self.x.dtype
        row = self.start + key * self.steps[0] + (self.offsets + key * self.steps[1]).load(fixed=True)
        for column in range(columns.start, columns.stop, ALIGNMENT // dtype.itemsize):  # most rows follow each other
            k.effect("prefetch", (row + (column + tuning.CODES_PREFETCH_BYTES // dtype.itemsize),), 3)
        return [k.convert((row + column).load(columns.step), dtype, FLOAT32) for column in columns]


class _Attention:
    def __init__(self, k: Kernel, op: KeyShares, result: Tensor) -> None:
        self.k, self.op, self.result, self.lanes = k, op, k.address(result), k.target.lanes
        self.share = ceil_div(op.keys, op.shape[1] * self.lanes) * self.lanes
        self.scores = [k.scratch(F32, self.share) for _ in op.queries]
        self.key_axis = len(op.batch) + 2

    def write(self) -> None:
        k, op = self.k, self.op
        score = Point(k, op.formula, self.key_axis + 1)
        for batch, first_share, end_share in k.tasks(*op.batch, op.shape[1]):
            points = [score.moved(dict(enumerate([*batch, *query]))) for query in op.queries]
            keys, values = _Rows(k, op.operands[1:3], batch), _Rows(k, op.operands[3:5], batch)
            for share in k.range(first_share, end_share):
                start = k.min(share * k.size(self.share), k.size(op.keys))
                first, end = self.unmasked(points, start, k.min(start + k.size(self.share), k.size(op.keys)))
                self.multiply_keys(batch, keys, first, end)
                sums = [self.softmax(*pair, first, end - first) for pair in zip(points, self.scores, strict=True)]
                strides = op.tensor.region.strides[1:-1]
                places = [self.result + k.offset([share, *batch, *query], strides) for query in op.queries]
                self.add_values(values, first, end, places, sums)

    def unmasked(self, points: Sequence[Point], start: Value, stop: Value) -> tuple[Value, Value]:
        """The range without the keys at either end that every query gives a score of -inf."""
        k = self.k
        first, end = k.variable(start), k.variable(stop)
        for border, step in ((first, 1), (end, -1)) if only_shifts(self.op.score) else ():
            with k.repeat():
                k.leave_if(first.load() >= end.load())
                for point in points:
                    key = border.load() + min(step, 0)
                    k.leave_if(point.moved({self.key_axis: key}).result(k.value(0.0, F32)).ne(-math.inf))
                border.store(border.load() + step)
        return first.load(), end.load()

    def multiply_keys(self, batch: Sequence[Index], keys: _Rows, first: Value, end: Value) -> None:
        k, lanes, x = self.k, self.lanes, self.op.operands[0]
        queries = [k.address(x) + k.offset([*batch, *query], x.region.strides[:-1]) for query in self.op.queries]
        columns = range(0, hint(x.shape[-1]), lanes)

        def products(key: Value, count: int) -> list[Value]:
            """For each query, a vector in which each of `count` keys has as many lanes of partial sums."""
            if count > 1:
                pairs = zip(products(key, count // 2), products(key + count // 2, count // 2), strict=True)
                even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
                return [k.shuffle(a, b, even) + k.shuffle(a, b, odd) for a, b in pairs]
            totals: list[Value] = []
            for column, vector in zip(columns, keys.load(k.min(key, end - 1), columns), strict=True):
                factors = [(query + column).load(lanes) for query in queries]
                totals = [k.fma(a, vector, totals[n]) if totals else a * vector for n, a in enumerate(factors)]
            return totals

        for key in k.range(first, end, lanes):
            for scores, vector in zip(self.scores, products(key, lanes), strict=True):
                (scores + (key - first)).store(vector)

    def softmax(self, point: Point, scores: Value, first: Value, count: Value) -> tuple[Value, Value]:
        """Turns scores into weights. Gives the largest score, and the weights' total."""
        k, lanes = self.k, self.lanes
        peaks, totals = (k.variable(value, F32.wide(lanes)) for value in (float(np.finfo("f").min), 0.0))
        whole = count - count % lanes
        for start, stop, width in ((k.value(0), whole, lanes), (whole, count, 1)):
            for key in k.range(start, stop, width):
                score = point.widened(self.key_axis, first + key, width).result((scores + key).load(width))
                (scores + key).store(score.splat(width))
                peaks.store(k.max(score, peaks.load()))  # a NaN is skipped here, and reaches the total by itself
        for key in k.range(count, (count + (lanes - 1)) // lanes * lanes):
            (scores + key).store(-math.inf)
        peak = fold_lanes("max", peaks.load())
        for key in k.range(0, count, lanes):
            weights = maths.exp_of_negative((scores + key).load(lanes) - peak)
            (scores + key).store(weights)
            totals.store(totals.load() + weights)
        return peak, fold_lanes("add", totals.load())

    def add_values(
        self, values: _Rows, first: Value, end: Value, places: Sequence[Value], sums: Sequence[tuple[Value, Value]]
    ) -> None:
        """As many columns at a time as the registers hold sums for."""
        k, lanes, size = self.k, self.lanes, hint(self.op.shape[-1])
        width = max((k.target.registers - 2) // (len(places) + 1), 1) * lanes
        for start in range(0, size, width):
            columns = range(start, min(start + width, size), lanes)
            totals = [[k.variable(0.0, F32.wide(lanes)) for _ in columns] for _ in places]
            for key in k.range(first, end):
                vectors = values.load(key, columns)
                for scores, line in zip(self.scores, totals, strict=True):
                    weight = (scores + (key - first)).load()
                    for vector, total in zip(vectors, line, strict=True):
                        total.store(k.fma(vector, weight, total.load()))
            for place, line, (peak, weight) in zip(places, totals, sums, strict=True):
                for column, total in zip(columns, line, strict=True):
                    for part, value in enumerate((total.load(), weight, peak)):
                        (place + k.size(self.op.size // 3 * part) + column).store(value.splat(lanes))
