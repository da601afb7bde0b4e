"""How a Gemm kernel reads weights that are packed codes (see `passes.codes`).

Each lane loads a word that holds successive codes of one column, so nothing has to move between lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from strida import tuning
from strida.codegen.codes import WORD_BITS
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.passes.codes import Coding
from strida.codegen.cpu.templates.tile import Tile, pinned
from strida.codegen.kernel.ir import F32, I32, U32, Value
from strida.codegen.point import fold_lanes
from strida.ir.dtypes import ALIGNMENT
from strida.ir.tensor import Tensor


class Dequantizer:
    """The operands are the codes [panels, words * tile.columns], and their parameters [panels, runs, tile.columns]."""

    def __init__(self, k: Kernel, tile: Tile, coding: Coding, operands: Sequence[Tensor]) -> None:
        self.k, self.tile, self.coding = k, tile, coding
        self.codes, *self.parameters = operands
        self.runs, self.per_word = self.parameters[0].shape[1], WORD_BITS // coding.bits
        self.depth = self.runs * coding.run
        self.starts = range(0, tile.columns, tile.lanes)

    def panel(self, number: Value) -> Value:
        """One panel of floats, in scratch memory."""
        k, bits, columns = self.k, self.coding.bits, self.tile.columns
        panel = k.scratch(F32, self.depth * columns)
        for run in k.range(0, k.size(self.runs)):
            parameters = [self.parameters_of(number, run, start) for start in self.starts]
            for first, words in self.words(number, run):
                for start, word, (scale, zero, *minimum) in zip(self.starts, words, parameters, strict=True):
                    for field in range(self.per_word):
                        weight = ((word >> field * bits & (1 << bits) - 1).cast(I32) - zero).cast(F32) * scale
                        (panel + (first + field) * columns + start).store(sum(minimum, weight).splat(self.tile.lanes))
        return panel

    def prepare_row(self, left: Value) -> None:
        """For `times_row`: the sum of each run, and each element divided by the place value of its code's field."""
        k, last = self.k, self.per_word - 1
        self.row, self.row_sums = k.scratch(F32, self.depth), k.scratch(F32, self.runs)
        places = k.vector([k.value(2.0 ** -(field % last * self.coding.bits), F32) for field in range(self.per_word)])
        for run in k.range(0, k.size(self.runs)):
            total = k.variable(0, F32.wide(self.per_word))
            for first in k.range(run * self.coding.run, (run + 1) * self.coding.run, self.per_word):
                x = (left + first).load(self.per_word)
                (self.row + first).store(x * places)
                total.store(total.load() + x)
            (self.row_sums + run).store(fold_lanes("add", total.load()))

    def times_row(self, number: Value, result: Value) -> None:
        """A single row uses each weight once, so a code is only masked, converted and multiplied where it lies."""
        k, tile, bits, type = self.k, self.tile, self.coding.bits, F32.wide(self.tile.lanes)
        totals = [k.variable(0, type) for _ in self.starts]
        for run in k.range(0, k.size(self.runs)):
            sums = [(k.variable(0, type), k.variable(0, type)) for _ in self.starts]  # two, to hide the latency
            for first, words in self.words(number, run):
                for field in range(self.per_word):
                    x, shift = (self.row + first + field).load(), field * bits
                    for word, pair in zip(words, sums, strict=True):
                        # The last field would reach the sign.
                        code = word >> shift if field == self.per_word - 1 else word & (1 << bits) - 1 << shift
                        total = pair[field % 2]
                        total.store(pinned(tile.target, k.fma(code.cast(I32).cast(F32), x, total.load())))
            row_sum = (self.row_sums + run).load()
            for start, total, (even, odd) in zip(self.starts, totals, sums, strict=True):
                scale, zero, *minimum = self.parameters_of(number, run, start)
                total.store(k.fma(k.fma(zero.cast(F32), -row_sum, even.load() + odd.load()), scale, total.load()))
                for each in minimum:
                    total.store(k.fma(each, row_sum, total.load()))
        for start, total in zip(self.starts, totals, strict=True):
            (result + start).store(total.load())

    def words(self, number: Value, run: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Loops over a run. Gives the depth of the words' first codes, and a vector of words for each start."""
        k, tile, count = self.k, self.tile, self.coding.run // self.per_word
        panel = (k.address(self.codes) + k.offset([number], self.codes.region.strides[:1])).cast(U32.pointer)
        for word in k.range(run * count, (run + 1) * count):
            place = panel + word * tile.columns
            for line in range(0, 4 * tile.columns, ALIGNMENT):
                k.effect("prefetch", (place + (tuning.CODES_PREFETCH_BYTES + line) // 4,), 3)
            yield word * self.per_word, [(place + start).load(tile.lanes) for start in self.starts]

    def parameters_of(self, number: Value, run: Value, start: int) -> list[Value]:
        """The scale, the zero point as the codes are stored, and the minimum if there is one."""

        def load(x: Tensor) -> Value:
            place = self.k.address(x) + self.k.offset([number, run], x.region.strides[:2])
            return (place + start).load(self.tile.lanes) if x.region.strides[-1] else place.load()

        scale, zero, *minimum = map(load, self.parameters)
        return [scale, zero.cast(I32) - self.coding.lowest, *minimum]
