"""Questions about symbolic sizes. Each is answered for the current call, and the answer becomes a guard:
a condition that later calls must meet to use the same plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from strida.ir.sizes import Size, Sym, evaluate, hint, never_negative


class Guard(NamedTuple):
    size: Sym
    relation: Literal["==", "!=", ">="]  # to zero

    def holds(self, values: Mapping[str, int]) -> bool:
        value = evaluate(self.size, values)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")


_recorded: ContextVar[dict[Guard, None]] = ContextVar("guards")


@contextmanager
def recording() -> Iterator[dict[Guard, None]]:
    """Collects the guards of the enclosed code, in order and without repeats."""
    guards: dict[Guard, None] = {}
    token = _recorded.set(guards)
    try:
        yield guards
    finally:
        _recorded.reset(token)


def equal(a: Size, b: Size) -> bool:
    if a == b:
        return True
    difference = a - b
    if isinstance(difference, Sym) and not (never_negative(difference - 1) or never_negative(-difference - 1)):
        _recorded.get()[Guard(difference, "!=" if difference.hint else "==")] = None
    return hint(difference) == 0


def at_most(a: Size, b: Size) -> bool:
    answer = hint(a) <= hint(b)
    margin = b - a if answer else a - b - 1
    if isinstance(margin, Sym) and not never_negative(margin):
        _recorded.get()[Guard(margin, ">=")] = None
    return answer


def less(a: Size, b: Size) -> bool:
    return at_most(a + 1, b)


def smaller(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b


def larger(a: Size, b: Size) -> Size:
    return a if at_most(b, a) else b


def static(size: Size) -> int:
    """Pins `size` to its current value. Every other value then needs a plan of its own, so use it sparingly."""
    equal(size, hint(size))
    return hint(size)
