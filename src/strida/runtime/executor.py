"""Runs a graph as a chain of plans, with host steps between them. Most models are a single plan."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strida.devices.memory import DeviceArray
from strida.errors import InputError, ModelError
from strida.ir.graph import Graph, TensorInfo
from strida.ir.guards import NeedsValue
from strida.ir.invariants import without_carried_invariants
from strida.ir.sizes import hint
from strida.ops import functions
from strida.ops.blame import blaming
from strida.ops.lowering import Environment, GraphAnalysis, info_of_value, run_on_host, without_inputs
from strida.ops.registry import host_step_of, lowering_of
from strida.reference import value_of
from strida.runtime import diagnosis, flow
from strida.runtime.backend import Backend, LowerAgain
from strida.runtime.execution import Residence
from strida.runtime.plan import Plan, ShapeHints
from strida.runtime.planner import Planner
from strida.runtime.run import Run
from strida.runtime.segment import Segment
from strida.runtime.store import Store


@dataclass(frozen=True)
class Settings:
    """What a model's executors share."""

    backend: Backend
    store: Store | None
    pins: Mapping[str, str]  # a device for some nodes, by their labels
    cautious: bool  # its plans expect nothing of measured sizes, and end wherever one is measured
    tracer: flow.Tracer | None = None  # all control flow then runs on the host


