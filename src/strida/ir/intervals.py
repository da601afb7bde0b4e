"""Bounds of sizes that vary in a run, in terms of the call's own sizes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from strida.ir.sizes import Atom, Size, Sym, maximum, minimum, never_negative, total, varies_in_run

_AS_GOOD_AS_NONE = 2**31 - 1  # exporters write "no limit" as a huge number


class Interval(NamedTuple):
    low: Size
    high: Size

    @classmethod
    def around(cls, *corners: Size) -> Interval:
        return cls(minimum(corners), maximum(corners))


@functools.lru_cache(maxsize=1 << 10)
def interval(size: Size, capacity: int) -> Interval:
    """A measured symbol that has no bounds of its own is taken to lie within `capacity` of 0."""
    if not isinstance(size, Sym) or not varies_in_run(size):
        return Interval(size, size)
    terms = [
        functools.reduce(_product, (_of_atom(atom, capacity) for atom in atoms), Interval(factor, factor))
        for atoms, factor in size.terms.items()
    ]
    return Interval(total(term.low for term in terms), total(term.high for term in terms))


def _product(a: Interval, b: Interval) -> Interval:
    if never_negative(a.low) and never_negative(b.low):
        return Interval(a.low * b.low, a.high * b.high)
    return Interval.around(*(x * y for x in a for y in b))


def _of_atom(atom: Atom, capacity: int) -> Interval:
    args = [interval(arg, capacity) for arg in atom.args]
    match atom.kind:
        case "measured":
            is_open = atom.high is None or (isinstance(atom.high, int) and atom.high >= _AS_GOOD_AS_NONE)
            high = capacity if atom.high is None or is_open else interval(atom.high, capacity).high
            return Interval(-capacity if atom.low is None else interval(atom.low, capacity).low, high)
        case "max" | "min":
            extreme = maximum if atom.kind == "max" else minimum
            return Interval(extreme(arg.low for arg in args), extreme(arg.high for arg in args))
        case "floor" if args[1].low == args[1].high:
            return Interval.around(*(top // args[1].low for top in args[0]))
        case "floor":
            reach = maximum([args[0].high, -args[0].low])
            return Interval(-reach, reach)
    return Interval(*[Sym({(atom,): 1})] * 2)
