"""Questions about symbolic sizes. Each is answered for the current call, and the answer becomes a guard:
a condition that later calls must meet to use the same plan.

A size that is measured during a run has no value yet. A question about it that its bounds do not settle raises
NeedsValue, unless the asker *expects* an answer, which the run then checks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from strida.ir.sizes import (
    Size,
    Sym,
    evaluate,
    exact_quotient,
    hint,
    maximum,
    minimum,
    never_negative,
    terms_of,
    varies_in_run,
)

_HUGE = 2**62  # no size comes near it, so a guard's constant can be cut to this and stay within 64 bits


class NeedsValue(Exception):
    """A question depends on data. The plan ends before this node, and the next one finds the answer in its inputs."""


class Guard(NamedTuple):
    size: Sym
    relation: Literal["==", "!=", ">="]  # to zero

    def holds(self, values: Mapping[str, Any]) -> Any:
        value = evaluate(self.size, values)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")


@dataclass
class Recording:
    """`cautious` takes no expectation on trust. `final` is for the passes, where a plan can no longer end: there a
    question about a measured size gets the answer that its hint gives, as an expectation.
    """

    guards: dict[Guard, None] = field(default_factory=dict)  # in order, without repeats
    cautious: bool = False
    final: bool = False

    def add(self, size: Sym, relation: Literal["==", "!=", ">="]) -> None:
        constant = terms_of(size).get((), 0)
        cut = size + (max(-_HUGE, min(constant, _HUGE)) - constant)
        assert isinstance(cut, Sym)
        self.guards[Guard(cut, relation)] = None


_recording: ContextVar[Recording] = ContextVar("guards")


@contextmanager
def recording(cautious: bool = False) -> Iterator[Recording]:
    token = _recording.set(Recording(cautious=cautious))
    try:
        yield _recording.get()
    finally:
        _recording.reset(token)


def is_cautious() -> bool:
    return _recording.get().cautious


@contextmanager
def tentatively() -> Iterator[None]:
    """If the enclosed code gives up, the run need not check what it expected."""
    guards = _recording.get().guards
    before = len(guards)
    try:
        yield
    except Exception:
        for guard in [guard for guard in list(guards)[before:] if varies_in_run(guard.size)]:
            del guards[guard]
        raise


def _record(size: Sym, relation: Literal["==", "!=", ">="], expected: bool) -> None:
    current = _recording.get()
    if varies_in_run(size) and (current.cautious or not (expected or current.final)):
        raise NeedsValue("it must know a size that depends on data")
    current.add(size, relation)


def equal(a: Size, b: Size, expected: bool = False) -> bool:
    """With `expected`, the model is all but certainly invalid if they differ."""
    difference = 0 if a == b else a - b
    if isinstance(difference, int):
        return difference == 0
    if never_negative(difference - 1) or never_negative(-difference - 1):
        return False
    varies = varies_in_run(difference)
    if varies and never_negative(difference) and never_negative(-difference):
        return True
    answer = (varies and expected) or not difference.hint
    _record(difference, "==" if answer else "!=", expected)
    return answer


def at_most(a: Size, b: Size, expected: bool = False) -> bool:
    answer, margin = hint(a) <= hint(b), b - a
    if varies_in_run(margin):
        answer = never_negative(margin) or ((answer or expected) and not never_negative(-margin - 1))
    margin = margin if answer else -margin - 1
    if isinstance(margin, Sym) and not never_negative(margin):
        _record(margin, ">=", expected)
    return answer


def match(a: Size, b: Size) -> bool:
    """`equal`, for sizes that an operator needs to be so."""
    return equal(a, b, expected=True)


def within(a: Size, b: Size) -> bool:
    """`at_most`, where an operator needs it to be so."""
    return at_most(a, b, expected=True)


def surely_at_most(a: Size, b: Size) -> bool:
    """`at_most`, for a caller that is also right if it is told no. It expects nothing of a measured size."""
    return never_negative(b - a) if varies_in_run(b - a) else at_most(a, b)


def is_zero(size: Size) -> bool:
    """A measured size does not count: a run skips the kernels whose results turn out to be empty."""
    return not varies_in_run(size) and equal(size, 0)


def expect_some(size: Size, unless_none: Size) -> None:
    """For kernels that cannot make a result of `unless_none` elements from an operand of none."""
    if varies_in_run(size) and exact_quotient(unless_none, size) is None and not surely_at_most(unless_none, size):
        within(minimum([unless_none, 1]), size)


def less(a: Size, b: Size) -> bool:
    return at_most(a + 1, b)


def smaller(a: Size, b: Size) -> Size:
    return minimum([a, b]) if varies_in_run(a - b) else a if at_most(a, b) else b


def larger(a: Size, b: Size) -> Size:
    return maximum([a, b]) if varies_in_run(a - b) else a if at_most(b, a) else b


def if_negative(size: Size, amount: Size) -> Size:
    """`amount` if `size` is negative, else 0."""
    return amount * smaller(larger(-size, 0), 1) if varies_in_run(size) else amount * less(size, 0)


def static(size: Size) -> int:
    """Pins `size` to its current value. Every other value then needs a plan of its own, so use it sparingly."""
    if varies_in_run(size):
        raise NeedsValue("it must know a size that depends on data")
    equal(size, hint(size))
    return hint(size)
