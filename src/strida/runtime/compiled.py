"""The part of a model that its clones share: the graph, and everything compiled from it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from strida.backends.interface import Backend, Run, SharingBackend, StoringBackend
from strida.backends.placement import PlacedBackend
from strida.formats.files import ModelFile
from strida.ir.dtypes import Array
from strida.ir.graph import Graph
from strida.runtime import cache
from strida.runtime.locks import Lock
from strida.runtime.plan import Position
from strida.runtime.segment import Segment
from strida.runtime.shortcuts import Shortcuts
from strida.runtime.store import Interface, Store

if TYPE_CHECKING:
    from strida.runtime.executor import Executor


class Compiled:
    """While the cache has a plan for every call, the model's file is never parsed and the compiler never imported."""

    def __init__(
        self, source: Graph | ModelFile, backend: Backend, outputs: Sequence[str] | None, signature: str | None = None
    ) -> None:
        self.backend, self.store = backend, None
        home = backend.backends[backend.home] if isinstance(backend, PlacedBackend) else backend
        self.sharing = home if isinstance(home, SharingBackend) else None
        self._source, self._options = source, (None if outputs is None else list(outputs), signature)
        self._graph: Graph | None = None
        self._reading = Lock()
        if isinstance(source, ModelFile) and len(source.data) and isinstance(backend, StoringBackend) and cache.limit():
            self.store = Store(source, backend, self._options)
        interface = self.store.interface(source) if self.store and isinstance(source, ModelFile) else None
        if interface is None:
            graph = self._graph = self._read()
            interface = Interface(tuple(graph.inputs), tuple(graph.outputs), graph.state)
            if self.store and isinstance(source, ModelFile):
                self.store.add_interface(source, interface)
        self.inputs, self.outputs, state = interface
        self.results = [*(info.name for info in self.outputs), *state.values()]
        self.initial_state: dict[str, Array] = {name: self.graph.initializers[name].copy() for name in state}
        self.first = Segment(self.store, ("", Position(0)))
        self.shortcuts = Shortcuts(self.inputs, self.results)

    @property
    def graph(self) -> Graph:
        with self._reading:
            if self._graph is None:
                assert self.store and isinstance(self._source, ModelFile)
                self.store.check_unchanged(self._source)
                self._graph = self._read()
        return self._graph

    def _read(self) -> Graph:
        from strida import formats
        from strida.runtime.preparation import prepared

        outputs, signature = self._options
        graph = self._source if isinstance(self._source, Graph) else formats.read(self._source, signature)
        self._source = prepared(graph, outputs)  # lets go of the file
        return self._source

    @functools.cached_property
    def executor(self) -> Executor:
        from strida.runtime.executor import Executor

        executor = Executor.of_model(self.graph, self.backend, self.store)
        executor.segments[Position(0)] = self.first
        return executor

    @functools.cached_property
    def tracing_executor(self) -> Executor:
        """Follows all control flow on the host, so that the plans of ordinary runs carry no tracing code."""
        from strida.runtime.executor import Executor

        return Executor.of_model(self.graph, self.backend, None, traced=True)

    def run(self, values: dict[str, Any], run: Run) -> list[Any]:
        """Takes over `values`, which holds the inputs and the state. Gives the outputs, then the new state."""
        binding = self.first.binding(values, lambda: self.executor.plan(Position(0), values, run), run)
        if not binding.plan.is_whole_graph:
            return self.executor.run(values, run)
        if not self.initial_state:
            self.shortcuts.add(binding, values)
        binding.run(values, run)
        return [values[name] for name in self.results]
