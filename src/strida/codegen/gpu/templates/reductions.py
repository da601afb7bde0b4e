"""The kernel for reductions and what surrounds them, such as a softmax or a layer norm.

A team of threads takes each row, and passes over it once for each reduction and once more to store. Where the data
lies along the rows, the members read neighbouring vectors. Where it lies across them, each lane is a row of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

from strida import tuning
from strida.codegen.gpu.kernel import Kernel
from strida.codegen.gpu.templates.maps import lanes_for
from strida.codegen.gpu.templates.teams import WARP, RowTeams, team_size
from strida.codegen.kernel.ir import Index, Value
from strida.codegen.point import Point, fold_lanes
from strida.codegen.totals import Total
from strida.ir.estimates import ample
from strida.ir.sizes import Size, ceil_div, expected, product
from strida.ir.tensor import IOTA
from strida.passes.schedule import Group


def reduction(k: Kernel, group: Group) -> str:
    by_column = _lies_across(group)
    _Reduction(k, group, by_column).write()
    return "columns" if by_column else "rows"


def _lies_across(group: Group) -> bool:
    """Whether the largest read is contiguous from row to row, rather than along each."""
    outer = group.write.rank - group.inner
    reads = [x for x in group.formula.reads if x.buffer is not IOTA]
    if not outer or not reads:
        return False
    strides = max(reads, key=lambda x: expected(x.unbroadcast().size)).region.strides
    return strides[outer - 1] == 1 and strides[-1] != 1


class _Reduction:
    def __init__(self, k: Kernel, group: Group, by_column: bool) -> None:
        self.k, self.group, self.by_column = k, group, by_column
        rank, outer = group.write.rank, group.write.rank - group.inner
        self.inner = range(outer, rank)
        self.axis = outer - 1 if by_column else rank - 1  # along which the lanes lie
        self.lanes = lanes_for(group, self.axis)
        counts = [size // self.lanes if axis == self.axis else size for axis, size in enumerate(group.write.shape)]
        self.counts, self.length = counts[outer:], product(counts[outer:])
        rows = product(counts[:outer])
        if by_column:
            neighbours = min(tuning.GPU_NEIGHBOURS, _floor_power(rows))
            size = team_size(k, rows, self.length, most=k.target.threads // neighbours)
        else:
            size = team_size(k, rows, self.length, least=WARP)
        self.teams = RowTeams(k, rows, size, interleaved=by_column)
        k.await_inputs()
        self.start = self.at(Point(k, group.formula, rank, group.write, group.inner), 0, counts[:outer], self.teams.row)
        self.start.special = self.special
        self.held: list[tuple[Point, list[Value]]] = []
        if isinstance(self.length, int):
            rounds = -(-self.length // size)
            if rounds <= tuning.GPU_MOST_HELD and rounds * len(group.formula.terms) <= tuning.GPU_MOST_UNROLLED_TERMS:
                self.held = [self.piece(self.teams.member + size * turn, turn == rounds - 1) for turn in range(rounds)]

    def at(self, point: Point, first_axis: int, counts: list[Size], position: Index) -> Point:
        indices = dict(enumerate(self.k.unravel(position, counts), first_axis))
        if self.axis not in indices:
            return point.moved(indices)
        vector = indices.pop(self.axis)
        return point.moved(indices).widened(self.axis, vector * self.lanes, self.lanes)

    def piece(self, position: Index, may_overhang: bool = False) -> tuple[Point, list[Value]]:
        """A vector of the row, and the conditions under which it is really there."""
        k, step = self.k, self.teams.size if may_overhang else 1
        point = self.at(self.start, self.inner[0], self.counts, k.clamp(position, self.length, step))
        return point, k.bounds(position, self.length, step)

    def pieces(self, term: int) -> Iterator[tuple[Point, list[Value]]]:
        """One pass over this thread's share of the row, to compute `term`."""
        self.start.hoist(self.inner, term)
        for point, conditions in self.held:
            point.values |= self.start.values
            yield point, conditions
        if not self.held:
            for position in self.k.range(self.teams.member, self.k.size(self.length), self.teams.size):
                yield self.piece(position)

    def special(self, point: Point, number: int) -> Value | None:
        k, term = self.k, point.terms[number]
        if term.op != "reduce":
            return None
        total = Total(k, term, self.lanes, ceil_div(self.length, self.teams.size))
        for piece, conditions in self.pieces(term.args[0]):
            total.add(k.where(conditions, piece.value(term.args[0]).splat(self.lanes), total.identity))
        mine = total.result() if self.by_column else fold_lanes(term.detail, total.result())
        return self.teams.combine(term.detail, mine)

    def write(self) -> None:
        k, teams = self.k, self.teams
        if self.group.write.region.strides[-1] == 0:  # one result for each row
            result = self.start.result()
            with k.provided([*teams.is_real, k.value(teams.member).eq(0)]):
                self.start.store(result)
            return
        for point, conditions in self.pieces(self.start.root):
            result = point.result()
            with k.provided(teams.is_real + conditions):
                point.store(result)


def _floor_power(size: Size) -> int:
    return 1 << max(ample(size), 1).bit_length() - 1
