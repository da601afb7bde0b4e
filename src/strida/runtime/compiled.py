"""The part of a model that its clones share: the graph, and everything compiled from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from strida.errors import InputError
from strida.executable.run import Backend, Run, SharingBackend, StoringBackend
from strida.formats.files import ModelFile
from strida.ir.dtypes import Array
from strida.ir.graph import Graph
from strida.lazy import lazy
from strida.runtime import cache
from strida.runtime.inputs import Shapes
from strida.runtime.locks import Lock
from strida.runtime.placement import PlacedBackend
from strida.runtime.plan import Position
from strida.runtime.segment import Segment
from strida.runtime.shortcuts import Shortcuts
from strida.runtime.store import Interface, Store

if TYPE_CHECKING:
    from strida.runtime.executor import Executor


class EntryPoint(NamedTuple):
    """What was asked of a file."""

    signature: str | None = None
    outputs: tuple[str, ...] | None = None
    shapes: Shapes | None = None


class Compiled:
    """While the cache has a plan for every call, the model's file is never parsed and the compiler never imported."""

    def __init__(self, source: Graph | ModelFile, backend: Backend, entry: EntryPoint) -> None:
        self.backend, self.entry = backend, entry
        self.store: Store | None = None
        home = backend.backends[backend.home] if isinstance(backend, PlacedBackend) else backend
        self.sharing = home if isinstance(home, SharingBackend) else None
        self._reading = Lock()
        self._source = self._prepared(source) if isinstance(source, Graph) else source  # a file until it is read
        interface = self._open_store(source) if isinstance(source, ModelFile) else self._interface()
        self.inputs, self.outputs, state, self.metadata, signatures = interface
        self.signatures = signatures if isinstance(source, ModelFile) else ()
        self._file = source if self.signatures else None
        self._siblings = dict[str, Compiled]()
        self.results = [*(info.name for info in self.outputs), *state.values()]
        self.initial_state: dict[str, Array] = {name: self.graph.initializers[name].copy() for name in state}
        self.first = Segment(self.store, ("", Position(0)))
        self.shortcuts = Shortcuts(self.inputs, state, self.results)

    def _open_store(self, file: ModelFile) -> Interface:
        """Gives the interface, from the cache if it is there."""
        store = None
        if len(file.data) and isinstance(self.backend, StoringBackend) and cache.limit():
            store = Store(file, self.backend, self.entry)
        stored = store.interface() if store else None
        # The state's first values are in the file. Reading it now saves checking later that it has not changed.
        interface = stored if stored and not stored.state else self._interface()
        if store and not stored:
            store.add_interface(interface)
        self.store = store
        return interface

    def _interface(self) -> Interface:
        graph = self.graph
        return Interface(tuple(graph.inputs), tuple(graph.outputs), graph.state, graph.metadata, graph.signatures)

    def sibling(self, signature: str) -> Compiled:
        """Another entry point of the same file."""
        if self._file is None or signature not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise InputError(f"the model has no signature {signature!r}; it has {known}")
        with self._reading:
            if signature not in self._siblings:
                self._siblings[signature] = Compiled(self._file, self.backend, EntryPoint(signature))
            return self._siblings[signature]

    @property
    def graph(self) -> Graph:
        with self._reading:
            if isinstance(self._source, ModelFile):
                from strida import formats

                if self.store:
                    self.store.check_unchanged()
                self._source = self._prepared(formats.read(self._source, self.entry.signature, self.entry.shapes))
            return self._source

    def _prepared(self, graph: Graph) -> Graph:
        from strida.runtime.preparation import prepared

        return prepared(graph, self.entry.outputs, self.entry.shapes)

    @lazy
    def executor(self) -> Executor:
        from strida.runtime.executor import Executor

        executor = Executor.of_model(self.graph, self.backend, self.store)
        executor.segments[Position(0)] = self.first
        return executor

    @lazy
    def tracing_executor(self) -> Executor:
        """Follows all control flow on the host, so that the plans of ordinary runs carry no tracing code."""
        from strida.runtime.executor import Executor

        return Executor.of_model(self.graph, self.backend, None, traced=True)

    def run(self, values: dict[str, Any], run: Run) -> list[Any]:
        """Takes over `values`, which holds the inputs and the state. Gives the outputs, then the new state."""
        binding = self.first.binding(values, lambda: self.executor.plan(Position(0), values, run), run)
        if not binding.plan.is_whole_graph:
            return self.executor.run(values, run)
        self.shortcuts.add(binding, values)
        binding.run(values, run)
        return [values[name] for name in self.results]
