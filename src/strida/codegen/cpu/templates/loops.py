"""The kernel for formulas with no anchor: elementwise work, copies, and reductions with what surrounds them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from strida import tuning
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import Index, Value
from strida.codegen.point import Point, fold_lanes
from strida.codegen.totals import Total
from strida.ir.dtypes import UINT8
from strida.ir.estimates import ample, may_reach
from strida.ir.sizes import Size, ceil_div, expected, never_negative, product, round_up
from strida.ir.tensor import Tensor
from strida.passes.formula import COSTLY, Formula, steps_for
from strida.passes.schedule import Group


def loop_nest(k: Kernel, group: Group) -> str:
    """Writes the kernel, and says which way it took."""
    if group.inner and not _reduces_by_column(group):
        _RowReduction(k, group).write()
        return "rows"
    band_axes = 0
    if not group.inner:
        group, band_axes = _arranged(group, k.target.lanes)
    shape = group.write.shape
    axis = len(shape) - group.inner - 1
    point = Point(k, group.formula, len(shape), group.write, group.inner)
    inner = range(axis + 1, len(shape))
    point.special = lambda at, term: _reduce_columns(at, term, inner, shape) if at.terms[term].op == "reduce" else None
    widths = [k.target.lanes * (tuning.CPU_REDUCTION_CHAINS if group.inner else 1), k.target.lanes]
    block = widths[0] if group.inner else tuning.CPU_TRANSPOSE_LINES if band_axes else tuning.CPU_TASK_ELEMENTS
    point.hoist(range(len(shape)))
    for indices, start, stop in _pieces(k, shape[: axis + 1], block, band_axes):
        row = point.moved(dict(enumerate(indices))).hoist(range(axis, len(shape)))
        for index, width in k.vectors(start, stop, shape[axis], widths):
            piece = row.widened(axis, index, width).hoist(inner)
            for at in piece.nest(inner if _writes_elements(group) else (), shape):
                at.finish()
    if group.inner or any(term.op not in ("load", "copy", "number") for term in group.formula.terms):
        return "columns" if group.inner else "map"
    if not group.formula.reads:
        return "fill"
    return "transpose" if band_axes else "blit" if all(x.region.strides[-1] == 1 for x in group.tensors) else "copy"


def _pieces(k: Kernel, shape: Sequence[Size], block: int, band_axes: int) -> Iterator[tuple[list[Index], Index, Index]]:
    """Splits the work into tasks. Gives the indices of a row, and a start and stop within it."""
    *outer, length = shape
    if band_axes:  # going down a narrow band uses each cache line whole before it is evicted
        for indices, first, last in k.tasks(*outer[:-band_axes], ceil_div(length, block), *outer[-band_axes:]):
            band = indices.pop(len(outer) - band_axes)
            for row in k.range(first, last):
                yield [*indices, row], band * block, k.min((band + 1) * block, k.size(length))
    elif outer and (never_negative(product(outer) - tuning.CPU_ENOUGH_TASKS) or not may_reach(length, block + 1)):
        for indices, first, last in k.tasks(*outer):
            for row in k.range(first, last):
                yield [*indices, row], 0, k.size(length)
    elif not isinstance(product(outer), int):  # rows are cut only in a call that brings few of them
        span = round_up(ceil_div(length, ceil_div(tuning.CPU_ENOUGH_TASKS, product(outer))), block)
        for (piece, *indices), first, last in k.tasks(ceil_div(length, span), *outer):
            start = piece * k.size(span)
            stop = k.min(start + k.size(span), k.size(length))
            for row in k.range(first, last):
                yield [*indices, row], start, stop
    else:
        for indices, first, last in k.tasks(*outer, ceil_div(length, block)):
            yield indices, first * block, k.min(last * block, k.size(length))


def _arranged(group: Group, lanes: int) -> tuple[Group, int]:
    """The group with the best axis for vectors last, and how many axes before that to walk within a band of it."""
    shape, last, terms = group.write.shape, group.write.rank - 1, group.formula.terms
    gathers = any(term.op == "gather" and terms[term.args[0]].dtype != UINT8 for term in terms)  # not from a table
    work = sum(steps_for(term.op) for term in terms)

    def strided(axis: int) -> list[Tensor]:
        return [x for x in group.tensors if x.region.strides[axis] not in (0, 1, -1)]

    def cost(axis: int) -> float:
        """For each element: arithmetic, starting a row, and moving lanes one by one."""
        size = ample(shape[axis])
        return work / min(size, lanes) + tuning.CPU_ROW_COST / size + tuning.CPU_STRIDED_COST * len(strided(axis))

    best = last if gathers or not isinstance(shape[last], int) else min(reversed(range(len(shape))), key=cost)
    if best != last:
        order, within = [*range(best), *range(best + 1, len(shape)), best], last - best
    else:
        dense = [axis for axis in range(last) if any(x.region.strides[axis] == 1 for x in strided(last))]
        if not dense or not may_reach(shape[last], tuning.CPU_TRANSPOSE_LINES + 1):
            return group, 0
        order, within = [*range(dense[0]), *range(dense[0] + 1, last), dense[0], last], 1
    formula = Formula(group.formula.terms, [x.transpose(order) for x in group.formula.reads])
    return replace(group, formula=formula, write=group.write.transpose(order)), within


def _writes_elements(group: Group) -> bool:
    """Whether the result has a value for each element, rather than one for each row."""
    return group.write.region.strides[-1] != 0


def _reduces_by_column(group: Group) -> bool:
    """Whether the data is contiguous across neighbouring rows, rather than along each."""
    shape = group.write.shape
    if group.inner == len(shape):
        return False

    def fit(axis: int) -> float:
        scattered = sum(x.region.strides[axis] not in (0, 1) for x in group.tensors)
        return min(ample(shape[axis]), 16) / (1 + 8 * scattered)

    return fit(-group.inner - 1) > fit(-1)


def _accumulate(total: Total, point: Point, number: int) -> None:
    term = point.terms[number]
    source = point.terms[term.args[0]]
    is_dot = (term.detail, source.op) == ("add", "mul") and term.dtype.kind == "f"
    total.add(*map(point.value, source.args if is_dot else term.args))


def _reduce_columns(point: Point, number: int, inner: Sequence[int], shape: Sequence[Size]) -> Value:
    """Each lane reduces a row of its own."""
    source = point.terms[number].args[0]
    lanes = point.width if point.axis in point.axes[number] else 1
    total = Total(point.k, point.terms[number], lanes, product(shape[axis] for axis in inner))
    for at in point.nest(inner, shape, source):
        _accumulate(total, at, number)
    return total.result()


class _RowReduction:
    """One task for each row, which makes a pass over it for each reduction and one to store the result.

    This is what layer norm, RMS norm and softmax become, however a model spells them.
    """

    def __init__(self, k: Kernel, group: Group) -> None:
        self.k, self.group, self.shape = k, group, group.write.shape
        self.inner = range(len(self.shape) - group.inner, len(self.shape))
        self.index: Index = 0
        self.point = Point(k, group.formula, len(self.shape), group.write, group.inner)
        self.point.special = self.special
        short = group.inner == 1 and expected(self.shape[-1]) <= tuning.CPU_LONGEST_KEPT_ROW
        kept = _worth_keeping(group.formula, self.point, self.inner[-1]) if short else []
        terms = group.formula.terms
        self.kept = {n: k.scratch(elementwise.stored_type(terms[n].dtype), self.shape[-1]) for n in kept}
        self.saved: set[int] = set()  # the kept terms that a finished pass has stored
        self.saving: set[int] = set()

    def write(self) -> None:
        k, outer = self.k, self.shape[: self.inner[0]]
        if outer:
            self.point.hoist(range(len(self.shape)))
        for indices, first, last in k.tasks(*outer or [1]):
            for position in k.range(first, last):
                row = self.point.moved(dict(enumerate([*indices, position] if outer else []))).hoist(self.inner)
                if not _writes_elements(self.group):
                    row.finish()
                    continue
                for line in row.nest(self.inner[:-1], self.shape):
                    for piece in self.along(line, [k.target.lanes]):
                        piece.finish()

    def along(self, line: Point, widths: Sequence[int]) -> Iterator[Point]:
        for index, width in self.k.vectors(0, self.k.size(self.shape[-1]), self.shape[-1], widths):
            self.index = index
            yield line.widened(self.inner[-1], index, width)

    def special(self, point: Point, number: int) -> Value | None:
        term = point.terms[number]
        if term.op == "reduce":
            return self.reduce(point, number)
        if number in self.saved:
            return elementwise.from_stored((self.kept[number] + self.index).load(point.width), term.dtype)
        if number not in self.kept:
            return None
        value = point.compute(number)
        (self.kept[number] + self.index).store(elementwise.to_stored(value).splat(point.width))
        self.saving.add(number)
        return value

    def reduce(self, point: Point, number: int) -> Value:
        k, term, length = self.k, point.terms[number], self.shape[-1]
        point.hoist(self.inner, term.args[0])
        widest = tuning.CPU_REDUCTION_CHAINS * k.target.lanes
        chained = len(point.terms) < tuning.CPU_CHAINED_TERMS and may_reach(length, 4 * widest)
        widths = k.widths(length, [widest if chained else k.target.lanes, k.target.lanes])
        lines = product(self.shape[axis] for axis in self.inner[:-1])
        steps = [length // widths[0], *(ceil_div(wider, width) for wider, width in pairwise(widths))]
        totals = {width: Total(k, term, width, lines * count) for width, count in zip(widths, steps, strict=True)}
        for line in point.nest(self.inner[:-1], self.shape):
            for piece in self.along(line, widths):
                _accumulate(totals[piece.width], piece, number)
        self.saved |= self.saving
        result, *others = (fold_lanes(term.detail, total.result()) for total in totals.values())
        for other in others:
            result = elementwise.combine(term.detail, result, other)
        return result


def _worth_keeping(formula: Formula, point: Point, axis: int) -> list[int]:
    """The terms that several passes need, and that cost more to compute again than to store and load."""
    terms = formula.terms

    def reach(root: int) -> set[int]:
        found, pending = set(), [root]
        while pending:
            if (number := pending.pop()) not in found and axis in point.axes[number]:
                found.add(number)
                pending += terms[number].args
        return found

    def costly(number: int) -> bool:
        parts = [terms[n] for n in reach(number) if n not in covered]
        strided = any(t.op == "load" and formula.reads[t.detail].region.strides[axis] != 1 for t in parts)
        return len(parts) > 3 or strided or any(part.op in COSTLY for part in parts)

    roots = [term.args[0] for term in terms if term.op == "reduce"] + [len(terms) - 1]
    passes = [reach(root) for root in roots]
    kept: list[int] = []
    covered: set[int] = set()
    for place, needed in enumerate(passes):
        for later, root in zip(passes[place + 1 :], roots[place + 1 :], strict=True):
            frontier = {arg for number in later - needed for arg in terms[number].args} | {root}
            for number in sorted((frontier & needed) - covered):
                if costly(number):
                    kept.append(number)
                    covered |= reach(number)
    return kept
