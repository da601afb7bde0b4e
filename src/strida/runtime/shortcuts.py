"""The quick way through a call that looks just like an earlier one. Tiny models spend most of their time here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from strida.backends.interface import Launch
from strida.ir.graph import TensorInfo
from strida.runtime.plan import SEED
from strida.runtime.segment import MAX_BINDINGS, Binding


class Shortcut(NamedTuple):
    launch: Launch
    inputs: list[str]  # in the order in which the launch takes them
    outputs: list[tuple[str, int]]  # each output's name, and its place among the launch's results
    shapes: list[Any]


class Shortcuts:
    """By everything that the checks on inputs and the choice of a plan depend on."""

    def __init__(self, inputs: Sequence[TensorInfo], results: Sequence[str]) -> None:
        self.names, self.results = [info.name for info in inputs], results
        self.index: tuple[list[str], dict[tuple[Any, ...], Shortcut]] = [], {}  # the inputs read by value come first

    def _key(self, inputs: Mapping[str, Any], read: list[str]) -> tuple[Any, ...]:
        key: list[Any] = [len(inputs)]
        for name in self.names:
            x = inputs[name]
            key += type(x), x.shape, x.dtype, x.flags.num
        for name in read:
            key.append(inputs[name].tobytes())
        return tuple(key)

    def find(self, inputs: Mapping[str, Any]) -> Shortcut | None:
        read, table = self.index
        try:
            return table.get(self._key(inputs, read))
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
        inputs = {name: values[name] for name in self.names}
        outputs = [(name, plan.outputs.index(name)) for name in self.results]
        table[self._key(inputs, read)] = Shortcut(launch, names, outputs, [x.shape for x in inputs.values()])
