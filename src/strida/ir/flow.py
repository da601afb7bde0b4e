"""Builds the control flow that runs inside a plan, and the sizes that a run measures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from strida.ir import guards
from strida.ir.dtypes import BOOL, INT64
from strida.ir.primitives import After, Branch, ControlFlow, Loop, Measure, Variable, Write
from strida.ir.regions import Region
from strida.ir.sizes import Size, Sym, hint, maximum, measured_in, measured_symbol, minimum, varies_in_run
from strida.ir.tensor import IOTA, Buffer, Scope, Tensor, constant, empty, placed

_counters: ContextVar[tuple[Sym, ...]] = ContextVar("counters", default=())
_measures: ContextVar[list[Tensor]] = ContextVar("measures")


class ShapesChange(Exception):
    """The shapes depend on the path taken in a way that a plan cannot hold, so the host has to follow it."""


class RankChanges(ShapesChange):
    """Even a value's type or number of axes does."""


class Trip(NamedTuple):
    """What one pass through a loop's body gives."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    going: Tensor | None = None  # whether to go on; None means yes


def enclosing_counters() -> tuple[Sym, ...]:
    return _counters.get()


@contextmanager
def measuring() -> Iterator[list[Tensor]]:
    """Collects the Measures of one scope, in order."""
    token = _measures.set([])
    try:
        yield _measures.get()
    finally:
        _measures.reset(token)


def measure(value: Tensor, low: Size | None = None, high: Size | None = None) -> Sym:
    """An integer scalar as a size. The caller vouches for the bounds."""
    symbol = measured_symbol("n", low, high)
    _measures.get().append(Measure(BOOL, (), (value.reshape(()).cast(INT64).copy(),), (symbol,)).tensor)
    return symbol


def _assignment(values: dict[Sym, Size], *after: Buffer) -> list[Tensor]:
    operands = *(Tensor(IOTA, Region((), (), size)) for size in values.values()), *(x.tensor for x in after)
    return [Measure(BOOL, (), operands, tuple(values)).tensor] if values else []


def branch(condition: Tensor, *sides: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """The results of the first of two functions if `condition` is true, else of the second."""
    scopes = Scope(), Scope()
    results, roots = [], []
    for scope, side in zip(scopes, sides, strict=True):
        with placed(scope=scope), measuring() as measures:
            results.append(side())
        roots += measures
    if len(results[0]) != len(results[1]):
        raise ShapesChange("its branches give different numbers of results")
    differing: dict[Sym, tuple[Size, Size]] = {}
    variables = []
    for first, second in zip(*results, strict=True):
        shape = list(first.shape)
        for axis in _differing_axes(first, second):
            pair = first.shape[axis], second.shape[axis]
            shape[axis] = symbol = measured_symbol("n", minimum(pair), maximum(pair))
            differing[symbol] = pair
        variables.append(Variable(first.dtype, tuple(shape), ()))
    for side_number, scope in enumerate(scopes):
        with placed(scope=scope):
            roots += [write for pair in zip(results[side_number], variables, strict=True) for write in _write(*pair)]
            roots += _assignment({symbol: pair[side_number] for symbol, pair in differing.items()})
    control = Branch(BOOL, (), (condition.reshape(()).copy(), *roots), scopes)
    control.recipe = sides
    return _results(control, variables, {symbol: symbol for symbol in differing})


def loop(
    body: Callable[[Sym, list[Tensor]], Trip],
    initial: Sequence[Tensor],
    trips: Size | None,
    going: Tensor | None = None,
    may_grow: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Calls `body(counter, carried)` up to `trips` times. Gives the last carried values and the stacked ones.

    With `may_grow`, a body that changes a carried size is built again with that size measured.
    """
    growing: set[tuple[int, int]] = set()
    while True:
        try:
            with guards.tentatively():
                return _loop(body, initial, trips, going, growing)
        except _Grows as found:
            if not may_grow:
                raise
            growing |= found.axes


class _Grows(ShapesChange):
    def __init__(self, axes: set[tuple[int, int]]) -> None:
        super().__init__("a carried value changes its shape")
        self.axes = axes  # each as the value's number and the axis


