"""Panels that a Gemm kernel makes for itself, from a matrix that is kept compressed or computed at run time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.templates.tile import Tile
from strida.codegen.kernel.ir import Index, Value
from strida.codegen.point import Point
from strida.ir.sizes import product
from strida.passes.formula import Formula


class Unpacker:
    """The formula gives the matrix as [batch..., panels, depth..., tile.columns]; `indices` pick one panel."""

    def __init__(self, k: Kernel, tile: Tile, formula: Formula, indices: Sequence[Index]) -> None:
        self.k, self.tile, self.shape = k, tile, formula.reads[0].shape
        self.column_axis = len(self.shape) - 1
        self.depth_axes = range(len(indices), self.column_axis)
        self.start = Point(k, formula, len(self.shape)).moved(dict(enumerate(indices)))
        self.row_type = tile.word.wide(tile.columns)

    def rows(self, width: int) -> Iterator[Value]:
        """Loops over the depth, giving the first `width` columns."""
        vector = self.start.widened(self.column_axis, 0, width)
        for point in vector.nest(self.depth_axes, self.shape, vector.root):
            yield point.result().splat(width)

    def times_row(self, left: Value) -> Value:
        """A single row would use each weight only once, so it is multiplied on the way, and no panel is stored."""
        total, place = self.k.variable(0, self.row_type), self.k.variable(left)
        for row in self.rows(self.tile.columns):
            total.store(self.k.fma(row, place.load().load(), total.load()))
            place.store(place.load() + 1)
        return total.load()

    def allocate(self) -> Value:
        return self.k.scratch(self.tile.word, product(self.shape[self.depth_axes.start :]))

    def fill(self, panel: Value, width: int) -> None:
        place = self.k.variable(panel)
        for row in self.rows(width):
            self._next_row(place, whole=width == self.tile.columns).store(row)

    def fill_one_by_one(self, panel: Value, width: Value) -> None:
        """For a width that only the run knows."""
        place = self.k.variable(panel)
        for point in self.start.nest(self.depth_axes, self.shape):
            row = self._next_row(place, whole=False)
            for column in self.k.range(0, width):
                (row + column).store(point.moved({self.column_axis: column}).result())

    def _next_row(self, place: Value, whole: bool) -> Value:
        row = place.load()
        place.store(row + self.tile.columns)
        if not whole:  # stale bits in the unused lanes could be slow subnormals
            row.store(self.k.value(0, self.row_type))
        return row
