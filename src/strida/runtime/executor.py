"""Runs a graph as a chain of plans, with host steps between them. Most models are a single plan."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strida.errors import ModelError
from strida.executable.run import Backend, DeviceArray, Program, Run
from strida.ir.graph import Graph, TensorInfo
from strida.ir.invariants import without_carried_invariants
from strida.ir.sizes import hint
from strida.ops import functions
from strida.ops.blame import blaming
from strida.ops.lowering import Environment, Outline, info_of_value, run_on_host, without_inputs
from strida.ops.registry import host_step_of, lowering_of
from strida.reference import value_of
from strida.runtime import flow
from strida.runtime.placement import PlacedProgram
from strida.runtime.plan import Advice, Plan, Position
from strida.runtime.planner import Planner
from strida.runtime.segment import Segment
from strida.runtime.store import Store


class Executor:
    """Everything compiled for one graph. Any number of threads may run it at once."""

    def __init__(
        self, outline: Outline, backend: Backend, advice: Advice, store: Store | None, tracer: flow.Tracer | None
    ) -> None:
        self.outline, self.backend, self.advice, self.store, self.tracer = outline, backend, advice, store, tracer
        self.segments: dict[Position, Segment] = {}
        self.constants: dict[str, Any] = {}
        self.inner: dict[Any, Executor] = {}
        self.results = [info.name for info in outline.graph.outputs]
        self.captures = outline.graph.captures() if outline.outer else []

    @classmethod
    def of_model(cls, graph: Graph, backend: Backend, store: Store | None, traced: bool = False) -> Executor:
        """Its results are the model's outputs, then the new state."""
        advice = {info.name: info.shape for info in graph.inputs if info.shape is not None}
        advice |= {name: graph.initializers[name].shape for name in graph.state}
        results = [*graph.outputs, *map(TensorInfo, graph.state.values())]
        graph = without_carried_invariants(replace(graph, outputs=results))
        return cls(Outline(graph), backend, advice, store, flow.Tracer(graph) if traced else None)

    def run(self, values: dict[str, Any], run: Run) -> list[Any]:
        """Takes over `values`, which holds the inputs and captured tensors, and gives the graph's outputs."""
        position, count = Position(0), len(self.outline.graph.nodes)
        while position.node < count:
            if position not in self.segments:
                self.segments.setdefault(position, Segment(self.store, (self.outline.path, position)))
            binding = self.segments[position].binding(values, functools.partial(self.plan, position, values, run), run)
            binding.run(values, run)
            plan = binding.plan
            self.advice.update(plan.advice)
            position = plan.end
            if plan.then_host:
                self._host_step(position.node, values, run)
                position = Position(position.node + 1)
            if position.node < count:
                run.poll()
                last_use = self.outline.last_use
                values = {name: x for name, x in values.items() if last_use.get(name, count) >= position.node}
        return [self.fetch(name, values, run) for name in self.results]

    def plan(self, position: Position, values: dict[str, Any], run: Run) -> Plan:
        planner = Planner(self.outline, values, self.advice, native_flow=self.tracer is None)
        return planner.plan(position, self.backend, run)

    def programs(self) -> Iterator[Program]:
        """Everything compiled so far, subgraphs included."""
        for segment in list(self.segments.values()):
            for program in (plan.program for plan in segment.plans if plan.program):
                yield from program.programs if isinstance(program, PlacedProgram) else [program]
        for inner in list(self.inner.values()):
            yield from inner.programs()

    def fetch(self, name: str, values: dict[str, Any], run: Run) -> Any:
        if name in values:
            return values[name]
        if name not in self.constants:
            with without_inputs():
                tensor = Environment(self.outline, values.__getitem__)[name]
            if name in self.results:
                run.reserve(hint(tensor.size) * tensor.dtype.itemsize)
            array = np.asarray(value_of(tensor), order="C")
            self.constants[name] = array.view()  # a view is never mistaken for a result that the caller may keep
        return self.constants[name]

    def _host_step(self, index: int, values: dict[str, Any], run: Run) -> None:
        node = self.outline.graph.nodes[index]
        inputs = [self.fetch(name, values, run) if name else None for name in node.inputs]
        inputs = [np.asarray(x) if isinstance(x, DeviceArray) else x for x in inputs]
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
            infos = list(map(info_of_value, inputs))
            key = index, tuple(info and (info.kind, info.dtype, len(info.shape or ())) for info in infos)
            with blaming(node, lambda: infos):
                body = self.inner.get(key) or self._executor(key, Outline(functions.expand(node, infos)))
            results = body.call([x for name, x in zip(node.inputs, inputs, strict=True) if name], {}, run)
        for name, result in zip(node.outputs, results, strict=False):
            values[name] = result if result is None or isinstance(result, list) else np.asarray(result, order="C")

    def _executor(self, key: Any, outline: Outline) -> Executor:
        if key not in self.inner:
            store = self.store if outline.outer else None  # an expanded function has no lasting name
            self.inner[key] = Executor(outline, self.backend, dict(self.advice), store, self.tracer)
        return self.inner[key]

    def call(self, arguments: Sequence[Any], captured: dict[str, Any], run: Run) -> list[Any]:
        run.poll()
        graph = self.outline.graph
        if len(arguments) != len(graph.inputs):
            raise ModelError(f'the subgraph "{graph.name}" takes {len(graph.inputs)} inputs, not {len(arguments)}')
        return self.run(captured | {info.name: x for info, x in zip(graph.inputs, arguments, strict=True)}, run)
