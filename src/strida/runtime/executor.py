"""Runs a graph as a chain of plans, with host steps between them. Most models are a single plan."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.backends.interface import Backend, Launch, Program, Run
from strida.errors import ModelError
from strida.ir.graph import TensorInfo
from strida.ops import functions
from strida.ops.lowering import Environment, Outline, run_on_host, without_inputs
from strida.ops.registry import host_step_of, lowering_of
from strida.reference import value_of
from strida.runtime import flow
from strida.runtime.plan import SEED, Plan, Position
from strida.runtime.planner import Advice, Planner

MAX_PLANS = 16  # for each starting point; the one unused for longest goes first
MAX_BINDINGS = 256

_NO_SEED = np.array(0)
_seeds = random.SystemRandom()  # also differs between forked processes


class Binding(NamedTuple):
    plan: Plan
    names: list[str]
    launch: Launch | None


class Segment:
    """The plans that start at one position, and which of them suits each set of sizes seen lately."""

    def __init__(self) -> None:
        self.plans: list[Plan] = []
        # One attribute, so that other threads always see the three parts agree.
        self.index: tuple[list[str], list[str], dict[tuple[Any, ...], Binding]] = [], [], {}

    def recall(self, values: dict[str, Any]) -> Binding | None:
        shaped, read, bindings = self.index
        return bindings.get(_signature(values, shaped, read))

    def bind(self, values: dict[str, Any]) -> Binding | None:
        for plan in self.plans:
            if (symbols := plan.match(values)) is not None:
                self.plans.sort(key=lambda other: other is not plan)
                shaped, read, bindings = self.index
                if len(bindings) >= MAX_BINDINGS:
                    bindings.clear()
                binding = Binding(plan, [p.name for p in plan.inputs], plan.program and plan.program.bind(symbols))
                bindings[_signature(values, shaped, read)] = binding
                return binding
        return None

    def add(self, plan: Plan) -> None:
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


class Executor:
    """Everything compiled for one graph. Any number of threads may run it at once."""

    def __init__(self, outline: Outline, backend: Backend, advice: Advice, tracer: flow.Tracer | None = None) -> None:
        self.outline, self.backend, self.advice, self.tracer = outline, backend, advice, tracer
        self.segments: dict[Position, Segment] = {}
        self.lock = threading.Lock()
        self.constants: dict[str, Any] = {}
        self.inner: dict[Any, Executor] = {}
        self.results = [info.name for info in outline.graph.outputs]
        self.captures = outline.graph.captures() if outline.outer else []

    def run(self, values: dict[str, Any], run: Run) -> list[Any]:
        """Takes over `values`, which holds the inputs and captured tensors, and gives the graph's outputs."""
        position, count = Position(0), len(self.outline.graph.nodes)
        while position.node < count:
            values[SEED] = _NO_SEED
            segment = self.segments.get(position)
            plan, names, launch = (segment and segment.recall(values)) or self._bind(position, values, run)
            if launch:
                if SEED in names:
                    values[SEED] = np.array(_seeds.getrandbits(63))
                values.update(zip(plan.outputs, launch([values[name] for name in names], run), strict=True))
            position = plan.end
            if plan.then_host:
                self._host_step(position.node, values, run)
                position = Position(position.node + 1)
            if position.node < count:
                run.poll()
                last_use = self.outline.last_use
                values = {name: x for name, x in values.items() if last_use.get(name, count) >= position.node}
        return [self.fetch(name, values) for name in self.results]

    def _bind(self, position: Position, values: dict[str, Any], run: Run) -> Binding:
        with self.lock:
            segment = self.segments.setdefault(position, Segment())
            if (binding := segment.bind(values)) is None:
                planner = Planner(self.outline, values, self.advice, native_flow=self.tracer is None)
                segment.add(planner.plan(position, self.backend, run))
                run.replanned = True
                binding = segment.bind(values)
            assert binding is not None, "a plan fits the call that it was made for"
            return binding

    def programs(self) -> Iterator[Program]:
        """Everything compiled so far, subgraphs included."""
        for segment in list(self.segments.values()):
            yield from (plan.program for plan in segment.plans if plan.program)
        for inner in list(self.inner.values()):
            yield from inner.programs()

    def fetch(self, name: str, values: dict[str, Any]) -> Any:
        if name in values:
            return values[name]
        if name not in self.constants:
            with without_inputs():
                array = np.asarray(value_of(Environment(self.outline, values.__getitem__)[name]), order="C")
            self.constants[name] = array.view()  # a view is never mistaken for a result that the caller may keep
        return self.constants[name]

    def _host_step(self, index: int, values: dict[str, Any], run: Run) -> None:
        node = self.outline.graph.nodes[index]
        inputs = [self.fetch(name, values) if name else None for name in node.inputs]
        run.host_steps += 1

        def call(attribute: str, arguments: Sequence[Any]) -> list[Any]:
            graph = node.attributes[attribute]
            executor = self._executor(graph, self.outline.inner(graph, f"{index}.{attribute}"))
            captured = {name: values[name] for name in executor.captures if name in values}
            if self.tracer is None:
                return executor.call(arguments, captured, run)
            with self.tracer.calling(graph, attribute), run.span("call", f"{node.label} {attribute}"):
                return executor.call(arguments, captured, run)

        if node.op in flow.STEPS:
            results = flow.STEPS[node.op](node, inputs, call)
        elif lowering_of(node) or host_step_of(node):
            with run.span("host", node.label):
                results = run_on_host(node, inputs)
        else:
            infos = tuple(_info(x) if name else None for name, x in zip(node.inputs, inputs, strict=True))
            key = index, tuple(info and (info.kind, info.dtype, len(info.shape or ())) for info in infos)
            body = self.inner.get(key) or self._executor(key, Outline(functions.expand(node, infos)))
            results = body.call([x for name, x in zip(node.inputs, inputs, strict=True) if name], {}, run)
        for name, result in zip(node.outputs, results, strict=False):
            values[name] = result if result is None or isinstance(result, list) else np.asarray(result, order="C")

    def _executor(self, key: Any, outline: Outline) -> Executor:
        if key not in self.inner:
            self.inner[key] = Executor(outline, self.backend, dict(self.advice), self.tracer)
        return self.inner[key]

    def call(self, arguments: Sequence[Any], captured: dict[str, Any], run: Run) -> list[Any]:
        run.poll()
        graph = self.outline.graph
        if len(arguments) != len(graph.inputs):
            raise ModelError(f'the subgraph "{graph.name}" takes {len(graph.inputs)} inputs, not {len(arguments)}')
        return self.run(captured | {info.name: x for info, x in zip(graph.inputs, arguments, strict=True)}, run)


def _info(value: Any) -> TensorInfo:
    if isinstance(value, np.ndarray):
        return TensorInfo("", value.dtype, value.shape)
    return TensorInfo("", value[0].dtype if value else np.dtype(np.float32), kind="sequence")
