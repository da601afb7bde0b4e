"""Says in words which calls a plan covers."""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from strida.ir.dtypes import Array
from strida.ir.guards import Guard
from strida.ir.lowered import Conditions
from strida.ir.sizes import Atom, Size, Sym, symbols_in, terms_of

_TRIED = 1 << 16  # every value up to here is tried for a lone size; only plain limits are found beyond it
_LONGEST_PERIOD = 1024
_MOST_LISTED = 8
_UNREACHABLE = 1 << 24  # a limit from here up only guards arithmetic, and would be noise
_SAMPLES = 1 << 16  # for a condition on several sizes
_RELATIONS = {">=": "at least", "==": "equal to", "!=": "other than"}


def in_words(conditions: Conditions, inputs: Collection[str]) -> str:
    """State shows only where the plan depends on its content."""
    parts = [
        f"{pattern.name} {list(pattern.shape)}" + (f" = {list(pattern.elements)}" if pattern.elements else "")
        for pattern in conditions.patterns
        if pattern.name in inputs or pattern.elements
    ]
    limits = " and ".join(dict.fromkeys(_limits(conditions.guards)))
    text, names = (", ".join(parts) or "every call") + (f" where {limits}" if limits else ""), _names(conditions)
    return re.sub(r"#(size|value)[\d.]+", lambda symbol: names.get(symbol[0], symbol[0]), text)


def _names(conditions: Conditions) -> dict[str, str]:
    """For each symbol, where it first appears. That stands in for those that the model has not named."""
    names: dict[str, str] = {}
    for pattern in conditions.patterns:
        for axis, size in enumerate(pattern.shape):
            names.setdefault(str(size), f"{pattern.name}.shape[{axis}]")
        for place, element in enumerate(pattern.elements or ()):
            names.setdefault(str(element), f"{pattern.name}[{place}]" if pattern.shape else pattern.name)
    return names


def _limits(guards: Sequence[Guard]) -> Iterator[str]:
    by_symbols: dict[frozenset[Atom], list[Guard]] = defaultdict(list)
    for guard in guards:
        by_symbols[symbols_in(guard.size)].append(guard)
    allowed = {x: _allowed(x, by_symbols.get(frozenset([x]), [])) for x in sorted(frozenset().union(*by_symbols))}
    for symbol, values in allowed.items():
        if words := _describe(symbol, values, by_symbols.get(frozenset([symbol]), [])):
            yield f"{symbol.text} is {words}"
    # Most conditions on several sizes always hold, in ways that the algebra of sizes could not show.
    if joint := [guard for guard in guards if len(symbols_in(guard.size)) > 1]:
        generator = np.random.default_rng(0)
        samples = {x.text: _sample(generator, values, x.hint) for x, values in allowed.items()}
        yield from (_comparison(guard) for guard in joint if not np.all(guard.holds(samples)))


def _candidates(symbol: Atom) -> Array:
    return np.arange(2 if symbol.kind == "size" else -_TRIED, _TRIED + 1)


def _allowed(symbol: Atom, guards: Sequence[Guard]) -> Array:
    values = _candidates(symbol)
    holding = (guard.holds({symbol.text: values}) for guard in guards)
    return values[functools.reduce(operator.and_, holding, np.ones(values.size, bool))]


def _sample(generator: np.random.Generator, values: Array, example: int) -> Array:
    """Small values as often as large ones, so that sizes also happen to be equal."""
    values = values[np.argsort(np.abs(values), kind="stable")] if values.size else np.array([example])
    return np.asarray(values[(values.size ** generator.random(_SAMPLES)).astype(int) - 1])


def _describe(symbol: Atom, values: Array, guards: Sequence[Guard]) -> str:
    """Empty if the guards let in every value."""
    candidates = _candidates(symbol)
    if not values.size:
        return " and ".join(_comparison(guard).removeprefix(f"{symbol.text} is ") for guard in guards)
    if values.size == 1:
        return str(values[0])
    low, high = int(values[0]), int(values[-1])
    pattern, period = _pattern(values)
    if pattern is None:
        return f"such that {' and '.join(map(_comparison, guards))}"
    is_bounded_above = high <= _TRIED - period
    most = high if is_bounded_above else min(_plain_limits(guards), default=None)
    bounds = [f"at least {low}"] * (low >= int(candidates[0]) + period) + [f"at most {most}"] * (most is not None)
    return ", ".join(filter(None, [pattern, f"from {low} to {most}" if len(bounds) == 2 else "".join(bounds)]))


def _pattern(values: Array) -> tuple[str | None, int]:
    """What sets them apart from the other numbers between the first and the last, and after how many that repeats."""
    present = np.isin(span := np.arange(values[0], values[-1] + 1), values)
    if (~present).sum() <= _MOST_LISTED:
        return "" if present.all() else f"not {_either(span[~present])}", 1
    periods = range(2, min(_LONGEST_PERIOD, present.size) + 1)
    period = next((n for n in periods if np.array_equal(present[n:], present[:-n])), None)
    if period is None:
        return None, 1
    shortfalls = np.unique(-values % period)
    if shortfalls[-1] == shortfalls.size - 1:
        return f"a multiple of {period}" + f" or up to {shortfalls[-1]} less" * (shortfalls.size > 1), period
    return f"a multiple of {period} plus {_either(np.unique(values % period))}", period


def _plain_limits(guards: Sequence[Guard]) -> Iterator[int]:
    """Those of the form `size <= limit`."""
    for guard in guards:
        terms = dict(terms_of(guard.size))
        constant, ((atoms, factor), *others) = terms.pop((), 0), terms.items()
        is_linear = not others and len(atoms) == 1 and not atoms[0].args
        if guard.relation == ">=" and is_linear and factor < 0 and constant // -factor < _UNREACHABLE:
            yield constant // -factor


def _either(numbers: Any) -> str:
    *first, last = map(str, numbers)
    if len(first) > 1 and numbers[-1] - numbers[0] == len(first):
        return f"{first[0]} to {last}"
    return f"{', '.join(first)} or {last}" if first else last


def _comparison(guard: Guard) -> str:
    """With each term on the side where it is added."""
    left: Size = sum(Sym({atoms: n}) if atoms else n for atoms, n in guard.size.terms.items() if n > 0)
    right = left - guard.size
    if guard.relation != ">=" and str(right) < str(left):  # a condition and its mirror image then read alike
        left, right = right, left
    if isinstance(left, int):
        return f"{right} is {'at most' if guard.relation == '>=' else _RELATIONS[guard.relation]} {left}"
    return f"{left} is {_RELATIONS[guard.relation]} {right}"
