"""Makes a plan: lowers nodes for the values of one call, until the graph ends or a node cannot go on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from strida import tuning
from strida.devices.memory import DeviceArray
from strida.errors import LimitError
from strida.ir import flow, guards
from strida.ir.dtypes import STRING, Array
from strida.ir.guards import Guard, NeedsValue
from strida.ir.lowered import Lowered, Pattern, as_integers
from strida.ir.primitives import Input
from strida.ir.sizes import Size, Sym, shown_as_numbers, symbol
from strida.ir.tensor import Tensor, empty, placed
from strida.limits import MAX_RANK
from strida.ops.context import Context, NeedsHost
from strida.ops.known import SMALL
from strida.ops.lowering import Environment, GraphAnalysis, info_of
from strida.runtime.plan import SEED_INPUT, Plan, ShapeHints
from strida.runtime.run import Run


class Planner:
    def __init__(
        self, analysis: GraphAnalysis, values: Mapping[str, Any], hints: ShapeHints, native_flow: bool
    ) -> None:
        self.analysis, self.values, self.hints = analysis, values, hints
        self.patterns: dict[Input, Pattern] = {}
        self.tensors: dict[str, Tensor] = {}
        self.symbols: dict[tuple[str, int], Sym] = {}
        self.names: set[str] = set()  # that a symbol has taken
        self.context = Context(self.read, lambda: self._feed(SEED_INPUT), native_flow)
        self.environment = Environment(analysis, self._feed)
        self.guards: dict[Guard, None] = {}

    @contextmanager
    def lowering(self, start: int, run: Run, cautious: bool) -> Iterator[tuple[Plan, Lowered]]:
        """Gives a plan that still lacks its program. What the enclosed code asks about sizes joins its guards."""
        with guards.recording(cautious) as recording, flow.measuring() as measures:
            self.guards = recording.guards
            with self.context.active(), shown_as_numbers():
                end, need, made = self._lower(start, run, measures)
                whole = self._results() if start == 0 and need is None else None
                needed = (name for name in made if self.analysis.last_use.get(name, -1) >= end)
                outputs = [(name, self.environment[name]) for name in needed] if whole is None else whole
                state = {} if whole is None else self._state(whole)
            hints = {name: info_of(x).shape or () for name, x in outputs}
            then_host = isinstance(need, NeedsHost) or (need is not None and not made)
            lowered = Lowered(self.patterns, self.guards, measures, outputs, state, self.analysis.graph.rolls_back)
            names = [name for name, _ in outputs]
            plan = Plan(lowered.conditions, names, hints, end, str(need or ""), then_host, whole is not None)
            recording.final = True
            yield plan, lowered
            plan.conditions = lowered.conditions

    def _lower(self, start: int, run: Run, measures: list[Tensor]) -> tuple[int, Exception | None, list[str]]:
        """Gives the node at which it stopped, why it did, and the names of all that it made."""
        nodes, made = self.analysis.graph.nodes, list[str]()
        for index in range(start, len(nodes)):
            if self.analysis.is_folded(nodes[index]):
                continue
            run.poll()
            self.context.first, measured = not made, len(measures)
            try:
                with guards.tentatively():
                    self.environment.lower(index)
            except (NeedsHost, NeedsValue) as need:
                del measures[measured:]
                return index, need, made
            made += filter(None, nodes[index].outputs)
            self._check_ranks(index)
        return len(nodes), None, made

    def _results(self) -> list[tuple[str, Tensor]] | None:
        """All of the graph's outputs, unless one is not a numeric tensor."""
        try:
            results = [(info.name, self.environment[info.name]) for info in self.analysis.graph.outputs]
        except NeedsHost:
            return None
        return results if results and all(x.dtype != STRING for _, x in results) else None

    def _state(self, results: Sequence[tuple[str, Tensor]]) -> dict[int, Input]:
        """The last results are the new state."""
        names = self.analysis.graph.state
        fed = {pattern.name: buffer for buffer, pattern in self.patterns.items()}
        return {place: fed[name] for place, name in enumerate(names, len(results) - len(names)) if name in fed}

    def _check_ranks(self, index: int) -> None:
        node = self.analysis.graph.nodes[index]
        if any(self.environment[name].rank > MAX_RANK for name in node.outputs if name):
            raise LimitError(f"{node.label}: tensors may have at most {MAX_RANK} axes")

    def _feed(self, name: str) -> Tensor:
        if name not in self.tensors:
            array = self.values[name]
            if not isinstance(array, np.ndarray | DeviceArray) or array.dtype == STRING:
                raise NeedsHost("it takes strings, a sequence or an optional")
            declared = self.hints.get(name)
            if declared is None or len(declared) != array.ndim:
                declared = ("",) * array.ndim
            shape = tuple(map(self._size, declared, array.shape, _typical_sizes(declared)))
            with placed(scope=None):
                buffer = Input(array.dtype, shape, (), name)
            self.patterns[buffer] = Pattern(name, array.dtype, buffer.shape)
            self.tensors[name] = buffer.tensor if array.size else empty(buffer.shape, array.dtype)
        return self.tensors[name]

    def _size(self, declared: int | str, actual: int, typical: int) -> Size:
        """0 and 1 get plans of their own: they change what broadcasts, and they allow much better code."""
        if declared == actual or actual < 2:
            return actual
        key = str(declared), actual
        if key not in self.symbols:
            plain = isinstance(declared, str) and declared.isidentifier() and declared not in self.names
            self.symbols[key] = symbol(key[0] if plain else f"#size{len(self.symbols)}", actual, typical=typical)
            self.names.add(key[0])
        return self.symbols[key]

    def read(self, buffer: Input) -> Array:
        array, pattern = np.asarray(self.values[buffer.name]), self.patterns[buffer]
        pattern.elements = tuple(as_integers(array))
        if array.dtype.kind != "i" or array.size > SMALL:
            return array.ravel()
        number = list(self.patterns).index(buffer)
        # -1, 0 and 1 usually mean something special, and huge values stand for "to the end".
        pattern.elements = tuple(
            symbol(f"#value{number}.{place}", value, "value") if 1 < abs(value) < 2**31 - 1 else value
            for place, value in enumerate(as_integers(array))
        )
        return np.array(pattern.elements, object)


def _typical_sizes(declared: Sequence[int | str]) -> list[int]:
    if len(declared) < 2:
        return [tuning.TYPICAL_LENGTH]
    is_picture = len(declared) > 3 and all(isinstance(size, str) for size in declared[2:-1])
    is_picture &= sum(isinstance(size, str) for size in declared[1:]) > 1
    return [tuning.TYPICAL_BATCH, *[tuning.TYPICAL_SIDE if is_picture else tuning.TYPICAL_LENGTH] * len(declared)]
