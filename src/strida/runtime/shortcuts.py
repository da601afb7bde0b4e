"""The quick way through a call that looks just like an earlier one. Tiny models spend most of their time here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from strida.executable.run import Launch
from strida.ir.graph import TensorInfo
from strida.runtime.plan import SEED
from strida.runtime.segment import MAX_BINDINGS, Binding


class Shortcut(NamedTuple):
    launch: Launch
    arguments: list[str]  # the inputs and state, in the order in which the launch takes them
    places: list[int]  # of the outputs and then the new state, among the launch's results
    shapes: list[Any]  # of the inputs


class Shortcuts:
    """By everything that the checks on inputs and the choice of a plan depend on."""

    def __init__(self, inputs: Sequence[TensorInfo], state: Iterable[str], results: Sequence[str]) -> None:
        self.names, self.state, self.results = [info.name for info in inputs], list(state), results
        self.index: tuple[list[str], dict[tuple[Any, ...], Shortcut]] = [], {}  # the tensors read by value come first

    def _key(self, inputs: Mapping[str, Any], state: Mapping[str, Any], read: list[str]) -> tuple[Any, ...]:
        key: list[Any] = [len(inputs)]
        for name in self.names:
            x = inputs[name]
            key += type(x), x.shape, x.dtype, x.flags.num
        for x in state.values():
            key += x.shape, x.dtype
        for name in read:
            key.append((state if name in state else inputs)[name].tobytes())
        return tuple(key)

    def find(self, inputs: Mapping[str, Any], state: Mapping[str, Any]) -> Shortcut | None:
        read, table = self.index
        try:
            return table.get(self._key(inputs, state, read))
        except (AttributeError, LookupError, TypeError):  # the long way converts the inputs, or says what is wrong
            return None

    def add(self, binding: Binding, values: Mapping[str, Any]) -> None:
        """Notes a binding that computes the whole graph, for inputs that look like these, which passed the checks."""
        plan, names, launch = binding
        if launch is None or SEED in names or not all(hasattr(values[name], "flags") for name in self.names):
            return
        read, table = self.index
        needed = [pattern.name for pattern in plan.inputs if pattern.elements is not None and pattern.name not in read]
        if needed or len(table) >= MAX_BINDINGS:
            read, table = self.index = read + needed, {}
        inputs, state = ({name: values[name] for name in side} for side in (self.names, self.state))
        place_of = {name: place for place, name in enumerate(plan.outputs)}
        places = [place_of[name] for name in self.results]
        table[self._key(inputs, state, read)] = Shortcut(launch, names, places, [x.shape for x in inputs.values()])