def _loop(
    body: Callable[[Sym, list[Tensor]], Trip],
    initial: Sequence[Tensor],
    trips: Size | None,
    going: Tensor | None,
    growing: set[tuple[int, int]],
) -> tuple[list[Tensor], list[Tensor]]:
    lengths = {place: measured_symbol("n", 0, None) for place in sorted(growing)}
    variables = [
        Variable(x.dtype, tuple(lengths.get((number, axis), size) for axis, size in enumerate(x.shape)), ())
        for number, x in enumerate(initial)
    ]
    writes = [write for pair in zip(initial, variables, strict=True) for write in _write(*pair)]
    writes += _assignment({length: initial[number].shape[axis] for (number, axis), length in lengths.items()})
    with _body(trips) as (scope, counter, roots):
        current = [_content(variable) for variable in variables]
        trip = body(counter, current)
        pairs = list(zip(current, trip.carried, strict=True))
        if grown := {(n, axis) for n, pair in enumerate(pairs) for axis in _differing_axes(*pair)} - growing:
            raise _Grows(grown)
        inner = {counter, *lengths.values(), *(symbol for x in roots for symbol in _symbols_set_by(x.buffer))}
        updates = [(variable, new) for variable, (old, new) in zip(variables, pairs, strict=True) if new != old]
        flag = None if going is None and trip.going is None else Variable(BOOL, (), ())
        updates += [] if flag is None or trip.going is None else [(flag, trip.going.reshape(()))]
        swaps = tuple((variable, Variable(variable.dtype, variable.shape, ())) for variable, _ in updates)
        roots += [write for (_, new), (_, twin) in zip(updates, swaps, strict=True) for write in _write(new, twin)]
        count = trips if trips is not None and flag is None else measured_symbol("n", 0, trips)
        stacks = [_stack_for(x, count, inner) for x in trip.stacked]
        for x, stack in zip(trip.stacked, stacks, strict=True):
            roots += [] if stack.tensor.is_empty else _written(x, stack.tensor.select(0, counter))
        roots += _assignment({length: trip.carried[number].shape[axis] for (number, axis), length in lengths.items()})
    if flag is not None:
        writes += _write(constant(True) if going is None else going.reshape(()), flag)
    control = Loop(BOOL, (), (*writes, *roots), scope, counter, trips, flag, swaps, tuple(stacks))
    control.recipe = body, initial, trips, going
    last: dict[Sym, Size] = {length: length for length in lengths.values()}
    if stacks and isinstance(count, Sym) and count is not trips:
        last[count] = counter
    results = _results(control, [*variables, *stacks], last)
    return results[: len(variables)], results[len(variables) :]


def fill(result: Variable, trips: Size, part: Callable[[Sym], tuple[Tensor, Tensor]]) -> Tensor:
    """A tensor that a loop makes piece by piece. `part(counter)` gives a piece, and its place in `result`."""
    with _body(trips) as (scope, counter, roots):
        roots += _written(*part(counter))
    return _results(Loop(BOOL, (), tuple(roots), scope, counter, trips, None, (), (result,)), [result], {})[0]


@contextmanager
def _body(trips: Size | None) -> Iterator[tuple[Scope, Sym, list[Tensor]]]:
    scope, counter = Scope(), measured_symbol("trip", 0, None if trips is None else trips - 1, typical=0)
    token = _counters.set((*_counters.get(), counter))
    try:
        with placed(scope=scope), measuring() as roots:
            yield scope, counter, roots
    finally:
        _counters.reset(token)


def _symbols_set_by(root: Buffer) -> tuple[Sym, ...]:
    return root.symbols if isinstance(root, Measure) else ()


def _differing_axes(a: Tensor, b: Tensor) -> list[int]:
    if a.dtype != b.dtype or a.rank != b.rank:
        raise RankChanges("a value's type or number of axes depends on the path taken")

    def same(x: Size, y: Size) -> bool:
        return x == y or (not varies_in_run(x) and not varies_in_run(y) and hint(x) == hint(y) and guards.equal(x, y))

    axes = [axis for axis, pair in enumerate(zip(a.shape, b.shape, strict=True)) if not same(*pair)]
    if axes and guards.is_cautious():
        raise ShapesChange("a shape depends on the path taken")
    return axes


def _stack_for(x: Tensor, count: Size, inner: set[Sym]) -> Variable:
    if not measured_in(x.size).isdisjoint(atom for symbol in inner for atom in measured_in(symbol)):
        raise ShapesChange("a scan output may change its shape between trips")
    if varies_in_run(count) and guards.is_cautious():
        raise ShapesChange("the number of trips depends on data")
    return Variable(x.dtype, (count, *x.shape), ())


def _content(variable: Variable) -> Tensor:
    return empty(variable.shape, variable.dtype) if variable.tensor.is_empty else variable.tensor


def _write(x: Tensor, variable: Variable) -> list[Tensor]:
    """The variable's own sizes may not have been set yet, so it is written by those of `x`."""
    return _written(x, Tensor(variable, Region.dense(x.shape)))


def _written(x: Tensor, target: Tensor) -> list[Tensor]:
    return [] if x.is_empty else [Write(x.dtype, (), (x,), target).tensor]


def _results(control: ControlFlow, variables: Sequence[Variable], last: dict[Sym, Size]) -> list[Tensor]:
    """Sizes that changed inside get new symbols, so that what is expected of the results is checked only of them."""
    final = {symbol: measured_symbol("n", *next(iter(measured_in(symbol))).bounds) for symbol in last}
    _measures.get().extend(_assignment({final[symbol]: size for symbol, size in last.items()}, control))
    results = []
    for variable in variables:
        shape = tuple(final.get(size, size) if isinstance(size, Sym) else size for size in variable.shape)
        after = After(variable.dtype, shape, (control.tensor,), variable).tensor
        results.append(empty(shape, variable.dtype) if after.is_empty else after)
    control.results = results
    return results
