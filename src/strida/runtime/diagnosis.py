"""Traces an error in lowering back to an input's size, where one is simply too large or too small for the model."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from strida.errors import InputError, StridaError
from strida.ir.sizes import symbols_in, varies_in_run
from strida.runtime.planner import Planner
from strida.runtime.run import Run

_MOST_TRIALS = 6  # each lowers the model again
_SEARCHED = range(2, 1 << 20)


def explain(error: StridaError, failed: Planner, planner: Callable[[Mapping[str, Any]], Planner], run: Run) -> None:
    """Raises a better error if there is one. A guard's border is a limit if the model lowers there, but not past it."""

    def lowers(name: str, old: int, new: int) -> bool:
        values = dict(failed.values)
        for key, declared in failed.hints.items():
            if name in declared and len(shape := getattr(values.get(key), "shape", ())) == len(declared):
                changed = [new if (size, n) == (name, old) else n for size, n in zip(declared, shape, strict=True)]
                values[key] = np.broadcast_to(np.zeros((), values[key].dtype), changed)
        try:
            with planner(values).lowering(0, run, cautious=False):
                return True
        except StridaError:
            run.poll()
            return False

    for name, given, border in islice(dict.fromkeys(_borders(failed)), _MOST_TRIALS):
        onwards = 1 if given > border else -1
        if lowers(name, given, border + onwards):  # both sides of a clamp agree at its bound
            border += onwards
        if lowers(name, given, border) and not lowers(name, given, border + onwards):
            limit = f"allows at most {border}" if given > border else f"needs at least {border}"
            raise InputError(f"{name} is {given}, and this model {limit} ({error})") from error


def _borders(failed: Planner) -> Iterator[tuple[str, int, int]]:
    """For each guard on one size, the latest first: its name, its value, and the nearest that breaks the guard."""
    names = {str(symbol): key for key, symbol in failed.symbols.items()}
    for guard in reversed(failed.guards):
        atom, *others = symbols_in(guard.size)
        if others or guard.relation != ">=" or atom.text not in names or varies_in_run(guard.size):
            continue
        name, given = names[atom.text]
        holds_at_first = guard.holds({atom.text: _SEARCHED[0]})
        change = bisect.bisect(_SEARCHED, False, key=lambda n: guard.holds({atom.text: n}) != holds_at_first)
        if name and change < len(_SEARCHED):
            yield name, given, _SEARCHED[change if holds_at_first else change - 1]