class Executor:
    """Everything compiled for one graph. Any number of threads may run it at once."""

    def __init__(self, analysis: GraphAnalysis, hints: ShapeHints, settings: Settings) -> None:
        self.analysis, self.hints, self.settings = analysis, hints, settings
        self.segments: dict[int, Segment] = {}  # by their first node
        self.constants: dict[str, Any] = {}
        self.inner: dict[Any, Executor] = {}
        self.results = [info.name for info in analysis.graph.outputs]
        self.captures = analysis.graph.captures() if analysis.outer else []

    @classmethod
    def of_model(cls, graph: Graph, settings: Settings, traced: bool = False) -> Executor:
        """Its results are the model's outputs, then the new state."""
        hints = {info.name: info.shape for info in graph.inputs if info.shape is not None}
        hints |= {name: graph.initializers[name].shape for name in graph.state}
        results = [*graph.outputs, *map(TensorInfo, graph.state.values())]
        graph = without_carried_invariants(replace(graph, outputs=results))
        return cls(GraphAnalysis(graph), hints, replace(settings, tracer=flow.Tracer(graph)) if traced else settings)

    def segment(self, start: int) -> Segment:
        if start not in self.segments:
            key = self.analysis.path, start, self.settings.cautious
            self.segments.setdefault(start, Segment(self.settings.store, key))
        return self.segments[start]

    def run(self, values: dict[str, Any], run: Run) -> list[Any]:
        """Takes over `values`, which holds the inputs and captured tensors, and gives the graph's outputs."""
        node, count, given, held = 0, len(self.analysis.graph.nodes), set(values), run.held_bytes
        while node < count:
            bound = self.segment(node).bind(values, functools.partial(self.plan, node, values, run), run)
            plan, results = bound.plan, bound.run(values, run, [Residence.DEVICE] * len(bound.plan.outputs))
            values.update(zip(plan.outputs, results, strict=True))
            self.hints.update(plan.shape_hints)
            node = plan.end
            if node < count:
                values = self._still_needed(values, node)
                run.held_bytes = held + flow.bytes_of([x for name, x in values.items() if name not in given])
            if plan.then_host:
                self._host_step(node, values, run)
                values, node = self._still_needed(values, node + 1), node + 1
                run.held_bytes = held
                run.hold(flow.bytes_of([x for name, x in values.items() if name not in given]))
            run.poll()
        run.held_bytes = held
        return [self.fetch(name, values, run) for name in self.results]

    def _still_needed(self, values: dict[str, Any], node: int) -> dict[str, Any]:
        return {name: x for name, x in values.items() if self.analysis.last_use.get(name, node) >= node}

    def planner(self, values: Mapping[str, Any]) -> Planner:
        return Planner(self.analysis, values, self.hints, native_flow=self.settings.tracer is None)

    def plan(self, start: int, values: Mapping[str, Any], run: Run) -> Plan:
        backend = self.settings.backend
        cautious = self.settings.cautious or backend.is_cautious
        while True:
            planner = self.planner(values)
            try:
                with planner.lowering(start, run, cautious) as (plan, lowered):
                    plan.program = backend.compile(lowered, run, self.settings.pins) if lowered.outputs else None
                return plan
            except LowerAgain:
                continue
            except NeedsValue:  # a template must know a measured size, so the plan has to end where that is measured
                if cautious:
                    raise
                cautious = True
            except (InputError, ModelError) as error:
                if start == 0 and not self.analysis.outer:
                    diagnosis.explain(error, planner, self.planner, run)
                raise

    def plans(self) -> Iterator[tuple[Plan, Graph]]:
        """Everything compiled so far, subgraphs included, each with its graph."""
        for segment in list(self.segments.values()):
            yield from ((plan, self.analysis.graph) for plan in segment.plans)
        for inner in list(self.inner.values()):
            yield from inner.plans()

    def fetch(self, name: str, values: dict[str, Any], run: Run) -> Any:
        if name in values:
            return values[name]
        if name not in self.constants:
            with without_inputs():
                tensor = Environment(self.analysis, values.__getitem__)[name]
            if name in self.results:
                run.reserve(hint(tensor.size) * tensor.dtype.itemsize)
            array = np.asarray(value_of(tensor), order="C")
            self.constants[name] = array.view()  # a view is never mistaken for a result that the caller may keep
        return self.constants[name]

    def _host_step(self, index: int, values: dict[str, Any], run: Run) -> None:
        node = self.analysis.graph.nodes[index]
        inputs = [self.fetch(name, values, run) if name else None for name in node.inputs]
        if node.op not in flow.STEPS:
            inputs = [flow.on_host(x) for x in inputs]
        run.host_steps += 1

        def call(attribute: str, arguments: Sequence[Any]) -> list[Any]:
            graph = node.attributes[attribute]
            executor = self._executor(graph, self.analysis.inner(graph, f"{index}.{attribute}"))
            captured = {name: values[name] for name in executor.captures if name in values}
            if self.settings.tracer is None:
                return executor.call(arguments, captured, run)
            with self.settings.tracer.calling(graph, attribute), run.span("call", f"{node.label} {attribute}"):
                return executor.call(arguments, captured, run)

        if node.op in flow.STEPS:
            results = flow.STEPS[node.op](node, inputs, call, run)
        elif lowering_of(node) or host_step_of(node):
            with run.span("host", node.label):
                results = run_on_host(node, inputs)
        else:
            infos = list(map(info_of_value, inputs))
            key = index, tuple(info and (info.kind, info.dtype, len(info.shape or ())) for info in infos)
            with blaming(node, lambda: infos):
                body = self.inner.get(key) or self._executor(key, GraphAnalysis(functions.expand(node, infos)))
            results = body.call([x for name, x in zip(node.inputs, inputs, strict=True) if name], {}, run)
        for name, result in zip(node.outputs, results, strict=False):
            as_it_is = result is None or isinstance(result, list | dict | DeviceArray)
            values[name] = result if as_it_is else np.asarray(result, order="C")

    def _executor(self, key: Any, analysis: GraphAnalysis) -> Executor:
        if key not in self.inner:
            store = self.settings.store if analysis.outer else None  # an expanded function has no lasting name
            self.inner[key] = Executor(analysis, dict(self.hints), replace(self.settings, store=store))
        return self.inner[key]

    def call(self, arguments: Sequence[Any], captured: dict[str, Any], run: Run) -> list[Any]:
        run.poll()
        graph = self.analysis.graph
        if len(arguments) != len(graph.inputs):
            raise ModelError(f'the subgraph "{graph.name}" takes {len(graph.inputs)} inputs, not {len(arguments)}')
        return self.run(captured | {info.name: x for info, x in zip(graph.inputs, arguments, strict=True)}, run)
