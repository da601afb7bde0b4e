"""The plans that start at one position of a graph, and which of them suits each set of sizes seen lately."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from strida.errors import LimitError
from strida.runtime.execution import Destinations
from strida.runtime.locks import Lock
from strida.runtime.plan import SEED_INPUT, Plan
from strida.runtime.program import Launch
from strida.runtime.progress import compiling
from strida.runtime.run import Run
from strida.runtime.store import Store

MAX_PLANS = 16  # besides those that were prepared; the one unused for longest goes first
MAX_BINDINGS = 256

_NO_SEED = np.array(0)
_seeds: random.Random = random.SystemRandom()  # also differs between forked processes


def draw_seeds_from(seed: int) -> None:
    """Makes the random operators of all later runs in this process repeatable."""
    global _seeds
    _seeds = random.Random(seed)


class BoundPlan(NamedTuple):
    """A plan, with its sizes worked out."""

    plan: Plan
    names: list[str]  # of its inputs
    launch: Launch

    def run(self, values: dict[str, Any], run: Run, destinations: Destinations) -> list[Any]:
        if SEED_INPUT in self.names:
            values[SEED_INPUT] = np.array(_seeds.getrandbits(63))
        return self.launch([values[name] for name in self.names], run, destinations)


class Segment:
    def __init__(self, store: Store | None, key: object) -> None:
        self.store, self.key = store, key
        self.plans: list[Plan] = []
        self.prepared: list[Plan] = []  # which are never dropped
        self.lock = Lock()
        # The inputs whose shapes matter, those whose content does, and the bound plans by both. It is one attribute
        # so that other threads always see the three agree.
        self.index: tuple[list[str], list[str], dict[tuple[Any, ...], BoundPlan]] = [], [], {}

    def bind(self, values: dict[str, Any], make: Callable[[], Plan], run: Run) -> BoundPlan:
        values[SEED_INPUT] = _NO_SEED
        shaped, read, known = self.index
        signature = _signature(values, shaped, read)
        if bound := known.get(signature):
            return bound
        if bound := self._first_that_fits(values):  # without the lock, so that no call waits for another's plan
            if len(known) >= MAX_BINDINGS:
                known.clear()
            known[signature] = bound  # if a plan has been added meanwhile, this table is no longer in use
            return bound
        while not self.lock.acquire(timeout=0.02):  # another thread is compiling
            run.poll()
        try:
            if (bound := self._first_that_fits(values)) is None:
                self._add(self._obtain(values, make, run))
                run.replanned = True
                bound = self._first_that_fits(values)
        finally:
            self.lock.release()
        if bound is None:  # a plan fits the call that it was made for, unless its arithmetic overflows
            raise LimitError("a tensor has more elements than 64 bits can count")
        return bound

    def _obtain(self, values: dict[str, Any], make: Callable[[], Plan], run: Run) -> Plan:
        if self.store and (plan := self.store.find(self.key, values, run)):
            return plan
        with compiling():
            if not self.store:
                return make()
            with self.store.compiling_alone(run):
                if (plan := self.store.find(self.key, values, run)) is None:  # another process may have made it
                    self.store.add(self.key, plan := make())
                return plan

    def _first_that_fits(self, values: dict[str, Any]) -> BoundPlan | None:
        for plan in self.plans:
            if launch := plan.bind(values):
                plan.used = time.monotonic()
                return BoundPlan(plan, [pattern.name for pattern in plan.conditions.patterns], launch)
        return None

    def _add(self, plan: Plan) -> None:
        others = sorted((each for each in self.plans if each not in self.prepared), key=lambda each: -each.used)
        plans = [plan, *self.prepared, *others[: MAX_PLANS - 1]]
        patterns = [pattern for plan in plans for pattern in plan.conditions.patterns]
        read = {pattern.name for pattern in patterns if pattern.elements is not None}
        self.index = list({pattern.name for pattern in patterns}), list(read), {}
        self.plans = plans


def _signature(values: dict[str, Any], shaped: list[str], read: list[str]) -> tuple[Any, ...]:
    try:
        key = [(values[name].shape, values[name].dtype) for name in shaped]
        return (*key, *[values[name].tobytes() for name in read]) if read else tuple(key)
    except AttributeError:  # an optional or a sequence where another call had a tensor
        return (object(),)
