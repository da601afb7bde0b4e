"""Lowers one computation at many made-up sizes, to find what is true of its results at all of them.

Lowering answers its questions from the values that sizes have in one call, and records each answer as a guard. Here
there is no call yet. So the values are made up, changed until lowering accepts them, and then changed to break each
guard in turn. Only what all these trials agree on is kept.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from strida.errors import StridaError
from strida.ir import guards
from strida.ir.guards import Guard
from strida.ir.sizes import Size, Sym, evaluate, hint, never_negative, symbol, symbols_in, terms_of, varies_in_run
from strida.ir.tensor import Tensor

MADE_UP = 2**6 * 3**2 * 5 * 7  # larger than any window, and divisible by the usual strides
_SCANNED = np.arange(2, 257)  # where a guard that is not linear is likely to break
_ROUNDS = 2  # breaking a guard leads to others

Values: TypeAlias = dict[str, int]  # of the open sizes, by name
Substitute: TypeAlias = Callable[[Size], Size]


class Trial(NamedTuple):
    values: Values
    results: list[Tensor]
    guards: Sequence[Guard]


class Trials:
    """`lower` makes the results, after passing each size of its operands through the function that it is given.

    Each open size, however derived, becomes a plain symbol that can be set. Those in `axes` are at least `shortest`;
    the `others` are elements of tensors.
    """

    def __init__(
        self, lower: Callable[[Substitute], list[Tensor]], axes: Sequence[Size], others: Sequence[Size], shortest: int
    ) -> None:
        self.lower = lower
        self.sizes = {str(size): size for size in (*axes, *others) if isinstance(size, Sym)}
        self.least = {
            name: shortest if size in axes else 0 if never_negative(size) else -MADE_UP
            for name, size in self.sizes.items()
        }
        self._special = (1, 0) if 0 in axes else (1,)  # or emptiness would excuse any mismatch
        self._asked: dict[Guard, None] = {}  # by the latest trial, also if it failed

    def _run(self, values: Values) -> Trial:
        def substitute(size: Size) -> Size:
            if isinstance(size, int):
                return size
            value = values[str(size)]
            return symbol(str(size), value) if value > 1 else value  # as in a plan, a symbol is at least 2

        with guards.recording() as recording:
            self._asked = recording.guards
            results = self.lower(substitute)
        return Trial(values, results, [guard for guard in self._asked if not varies_in_run(guard.size)])

    def first(self) -> Trial:
        """Raises an error only if no values were found that avoid it."""
        errors = []
        for values in self._candidates():
            try:
                trial = self._run(values)
            except StridaError as error:
                errors.append(error)
                continue
            # A 0 or 1 would show in the results as a fixed size, so only those that are needed stay.
            for name in [name for name, value in values.items() if value in (0, 1)]:
                with contextlib.suppress(StridaError):
                    trial = self._run(trial.values | {name: MADE_UP})
            return trial
        raise errors[0]

    def _candidates(self) -> Iterator[Values]:
        """After each failure, values that change the answer to the last question that lowering asked.

        No guard asks whether a symbol is 0 or 1, so the search also starts from those.
        """
        large = {name: hint(size) or MADE_UP for name, size in self.sizes.items()}
        starts = [{}, *({name: small} for small in self._special for name in large)]
        starts += [{other: 1 for other in large if other != name} for name in large] + [dict.fromkeys(large, 1)]
        for start in {tuple(start.items()): start for start in starts}.values():
            values, free = large | start, large.keys() - start.keys()
            yield values
            while change := next(filter(None, (_repair(x, values, free) for x in reversed(self._asked))), None):
                free -= change.keys()
                values = values | change
                yield values

    def others(self, first: Trial) -> Iterator[Trial]:
        """The trials that lowering accepts, among those at which it may take another path than it did in `first`."""
        small = [first.values | {name: n} for name, least in self.least.items() for n in (1, 0, -1, -3) if n >= least]
        seen, broken, latest = {tuple(first.values.values())}, set[Guard](), [first]
        for _ in range(_ROUNDS):
            wanted, small = small, []
            for trial in latest:
                wanted += [values for x in trial.guards if x not in broken for values in _breaking(x, trial.values)]
                broken.update(trial.guards)
            latest = []
            for key, values in {tuple(values.values()): values for values in wanted}.items():
                if key not in seen:
                    seen.add(key)
                    with contextlib.suppress(StridaError):
                        latest.append(self._run(values))
                        yield latest[-1]


def _root(guard: Guard, values: Mapping[str, int], name: str) -> int:
    """Where the guard's answer changes, if it is linear in this symbol."""
    at_0, at_1 = (evaluate(guard.size, {**values, name: value}) for value in (0, 1))
    return int((-(guard.relation == ">=") - at_0) // (at_1 - at_0 or 1))


def _breaking(guard: Guard, values: Values) -> Iterator[Values]:
    """For each of its symbols, the least and the greatest value found at which `guard` does not hold."""
    for name in sorted(atom.text for atom in symbols_in(guard.size)):
        root, current = _root(guard, values, name), values[name]
        far = [n for n in (root, root + 1, current + 1, 2 * current) if 2 <= n <= 2**24]
        # Floats, as products of made-up sizes overflow integers.
        tried = np.concatenate([_SCANNED, far]).astype(float)
        found = tried[~guard.holds(values | {name: tried})]
        yield from (values | {name: int(pick(found))} for pick in (np.min, np.max) if found.size)


def _repair(guard: Guard, values: Values, free: Collection[str]) -> Values | None:
    """Positive values for some of the `free` symbols at which `guard` does not hold."""
    if guard.relation == "==" or varies_in_run(guard.size):
        return None
    names = sorted(atom.text for atom in symbols_in(guard.size) if atom.text in free)
    divisors = [atom.args[1] for atoms in terms_of(guard.size) for atom in atoms if atom.kind == "floor"]
    for others, name in itertools.product(({}, dict.fromkeys(names, 1)), names):
        for value in (_root(guard, values | others, name), values[name] * math.prod(map(hint, divisors))):
            if value > 0 and not guard.holds(values | others | {name: value}):
                return others | {name: value}
    return None
