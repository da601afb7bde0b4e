"""The part of a model that its clones share: the graph, and everything compiled from it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from strida.backends.interface import Backend
from strida.errors import InputError
from strida.ir.graph import Graph, TensorInfo
from strida.ir.validate import validate
from strida.ops.functions import check_supported
from strida.ops.lowering import Outline
from strida.runtime.executor import Executor
from strida.runtime.flow import Tracer
from strida.runtime.inputs import nearest


class Compiled:
    def __init__(self, graph: Graph, backend: Backend, outputs: Sequence[str] | None) -> None:
        validate(graph)
        self.graph = _pruned(graph if outputs is None else _with_outputs(graph, outputs))
        check_supported(self.graph)
        self.backend = backend
        self.inputs, self.outputs = tuple(self.graph.inputs), tuple(self.graph.outputs)
        self.initial_state = {name: self.graph.initializers[name].copy() for name in self.graph.state}
        self.executor = self._executor(None)

    @functools.cached_property
    def tracing_executor(self) -> Executor:
        """Follows all control flow on the host, so that the plans of ordinary runs carry no tracing code."""
        return self._executor(Tracer(self.graph))

    def _executor(self, tracer: Tracer | None) -> Executor:
        """Its results are the model's outputs, then the new state."""
        graph = replace(self.graph, outputs=[*self.outputs, *map(TensorInfo, self.graph.state.values())])
        advice = {info.name: info.shape for info in self.inputs if info.shape is not None}
        advice |= {name: array.shape for name, array in self.initial_state.items()}
        return Executor(Outline(graph), self.backend, advice, tracer)


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    defined = graph.defined()
    for name in names:
        if name not in defined:
            raise InputError(f"the model has no tensor {name!r}{nearest(name, defined)}")
    declared = {info.name: info for info in graph.inputs + graph.outputs}
    return replace(graph, outputs=[declared.get(name, TensorInfo(name)) for name in dict.fromkeys(names)])


def _pruned(graph: Graph) -> Graph:
    """Without the nodes and weights that nothing needs, which may then even be unsupported."""
    needed = {info.name for info in graph.outputs} | set(graph.state) | set(graph.state.values())
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            nodes.append(node)
    initializers = {name: array for name, array in graph.initializers.items() if name in needed}
    return replace(graph, nodes=nodes[::-1], initializers=initializers)
