"""Makes a plan: lowers nodes for the values of one call, until the graph ends or a node cannot go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strida import tuning
from strida.errors import LimitError
from strida.executable.run import Backend, DeviceArray, Run
from strida.ir import guards
from strida.ir.dtypes import STRING, Array
from strida.ir.primitives import Input
from strida.ir.sizes import Size, Sym, shown_as_numbers, symbol
from strida.ir.tensor import Tensor, empty, placed
from strida.limits import MAX_RANK
from strida.ops.context import Context, NeedsHost, NeedsValue
from strida.ops.known import SMALL
from strida.ops.lowering import Environment, Outline
from strida.runtime.plan import SEED, Advice, Pattern, Plan, Position, as_integers


class Planner:
    def __init__(self, outline: Outline, values: Mapping[str, Any], advice: Advice, native_flow: bool) -> None:
        self.outline, self.values, self.advice = outline, values, advice
        self.patterns: dict[Input, Pattern] = {}
        self.tensors: dict[str, Tensor] = {}
        self.symbols: dict[tuple[str, int], Sym] = {}
        self.names: set[str] = set()  # that a symbol has taken
        self.context = Context(self._read, lambda: self._feed(SEED), native_flow)
        self.environment = Environment(outline, self._feed)

    def plan(self, start: Position, backend: Backend, run: Run) -> Plan:
        with guards.recording() as recorded:
            with self.context.active(), shown_as_numbers():
                end, then_host, outputs = self._lower(start, run)
            advice = {name: tuple(n if isinstance(n, int) else str(n) for n in x.shape) for name, x in outputs.items()}
            program = backend.compile(list(self.patterns), list(outputs.values()), run) if outputs else None
        graph = self.outline.graph
        whole = end.node == len(graph.nodes) and all(info.name in outputs for info in graph.outputs)
        return Plan(list(self.patterns.values()), list(recorded), list(outputs), advice, program, end, then_host, whole)

    def _lower(self, start: Position, run: Run) -> tuple[Position, bool, dict[str, Tensor]]:
        nodes, context = self.outline.graph.nodes, self.context
        made: list[str] = []
        outputs: dict[str, Tensor] = {}
        end, then_host = Position(len(nodes)), False
        for index in range(start.node, len(nodes)):
            if self.outline.is_folded(nodes[index]):
                continue
            run.poll()
            here = start if index == start.node else Position(index)
            context.first = not made
            context.measurements = [self._feed(Position(index, n).measurement) for n in range(here.measured)]
            try:
                self.environment.lower(index)
            except NeedsHost:
                end, then_host = Position(index), True
                break
            except NeedsValue as need:
                end, then_host = here, not need.measured and not made
                for x in need.measured:
                    outputs[end.measurement], end = x, Position(index, end.measured + 1)
                break
            made += filter(None, nodes[index].outputs)
            self._check_ranks(index)
        needed = [name for name in made if self.outline.last_use.get(name, -1) >= end.node]
        return end, then_host, outputs | {name: self.environment[name] for name in needed}

    def _check_ranks(self, index: int) -> None:
        node = self.outline.graph.nodes[index]
        if any(self.environment[name].rank > MAX_RANK for name in node.outputs if name):
            raise LimitError(f"{node.label}: tensors may have at most {MAX_RANK} axes")

    def _feed(self, name: str) -> Tensor:
        if name not in self.tensors:
            array = self.values[name]
            if not isinstance(array, np.ndarray | DeviceArray) or array.dtype == STRING:
                raise NeedsHost
            advice = self.advice.get(name)
            if advice is None or len(advice) != array.ndim:
                advice = ("",) * array.ndim
            shape = tuple(map(self._size, advice, array.shape, _typical_sizes(advice)))
            with placed(scope=None):
                buffer = Input(array.dtype, shape, (), name)
            self.patterns[buffer] = Pattern(name, array.dtype, buffer.shape)
            self.tensors[name] = buffer.tensor if array.size else empty(buffer.shape, array.dtype)
        return self.tensors[name]

    def _size(self, expected: int | str, actual: int, typical: int) -> Size:
        """0 and 1 get plans of their own: they change what broadcasts, and they allow much better code."""
        if expected == actual or actual < 2:
            return actual
        key = str(expected), actual
        if key not in self.symbols:
            plain = isinstance(expected, str) and expected.isidentifier() and expected not in self.names
            self.symbols[key] = symbol(key[0] if plain else f"#size{len(self.symbols)}", actual, typical=typical)
            self.names.add(key[0])
        return self.symbols[key]

    def _read(self, buffer: Input) -> Array:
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
