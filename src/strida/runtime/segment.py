"""The plans that start at one position of a graph, and which of them suits each set of sizes seen lately."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from strida.executable.run import Launch, Run
from strida.runtime.locks import Lock
from strida.runtime.plan import SEED, Plan
from strida.runtime.progress import compiling
from strida.runtime.store import Store

MAX_PLANS = 16  # the one unused for longest goes first
MAX_BINDINGS = 256

_NO_SEED = np.array(0)
_seeds = random.SystemRandom()  # also differs between forked processes


class Binding(NamedTuple):
    """A plan, with its sizes worked out."""

    plan: Plan
    names: list[str]
    launch: Launch | None

    def run(self, values: dict[str, Any], run: Run) -> None:
        """Adds the plan's outputs to `values`."""
        if self.launch:
            if SEED in self.names:
                values[SEED] = np.array(_seeds.getrandbits(63))
            results = self.launch([values[name] for name in self.names], run)
            values.update(zip(self.plan.outputs, results, strict=True))


class Segment:
    def __init__(self, store: Store | None, start: object) -> None:
        self.store, self.start = store, start
        self.plans: list[Plan] = []
        self.lock = Lock()
        # The inputs whose shapes matter, those whose content does, and the bindings by both. It is one attribute
        # so that other threads always see the three agree.
        self.index: tuple[list[str], list[str], dict[tuple[Any, ...], Binding]] = [], [], {}

    def binding(self, values: dict[str, Any], make: Callable[[], Plan], run: Run) -> Binding:
        values[SEED] = _NO_SEED
        shaped, read, bindings = self.index
        if binding := bindings.get(_signature(values, shaped, read)):
            return binding
        while not self.lock.acquire(timeout=0.02):  # another thread is compiling
            run.poll()
        try:
            if (binding := self._bind(values)) is None:
                self._add(self._obtain(values, make))
                run.replanned = True
                binding = self._bind(values)
        finally:
            self.lock.release()
        assert binding is not None, "a plan fits the call that it was made for"
        return binding

    def _obtain(self, values: dict[str, Any], make: Callable[[], Plan]) -> Plan:
        if self.store and (plan := self.store.find(self.start, values)):
            return plan
        with compiling():
            plan = make()
            if self.store:
                self.store.add(self.start, plan)
        return plan

    def _bind(self, values: dict[str, Any]) -> Binding | None:
        for plan in self.plans:
            if (symbols := plan.match(values)) is not None:
                self.plans.sort(key=lambda other: other is not plan)
                shaped, read, bindings = self.index
                if len(bindings) >= MAX_BINDINGS:
                    bindings.clear()
                launch = plan.program.bind(symbols) if plan.program else None
                binding = Binding(plan, [pattern.name for pattern in plan.inputs], launch)
                bindings[_signature(values, shaped, read)] = binding
                return binding
        return None

    def _add(self, plan: Plan) -> None:
        self.plans = [plan, *self.plans[: MAX_PLANS - 1]]
        patterns = [pattern for plan in self.plans for pattern in plan.inputs]
        read = {pattern.name for pattern in patterns if pattern.elements is not None}
        self.index = list({pattern.name for pattern in patterns}), list(read), {}


def _signature(values: dict[str, Any], shaped: list[str], read: list[str]) -> tuple[Any, ...]:
    try:
        key = [(values[name].shape, values[name].dtype) for name in shaped]
        return (*key, *[values[name].tobytes() for name in read]) if read else tuple(key)
    except AttributeError:  # an optional or a sequence where another call had a tensor
        return (object(),)
