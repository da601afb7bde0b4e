"""Evaluates a formula at a point of its iteration space, computing each term in the outermost loop that can."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import I64, U8, U64, Index, Value
from strida.codegen.plan_kernel import PlanKernel
from strida.ir.dtypes import ALIGNMENT
from strida.ir.sizes import Size
from strida.ir.tensor import Iota, Tensor
from strida.ir.term import Term
from strida.passes.formula import Formula


class Point:
    """A position along some of the axes. `moved` goes deeper; along one axis it can cover a vector of elements."""

    def __init__(self, k: PlanKernel, formula: Formula, rank: int, write: Tensor | None = None, inner: int = 0) -> None:
        self.k, self.terms = k, formula.terms
        self.tensors = formula.reads if write is None else [*formula.reads, write]
        self.root = len(self.terms) - 1
        # An iota has no memory: its place is its value.
        self.places = [
            k.value(k.size(x.region.offset), I64).cast(I64) if _is_iota(x) else k.address(x) for x in self.tensors
        ]
        self.axis, self.width = -1, 1
        self.values: dict[int, Value] = {}
        self.special: Callable[[Point, int], Value | None] = lambda point, term: None  # reductions and kept terms
        self.axes: list[frozenset[int]] = []  # along which each term varies
        for term in self.terms:
            axes = frozenset[int]().union(*(self.axes[arg] for arg in term.args))
            if term.op in ("load", "gather"):
                axes |= {axis for axis, stride in enumerate(self.tensors[term.detail].region.strides) if stride != 0}
            elif term.op == "reduce":
                axes -= set(range(rank - inner, rank))
            self.axes.append(frozenset(range(rank)) if term.op == "anchor" else axes)
        self._strides: dict[tuple[int, int], Index] = {}

    def stride(self, tensor: int, axis: int) -> Index:
        if (tensor, axis) not in self._strides:
            self._strides[tensor, axis] = self.k.size(self.tensors[tensor].region.strides[axis])
        return self._strides[tensor, axis]

    def moved(self, indices: Mapping[int, Index]) -> Point:
        """Further along these axes."""
        point = copy.copy(self)
        point.places = list(self.places)
        point.values = {term: value for term, value in self.values.items() if self.axes[term].isdisjoint(indices)}
        for axis, index in indices.items():
            for number, x in enumerate(self.tensors):
                if x.region.strides[axis] != 0 and not (isinstance(index, int) and index == 0):
                    point.places[number] += self._distance(number, axis, index)
        return point

    def _distance(self, tensor: int, axis: int, index: Index) -> Index:
        stride = self.stride(tensor, axis)
        if _is_iota(self.tensors[tensor]):  # its values may be far larger than any address
            index, stride = (x.cast(I64) if isinstance(x, Value) else x for x in (index, stride))
        return index * stride

    def widened(self, axis: int, index: Index, width: int) -> Point:
        """At `width` neighbouring elements along `axis`."""
        point = self.moved({axis: index})
        point.axis, point.width = axis, width
        return point

    def nest(self, axes: Sequence[int], shape: Sequence[Size], root: int | None = None) -> Iterator[Point]:
        """Loops over all of `axes`. Given the term that is wanted, it hoists what it can out of each loop."""
        if not axes:
            yield self
            return
        if root is not None:
            self.hoist(axes, root)
        size = shape[axes[0]]
        unrolled = len(axes) == 1 and size == 2
        for index in (0, 1) if unrolled else self.k.range(0, self.k.size(size)):
            yield from self.moved({axes[0]: index}).nest(axes[1:], shape, root)

    def hoist(self, axes: Collection[int], root: int | None = None) -> Point:
        """Computes now whatever does not vary along `axes`, before the loops over them begin."""
        pending, seen = [self.root if root is None else root], set(self.values)
        found = []
        while pending:
            if (term := pending.pop()) not in seen:
                seen.add(term)
                if self.axes[term].isdisjoint(axes):
                    found.append(term)
                else:
                    pending += self.terms[term].args
        for term in sorted(found):
            self.value(term)
        return self

    def prefetch(self) -> None:
        """Asks for the lines that `finish` will touch here, so that they arrive while other work goes on."""
        for x, place in zip(self.tensors, self.places, strict=True):
            moves = any(stride != 0 for stride in x.region.strides[:-1])
            if moves and not x.buffer.constant and x.region.strides[self.axis] == 1:
                for lane in range(0, self.width, ALIGNMENT // x.dtype.itemsize):
                    self.k.effect("prefetch", (place + lane,), 3)

    def finish(self, anchor: Value | None = None) -> None:
        """Evaluates the formula, given the anchor's value here, and stores the result."""
        self.store(self.result(anchor))

    def store(self, result: Value) -> None:
        value = elementwise.to_stored(result).splat(self.width)
        place, step = self.places[-1], self._step(len(self.tensors) - 1)
        if self.width == 1 or self.k.moves_whole(self.tensors[-1], self.axis, self.width):
            place.store(value)
        else:
            for lane in range(self.width):
                (place + lane * step).store(value.lane(lane))

    def result(self, anchor: Value | None = None) -> Value:
        if anchor is not None:
            self.values |= {number: anchor for number, term in enumerate(self.terms) if term.op == "anchor"}
        return self.value(self.root)

    def value(self, number: int) -> Value:
        if number not in self.values:
            value = self.special(self, number)
            self.values[number] = self.compute(number) if value is None else value
        return self.values[number]

    def compute(self, number: int) -> Value:
        k, term = self.k, self.terms[number]
        if term.op in ("add", "sub") and term.dtype.kind == "f" and (fused := self._multiply_add(term)) is not None:
            return fused
        args = [self.value(arg) for arg in term.args]
        match term.op:
            case "number":
                return k.number(term.detail, elementwise.value_type(term.dtype))
            case "load" | "gather":
                return elementwise.from_stored(self._read(term.detail, *args), term.dtype)
            case "cast":
                return k.convert(args[0], self.terms[term.args[0]].dtype, term.dtype)
            case "bitcast":
                stored = elementwise.to_stored(args[0]).bitcast(elementwise.stored_type(term.dtype))
                return elementwise.from_stored(stored, term.dtype)
            case "check_index":
                return self._checked(term.detail, *args)
            case "max" | "min":
                bound = self.terms[term.args[1]]
                is_number = bound.op == "number" and not math.isnan(bound.detail)
                return elementwise.combine(term.op, args[0], args[1], is_number)
        return k.apply(term.op, args)

    def _multiply_add(self, term: Term) -> Value | None:
        """`a * constant + c` in one step. A product of two computed values is left alone: `x*y - x*y` must be 0."""
        for side, other in ((0, 1), (1, 0)) if term.op == "add" else ():
            product = self.terms[term.args[side]]
            if product.op == "mul" and term.args[side] not in self.values and self._is_constant(term.args[other]):
                return self.k.fma(
                    self.value(product.args[0]), self.value(product.args[1]), self.value(term.args[other])
                )
        return None

    def _is_constant(self, number: int) -> bool:
        term = self.terms[number]
        return term.op == "number" or (term.op == "load" and self.tensors[term.detail].buffer.constant)

    def _step(self, tensor: int) -> Index:
        return 0 if self.width == 1 else self.stride(tensor, self.axis)

    def _read(self, tensor: int, shift: Value | None = None) -> Value:
        k, x, place, step = self.k, self.tensors[tensor], self.places[tensor], self._step(tensor)
        width = 1 if isinstance(step, int) and step == 0 else self.width
        type = I64 if _is_iota(x) else k.index_type
        if shift is not None and shift.type.wide(1) == U8 and shift.type.lanes > 1:  # a table of 256 results
            return k.gather(place, shift)
        shift = None if shift is None else shift.cast(type)
        spread = shift if shift is not None and shift.type.lanes > 1 else None  # each lane's distance from the place
        if shift is not None and spread is None:
            place += shift
        if width > 1 and (_is_iota(x) or spread is not None):
            ramp = k.vector([k.value(lane, type) for lane in range(width)]) * k.value(step, type).cast(type)
            spread = ramp if spread is None else spread + ramp
        if _is_iota(x):
            return place if spread is None else place + spread
        if spread is not None:
            return k.gather(place, spread)
        if width == 1 or (k.moves_whole(x, self.axis, width) and (shift is None or not k.aligns_vectors)):
            return place.load(width, fixed=True)
        return k.vector([(place + lane * step).load(fixed=True) for lane in range(width)])

    def _checked(self, origin: str, given: Value, size: Value, wrap: Value) -> Value:
        """A bad index is reported and becomes 0, so the kernel can finish safely."""
        k = self.k
        index = k.select(given < 0, given + wrap, given)
        bad = index.cast(U64) >= size.cast(U64)
        with k.when(fold_lanes("max", bad)):
            k.fail(origin, fold_lanes("max", k.select(bad, given, 0).cast(U64)).cast(I64), size.lane(0))
        return k.select(bad, 0, index)


def _is_iota(x: Tensor) -> bool:
    return isinstance(x.buffer, Iota)


def fold_lanes(op: str, x: Value) -> Value:
    """Combines a vector's lanes, by halves."""
    k, width = x.builder, x.type.lanes
    if width == 1:
        return x
    half = width // 2
    low, high = k.shuffle(x, x, range(half)), k.shuffle(x, x, range(half, 2 * half))
    folded = fold_lanes(op, elementwise.combine(op, low, high))
    return elementwise.combine(op, folded, x.lane(width - 1)) if width % 2 else folded


class Epilogue:
    """The formula that follows an anchor, addressed by the anchor's own rows (all leading axes) and columns."""

    def __init__(self, k: PlanKernel, formula: Formula, write: Tensor) -> None:
        self.k, self.shape = k, write.shape
        self.row_axes: Sequence[int] = range(write.rank - 1)
        self.start = Point(k, formula, write.rank, write).hoist(range(write.rank))

    def columns(self, first: Index, width: int) -> Point:
        return self.start.widened(len(self.row_axes), first, width).hoist(self.row_axes)

    def row(self, columns: Point, row: Index) -> Point:
        return columns.moved(dict(enumerate(self.k.unravel(row, self.shape[:-1]))))
