"""Attention on Intel's matrix unit. A head's keys and values are packed once; its queries pass 32 at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.templates import amx
from strida.codegen.cpu.templates.amx import SIDE, STEP
from strida.codegen.kernel import maths
from strida.codegen.kernel.ir import F32, U16, U32, Index, Value
from strida.codegen.point import Epilogue, Point, fold_lanes
from strida.ir import guards
from strida.ir.attention import Attention
from strida.ir.dtypes import FLOAT32
from strida.ir.padding import contiguous_rows
from strida.ir.sizes import ceil_div, product
from strida.ir.tensor import Tensor
from strida.ir.term import Term
from strida.passes.formula import Formula
from strida.passes.halves import as_stored
from strida.passes.schedule import Anchor, Group

_LANES = 16


@dataclass(eq=False, repr=False)
class AmxAttention(Anchor):
    """See `strida.ir.attention.Attention`, but the keys are [batch..., N, D], and all three are bfloat16.

    The rows of keys and values are padded to whole steps.
    """

    score: tuple[Term, ...]
    zero_if_nan: bool


def fits(op: Attention) -> bool:
    return isinstance(op.operands[0].shape[-1], int) and isinstance(op.shape[-1], int)


def on_matrix_unit(op: Attention) -> Tensor:
    queries, keys, values = (as_stored(x).cast(amx.bfloat16()) for x in op.operands[:3])
    operands = contiguous_rows(queries), contiguous_rows(keys.move_axis(-1, -2), SIDE), contiguous_rows(values, SIDE)
    return AmxAttention(op.dtype, op.shape, (*operands, *op.operands[3:]), op.flops, op.score, op.zero_if_nan).tensor


def attention(k: Kernel, group: Group) -> str:
    assert isinstance(group.anchor, AmxAttention)
    with amx.configured(k):
        _Attention(k, group.anchor, Epilogue(k, group.formula, group.write)).write()
    return "amx_attention"


class _Attention:
    def __init__(self, k: Kernel, op: AmxAttention, epilogue: Epilogue) -> None:
        self.k, self.op, self.epilogue = k, op, epilogue
        self.batch, self.queries, self.keys = op.shape[:-2], op.shape[-2], op.operands[1].shape[-2]
        self.depth, self.size = (guards.static(x.shape[-1]) for x in op.operands[1:3])
        self.key_steps = ceil_div(self.keys, SIDE)
        self.pitch = self.key_steps * SIDE + SIDE + _LANES  # with room for padding, and never a power of two
        self.packed_queries = k.scratch(U16, SIDE * self.depth)
        self.packed_keys = k.scratch(U32, self.key_steps * SIDE * self.depth // 2)
        self.packed_values = k.scratch(U16, self.key_steps * SIDE * self.size)
        self.scores, self.weights = k.scratch(F32, SIDE * self.pitch), k.scratch(U16, self.key_steps * STEP)
        self.sums, self.totals = k.array(F32, STEP), k.array(F32, SIDE)
        k.most_parts = 2  # each part packs its head again

    def write(self) -> None:
        k, op = self.k, self.op
        score = Point(k, Formula(list(op.score), list(op.operands[3:])), len(op.shape)).hoist(range(len(op.shape)))
        for batch, first, last in k.tasks(*self.batch, ceil_div(self.queries, SIDE)):
            self.pack_keys(batch)
            self.pack_values(batch)
            head = score.moved(dict(enumerate(batch)))
            for top in k.range(first * SIDE, last * SIDE, SIDE):
                rows = k.min(k.size(self.queries) - top, SIDE)
                for row in k.range(0, rows):
                    x = op.operands[0]
                    amx.pack_row(
                        k, self.row(x, batch, top + row), x.dtype, x.shape[-1], self.packed_queries + row * SIDE
                    )
                for step in k.range(0, k.size(self.key_steps)):
                    keys, scores = self.packed_keys + step * (SIDE * self.depth // 2), self.scores + step * SIDE
                    amx.multiply(k, rows, self.packed_queries, keys, self.depth // SIDE, scores, k.size(self.pitch))
                for row in k.range(0, rows):
                    self.softmax(head.moved({len(batch): top + row}).hoist([len(batch) + 1]), row)
                self.finish(batch, top, rows)

    def row(self, x: Tensor, batch: list[Index], index: Index) -> Value:
        return self.k.address(x) + self.k.offset([*batch, index], x.region.strides[:-1])

    def key(self, x: Tensor, batch: list[Index], index: Value) -> Value:
        """The last step's spare keys repeat the last one, and get no weight."""
        return self.row(x, batch, self.k.min(index, self.k.size(self.keys - 1)))

    def pack_keys(self, batch: list[Index]) -> None:
        """A transposition of words, in squares of 16."""
        k, words = self.k, self.depth // 2
        for first in k.range(0, k.size(self.key_steps) * SIDE, _LANES):
            rows = [self.key(self.op.operands[1], batch, first + n).cast(U32.pointer) for n in range(_LANES)]
            target = self.packed_keys + (first // SIDE * (SIDE * words) + first % SIDE)
            for word in k.range(0, words, _LANES):
                vectors = [(row + word).load(_LANES) for row in rows]
                for _ in range(4):
                    vectors = [x for pair in zip(vectors[:8], vectors[8:], strict=True) for x in _interleaved(*pair)]
                for number, vector in enumerate(vectors):
                    (target + (word + number) * SIDE).store(vector)

    def pack_values(self, batch: list[Index]) -> None:
        k = self.k
        for first in k.range(0, k.size(self.key_steps) * SIDE, 2):
            even, odd = (self.key(self.op.operands[2], batch, first + n) for n in range(2))
            for column in k.range(0, self.size, SIDE):
                target = self.packed_values + (column * k.size(self.key_steps) + first) * SIDE
                for number, vector in enumerate(_interleaved((even + column).load(SIDE), (odd + column).load(SIDE))):
                    (target + number * SIDE).store(vector)

    def softmax(self, query: Point, row: Value) -> None:
        """Turns a row of scores into weights, which are not yet divided by their total."""
        k, scores = self.k, self.scores + row * self.k.size(self.pitch)
        # Not -inf: a row in which every key is masked must give weights of 0, not NaN.
        peak, total = k.variable(float(np.finfo("f").min), F32.wide(SIDE)), k.variable(0, F32.wide(SIDE))
        for index, width in k.vectors(0, k.size(self.keys), self.keys, [SIDE, 4]):
            score = query.widened(len(self.batch) + 1, index, width).result((scores + index).load(width))
            (scores + index).store(score)
            spread = k.shuffle(score, score, [lane % width for lane in range(SIDE)]) if width > 1 else score
            peak.store(k.max(spread, peak.load()))  # a NaN is skipped here, and reaches the total by itself
        (scores + k.size(self.keys)).store(k.value(-math.inf, F32.wide(SIDE)))
        highest = _highest(peak.load())
        for step in k.range(0, k.size(self.key_steps)):
            weights = maths.exp_of_negative((scores + step * SIDE).load(SIDE) - highest)
            total.store(total.load() + weights)
            (self.weights + (step * STEP + row * SIDE)).store(k.convert(weights, FLOAT32, amx.bfloat16()))
        (self.totals + row).store(fold_lanes("add", total.load()))

    def finish(self, batch: list[Index], top: Value, rows: Value) -> None:
        k, size = self.k, guards.static(self.op.shape[-1])
        first_row = top + k.offset(batch, [product(self.op.shape[axis + 1 : -1]) for axis in range(len(batch))])
        for column in range(0, size, SIDE):
            values = self.packed_values + k.size(self.key_steps) * (column * SIDE)
            amx.multiply(k, rows, self.weights, values, k.size(self.key_steps), self.sums, SIDE)
            columns = self.epilogue.columns(column, min(size - column, SIDE))
            for row in k.range(0, rows):
                total = (self.totals + row).load()
                result = (self.sums + row * SIDE).load(columns.width) * (1 / total)
                result = k.select(total > 0, result, 0.0) if self.op.zero_if_nan else result
                self.epilogue.row(columns, first_row + row).finish(result)


def _interleaved(a: Value, b: Value) -> list[Value]:
    """The lanes of both in turn, as two vectors."""
    width = a.type.lanes
    picks = [lane + side for lane in range(width) for side in (0, width)]
    return [a.builder.shuffle(a, b, picks[:width]), a.builder.shuffle(a, b, picks[width:])]


def _highest(x: Value) -> Value:
    """Of lanes that are not NaN, which is cheaper than `fold_lanes`."""
    k, half = x.builder, x.type.lanes // 2
    return _highest(k.max(k.shuffle(x, x, range(half)), k.shuffle(x, x, range(half, 2 * half)))) if half else x
