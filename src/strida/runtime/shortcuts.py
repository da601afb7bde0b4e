"""The quick way through a call that looks like an earlier one. Tiny models spend most of their time here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from strida.ir.graph import TensorInfo
from strida.runtime.plan import SEED_INPUT, Plan
from strida.runtime.program import Launch
from strida.runtime.segment import MAX_BINDINGS, BoundPlan

DENSE_AND_ALIGNED = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED


class Shortcut(NamedTuple):
    launch: Launch
    arguments: list[str]  # the inputs and state, in the order in which the launch takes them
    shapes: list[Any]  # of the inputs


class Shortcuts:
    """By everything that the checks on inputs and the choice of a plan depend on."""

    def __init__(self, inputs: Sequence[TensorInfo], state: Iterable[str]) -> None:
        self.names, self.state = [info.name for info in inputs], list(state)
        self.index: tuple[list[str], dict[tuple[Any, ...], Shortcut]] = [], {}  # the tensors read by value come first
        # The last plan, if its own checks on sizes cover the model's, and what else its inputs were like.
        self.resizable: tuple[Plan, list[str], list[Any]] | None = None

    def _key(self, inputs: Mapping[str, Any], state: Mapping[str, Any], read: list[str]) -> tuple[Any, ...]:
        key: list[Any] = []
        for name in self.names:
            x = inputs[name]
            key += type(x), x.shape, x.dtype, x.flags.num
        for name in self.state:
            x = state[name]
            key += x.shape, x.dtype
        for name in read:
            key.append((inputs if name in inputs else state)[name].tobytes())
        return tuple(key)

    def find(self, inputs: Mapping[str, Any], state: Mapping[str, Any]) -> Shortcut | None:
        read, table = self.index
        try:
            if len(inputs) != len(self.names):
                return None
            if shortcut := table.get(key := self._key(inputs, state, read)):
                return shortcut
        except (AttributeError, LookupError, TypeError):  # the long way converts the inputs, or says what is wrong
            return None
        if (resizable := self.resizable) is None or resizable[2] != self._kinds(inputs):
            return None
        plan, names, _ = resizable
        if (launch := plan.bind({**state, **inputs})) is None:
            return None
        if len(table) >= MAX_BINDINGS:
            table.clear()
        table[key] = shortcut = Shortcut(launch, names, [inputs[name].shape for name in self.names])
        return shortcut

    def _kinds(self, inputs: Mapping[str, Any]) -> list[Any]:
        return [(type(x := inputs[name]), x.flags.num & DENSE_AND_ALIGNED) for name in self.names]

    def add(self, bound: BoundPlan, values: Mapping[str, Any]) -> None:
        """Notes a plan that computes the whole graph, for inputs that look like these, which passed the checks."""
        plan, names, launch = bound
        if SEED_INPUT in names or not all(hasattr(values[name], "flags") for name in self.names):
            return
        read, table = self.index
        is_checked = set(self.names) <= set(names) and all(x.elements is None for x in plan.conditions.patterns)
        self.resizable = (plan, names, self._kinds(values)) if is_checked else None
        needed = [x.name for x in plan.conditions.patterns if x.elements is not None and x.name not in read]
        if needed or len(table) >= MAX_BINDINGS:
            read, table = self.index = read + needed, {}
        table[self._key(values, values, read)] = Shortcut(launch, names, [values[name].shape for name in self.names])
