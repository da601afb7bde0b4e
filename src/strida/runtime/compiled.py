"""The part of a model that its clones share: the graph, and everything compiled from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from strida.errors import InputError
from strida.formats.files import ModelFile
from strida.ir.dtypes import Array
from strida.ir.graph import Graph, TensorInfo
from strida.lazy import lazy
from strida.runtime import cache
from strida.runtime.backend import Backend, NativeBackend
from strida.runtime.inputs import Shapes
from strida.runtime.locks import Lock
from strida.runtime.program import Program
from strida.runtime.run import Run
from strida.runtime.segment import BoundPlan, Segment
from strida.runtime.shortcuts import Shortcuts
from strida.runtime.store import Interface, Store

if TYPE_CHECKING:
    from strida.runtime.executor import Executor


class EntryPoint(NamedTuple):
    """What was asked of a file."""

    signature: str | None = None
    outputs: tuple[str, ...] | None = None
    shapes: Shapes | None = None


# Replaces the nodes of the user's own operators. It gives the new graph, and a digest of all that it put in.
Define: TypeAlias = Callable[[Graph], tuple[Graph, str]]


class Compiled:
    """While the cache has a plan for every call, the model's file is never parsed and the compiler never imported."""

    def __init__(
        self,
        source: Graph | ModelFile,
        backend: Backend,
        entry: EntryPoint,
        placement: Mapping[str, str] | None = None,
        define: Define | None = None,
    ) -> None:
        self.backend, self.entry, self.placement = backend, entry, dict(placement or {})
        self._define, self._definitions = define, ""
        self.store: Store | None = None
        self._reading = Lock()
        self._source = self._prepared(source) if isinstance(source, Graph) else source  # a file until it is read
        interface = self._open_store(source) if isinstance(source, ModelFile) else self._interface()
        self.inputs, self.outputs, state, self.metadata, signatures = interface
        self.signatures = signatures if isinstance(source, ModelFile) else ()
        self._file = source if self.signatures else None
        self._siblings: dict[str, Compiled] = {}
        self.initial_state: dict[str, Array] = {
            x.name: self.graph.initializers[x.name] if interface.has_first_values else np.empty(x.shape, x.dtype)  # type: ignore[arg-type]
            for x in state
        }
        self.first = Segment(self.store, ("", 0, False))
        self.shortcuts = Shortcuts(self.inputs, self.initial_state)
        self.expects_wrongly = False  # a plan's expectation has failed on a valid call, so all calls are now cautious

    @property
    def is_read(self) -> bool:
        """Whether the file has been parsed."""
        return isinstance(self._source, Graph)

    def _open_store(self, file: ModelFile) -> Interface:
        """Gives the interface, from the cache if it is there."""
        store = None
        if self._define:
            self._interface()  # only reading the graph tells what the definitions make of it
        if len(file.data) and isinstance(self.backend, NativeBackend) and cache.limit():
            store = Store(file, self.backend, (self.entry, self.placement, self._definitions))
        stored = store.interface() if store else None
        # The state's first values are in the file. Reading it now saves checking later that it has not changed.
        interface = stored if stored and not stored.has_first_values else self._interface()
        if store and not stored:
            store.add_interface(interface)
        self.store = store
        return interface

    def _interface(self) -> Interface:
        graph = self.graph
        state = tuple(TensorInfo(name, (x := graph.initializers[name]).dtype, x.shape) for name in graph.state)
        return Interface(tuple(graph.inputs), tuple(graph.outputs), state, graph.metadata, graph.signatures)

    def sibling(self, signature: str) -> Compiled:
        """Another entry point of the same file."""
        if self._file is None or signature not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise InputError(f"the model has no signature {signature!r}; it has {known}")
        with self._reading:
            if signature not in self._siblings:
                entry = EntryPoint(signature)
                self._siblings[signature] = Compiled(self._file, self.backend, entry, self.placement, self._define)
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
        from strida.ops.functions import check_supported
        from strida.runtime.preparation import prepared

        graph = prepared(graph, self.entry.outputs, self.entry.shapes)
        if self._define:
            graph, self._definitions = self._define(graph)
        check_supported(graph)
        return graph

    def _executor(self, cautious: bool = False, traced: bool = False) -> Executor:
        from strida.runtime.executor import Executor, Settings

        nodes = [node for part in self.graph.walk() for node in part.nodes] if self.placement else []
        pins = {n.label: pin for n in nodes if (pin := self.placement.get(n.known_as) or self.placement.get(n.op))}
        settings = Settings(self.backend, None if traced else self.store, pins, cautious)
        return Executor.of_model(self.graph, settings, traced)

    @lazy
    def executor(self) -> Executor:
        executor = self._executor()
        executor.segments[0] = self.first
        return executor

    @lazy
    def cautious_executor(self) -> Executor:
        return self._executor(cautious=True)

    @lazy
    def tracing_executor(self) -> Executor:
        """Follows all control flow on the host, so that the plans of ordinary runs carry no tracing code."""
        return self._executor(cautious=True, traced=True)

    def bind_first(self, values: dict[str, Any], run: Run) -> BoundPlan:
        return self.first.bind(values, lambda: self.executor.plan(0, values, run), run)

    def programs(self, traced: bool = False) -> list[Program]:
        """Everything compiled so far."""
        executor = self.tracing_executor if traced else self.usual_executor
        return [plan.program for plan, _ in executor.plans() if plan.program]

    @property
    def usual_executor(self) -> Executor:
        return self.cautious_executor if self.expects_wrongly else self.executor
