"""The register tile for quantised weights and rounded activations: integer sums over each run, then its scales.

Each lane is a column. A code's bits lie in one or two planes, whose bytes hold several codes each, so that a shift and
a mask give a lane the four bytes that one instruction multiplies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strida import tuning
from strida.codegen.cpu.templates.tile import Tile, dot, pinned
from strida.codegen.kernel.elementwise import cast, stored_type
from strida.codegen.kernel.ir import F32, I8, I32, I64, U32, Builder, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.ir.dtypes import ALIGNMENT, FLOAT32, DType

GROUP = 4  # bytes that a lane multiplies at once
# A run of activations is a record: its bytes, and then these words.
SCALE, CORRECTION, TOTAL = range(3)  # the correction is the bytes' sum times minus the weights' common zero point


def record_bytes(run: int) -> int:
    return run + 3 * 4


class Factor(NamedTuple):
    """An array with a value for each column and each so many `runs`."""

    dtype: DType
    runs: int


class CodedTile(NamedTuple):
    """A weight is `(code + lowest - zero) * scale + minimum`. The last three are products of factors."""

    tile: Tile
    run: int
    planes: tuple[int, ...]
    scale: tuple[Factor, ...]
    zero: tuple[Factor, ...]  # none if all share one, which the activations' correction then accounts for
    minimum: tuple[Factor, ...]
    lowest: int


@functools.lru_cache(maxsize=256)
def tile_function(coded: CodedTile, height: int) -> Function:
    """It takes a table of rows, where to put the sums, the number of runs, and one panel of each plane and factor."""
    factors = (*coded.scale, *coded.zero, *coded.minimum)
    arrays = [U32] * len(coded.planes) + [stored_type(factor.dtype) for factor in factors]
    k = Builder([I32.pointer.pointer, F32.pointer, I64, *(type.pointer for type in arrays)])
    _Writer(k, coded, height).write()
    return emit(k, "coded_tile")


class _Writer:
    def __init__(self, k: Builder, coded: CodedTile, height: int) -> None:
        self.k, self.coded, self.tile = k, coded, coded.tile
        table, self.result, self.runs, *arrays = k.parameters
        self.planes, self.factors = arrays[: len(coded.planes)], arrays[len(coded.planes) :]
        self.rows = [(table + row).load() for row in range(height)]
        self.starts = range(0, self.tile.columns, self.tile.lanes)

    def write(self) -> None:
        k, coded, lanes, words = self.k, self.coded, self.tile.lanes, self.coded.run // GROUP
        totals = [[k.variable(0, F32.wide(lanes)) for _ in self.starts] for _ in self.rows]
        for run in k.range(0, self.runs):
            records = [row + run * (record_bytes(coded.run) // 4) for row in self.rows]
            sums = [[(record + words + CORRECTION).load().splat(lanes)] * len(self.starts) for record in records]
            for group, vectors in self.groups(run):
                for record, line in zip(records, sums, strict=True):
                    left = (record + group).load().splat(lanes)
                    line[:] = [self.multiply(total, left, codes) for total, codes in zip(line, vectors, strict=True)]
            for place, start in enumerate(self.starts):
                scale, offset = self.parameters(run, start)
                for record, line, row in zip(records, sums, totals, strict=True):
                    floats = (record + words).cast(F32.pointer)
                    total = k.fma(line[place].cast(F32), scale * (floats + SCALE).load(), row[place].load())
                    total = total if offset is None else k.fma(offset, (floats + TOTAL).load(), total)
                    row[place].store(pinned(self.tile.target, total))
        for number, row in enumerate(totals):
            for start, total in zip(self.starts, row, strict=True):
                (self.result + (number * self.tile.columns + start)).store(total.load())

    def groups(self, run: Value) -> Iterator[tuple[int, list[Value]]]:
        """The number of each group of four codes in a run, and their bytes for each vector of columns."""
        counts = [self.coded.run * bits // 32 for bits in self.coded.planes]  # of words in a run
        panels = [plane + run * (count * self.tile.columns) for plane, count in zip(self.planes, counts, strict=True)]
        for panel, count in zip(panels, counts, strict=True):
            self.prefetch(panel, count * self.tile.columns, tuning.CODES_PREFETCH_BYTES * count // counts[0])
        for word in range(counts[0]):
            lowest = [(panels[0] + (word * self.tile.columns + start)).load(self.tile.lanes) for start in self.starts]
            for group in range(word, self.coded.run // GROUP, counts[0]):
                vectors = [_field(x, self.coded.planes[0], group // counts[0], 0) for x in lowest]
                for panel, count, bits in zip(panels[1:], counts[1:], self.coded.planes[1:], strict=True):
                    place = panel + group % count * self.tile.columns
                    upper = [(place + start).load(self.tile.lanes) for start in self.starts]
                    fields = [_field(x, bits, group // count, self.coded.planes[0]) for x in upper]
                    vectors = [low | high for low, high in zip(vectors, fields, strict=True)]
                yield group, [x.bitcast(I32) for x in vectors]

    def prefetch(self, place: Value, count: int, distance: int) -> None:
        assert place.type.element
        size = place.type.element.bits // 8
        for element in range(0, count, ALIGNMENT // size):
            self.k.effect("prefetch", (place + (element + distance // size),), 3)

    def multiply(self, total: Value, left: Value, codes: Value) -> Value:
        k, tile = self.k, self.tile
        if tile.product == "vpmaddubsw" and self.coded.planes == (8,):  # it would saturate, so the sign changes sides
            weights, activations = codes.bitcast(I8), left.bitcast(I8)
            codes, left = (k.select(weights < 0, -x, x).bitcast(I32) for x in (weights, activations))
        return pinned(tile.target, dot(tile.target, tile.product, total, codes, left))

    def parameters(self, run: Value, start: int) -> tuple[Value, Value | None]:
        """The scale, and what multiplies the activations' total."""
        coded, arrays = self.coded, iter(self.factors)

        def product(factors: Sequence[Factor]) -> Value | None:
            values = []
            for dtype, runs in factors:
                place = next(arrays) + ((run.cast(U32) // runs).cast(I64) * self.tile.columns + start)
                if not start:
                    self.prefetch(place, 1, tuning.FACTORS_PREFETCH_BYTES)
                values.append(cast(place.load(self.tile.lanes), dtype, FLOAT32, self.tile.target.converts_float16))
            return math.prod(values[1:], start=values[0]) if values else None

        scale, zero, minimum = map(product, (coded.scale, coded.zero, coded.minimum))
        assert scale is not None
        if zero is None:
            return scale, minimum
        offset = (float(coded.lowest) - zero) * scale
        return scale, offset if minimum is None else offset + minimum


def _field(words: Value, bits: int, field: int, position: int) -> Value:
    """One field of each byte, moved to begin at the bit `position`."""
    if bits == 8:
        return words
    shift = field * bits - position
    moved = words >> shift if shift > 0 else words << -shift if shift else words
    return moved & ((1 << bits) - 1 << position) * 0x01010101
