"""Lowers a graph's nodes to primitives, resolving names through the graphs around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.ir import flow, guards
from strida.ir.build import watched
from strida.ir.dtypes import FLOAT32, STRING, Array, ValueMap
from strida.ir.graph import GRADIENT, OWN_DOMAIN, Graph, Node, TensorInfo
from strida.ir.guards import NeedsValue, static
from strida.ir.sizes import varies_in_run
from strida.ir.tensor import Tensor, constant, current_scope, placed
from strida.ops import functions
from strida.ops.blame import blaming
from strida.ops.context import Context, NeedsHost, current
from strida.ops.memo import kept_for
from strida.ops.registry import host_step_of, lowering_of
from strida.reference import Evaluator, value_of

# Operators whose results hold only elements of their first input.
_MOVES = {"ArrayFeatureExtractor", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}


class GraphAnalysis:
    """What is true of a graph in every call: which names are constant, and when each is last needed."""

    def __init__(self, graph: Graph, outer: GraphAnalysis | None = None, path: str = "") -> None:
        self.graph, self.outer, self.path = graph, outer, path
        self.graphs: tuple[Graph, ...] = (graph, *(outer.graphs if outer else ()))
        self.defined = graph.defined()
        self.weights = {name: array for name, array in graph.initializers.items() if name not in graph.state}
        self.foldable: dict[str, int] = {}  # the index of the node that makes each, from constants alone
        self.last_use: dict[str, int] = {}
        self._inner: dict[Graph, GraphAnalysis] = {}
        gradients = (x for part in graph.walk() for x in part.nodes if (x.domain, x.op) == (OWN_DOMAIN, GRADIENT))
        self.watched: set[str] = {name for node in gradients for name in node.inputs[1:]}
        self.watched |= outer.watched if outer else set()
        for index, node in enumerate(graph.nodes):
            reads, lowering = node.reads(), lowering_of(node)
            self.last_use |= dict.fromkeys(reads, index)
            is_fixed = all(map(self.is_constant, reads)) and self.watched.isdisjoint(reads)
            if lowering and not lowering.random and not node.subgraphs() and is_fixed:
                self.foldable |= {name: index for name in node.outputs if name}
        self.last_use |= {info.name: len(graph.nodes) for info in graph.outputs}

    def is_constant(self, name: str) -> bool:
        if name in self.defined:
            return name in self.weights or name in self.foldable
        return self.outer is not None and self.outer.is_constant(name)

    def is_folded(self, node: Node) -> bool:
        return any(name in self.foldable for name in node.outputs)

    def inner(self, graph: Graph, label: str) -> GraphAnalysis:
        """The analysis of a subgraph. `label` tells it from its siblings, the same way in every process."""
        if graph not in self._inner:
            self._inner[graph] = GraphAnalysis(graph, self, f"{self.path}/{label}")
        return self._inner[graph]


class Environment:
    """The tensors of one graph, by name. Constants are lowered when first read; `feed` supplies the rest."""

    def __init__(
        self, analysis: GraphAnalysis, feed: Callable[[str], Tensor], outer: Environment | None = None, caller: str = ""
    ) -> None:
        self.analysis, self.feed = analysis, feed
        self.caller = caller  # in a function's body: the model's own node, which stands for all the nodes here
        self.outer = outer or (Environment(analysis.outer, feed) if analysis.outer else None)
        self.tensors: dict[str, Tensor] = {}
        self.scope = current_scope()

    def _define(self, names: Iterable[str], tensors: Iterable[Tensor]) -> None:
        for name, x in zip(names, tensors, strict=False):
            if name in self.analysis.watched:
                with placed(scope=self.scope):
                    x = watched(x)
            self.tensors[name] = x

    def __getitem__(self, name: str) -> Tensor:
        analysis = self.analysis
        if name in self.tensors:
            return self.tensors[name]
        if name not in analysis.defined and self.outer:
            return self.outer[name]
        if name in analysis.weights:
            self._define([name], [constant(analysis.weights[name], identity=f"{analysis.path}:{name}")])
        elif name in analysis.foldable:
            self._fold(name)
        else:
            self._define([name], [self.feed(name)])
        return self.tensors[name]

    def _fold(self, name: str) -> None:
        nodes, foldable = self.analysis.graph.nodes, self.analysis.foldable
        needed, pending = set(), [name]
        while pending:
            name = pending.pop()
            if name in foldable and name not in self.tensors and foldable[name] not in needed:
                needed.add(foldable[name])
                pending += nodes[foldable[name]].inputs
        for index in sorted(needed):
            with placed(scope=None):
                try:
                    self.lower(index)
                except NeedsHost:
                    node = nodes[index]
                    arrays = run_on_host(node, [value_of(self[name]) if name else None for name in node.inputs])
                    self._define(node.outputs, map(constant, arrays))

    def lower(self, index: int) -> None:
        """Lowers one node. Raises NeedsValue or NeedsHost if the plan has to end before it."""
        node = self.analysis.graph.nodes[index]
        inputs = [self[name] if name else None for name in node.inputs]
        if any(x is not None and x.dtype == STRING for x in inputs):
            raise NeedsHost("it takes strings")
        if guards.is_cautious() and any(x is not None and varies_in_run(x.size) for x in inputs):
            raise NeedsValue("it takes a tensor whose size depends on data")

        def inline(graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
            label = next((key for key, value in node.attributes.items() if value is graph), None)
            analysis = self.analysis.inner(graph, f"{index}.{label}") if label else GraphAnalysis(graph)
            caller = self.caller or ("" if label else node.label)
            return Environment(analysis, self.feed, self if label else None, caller).call(arguments)

        current().graphs = self.analysis.graphs
        self._define(node.outputs, lower_node(node, inputs, inline, self.caller))

    def call(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Lowers the whole graph in one piece. A plan cannot end inside it, so then the host must run it."""
        graph, context = self.analysis.graph, current()
        if len(arguments) != len(graph.inputs):
            raise ModelError(f'the subgraph "{graph.name}" takes {len(graph.inputs)} inputs, not {len(arguments)}')
        self._define((info.name for info in graph.inputs), arguments)
        first, context.first = context.first, False
        try:
            for index, node in enumerate(graph.nodes):
                if not self.analysis.is_folded(node):
                    self.lower(index)
        except NeedsValue as need:
            raise NeedsHost(f"{node.label} is inside it, and {need}") from None
        finally:
            context.first = first
        return [self[info.name] for info in graph.outputs]


def lower_node(
    node: Node,
    inputs: Sequence[Tensor | None],
    inline: Callable[[Graph, Sequence[Tensor]], list[Tensor]],
    caller: str = "",
) -> list[Tensor]:
    lowering, context = lowering_of(node), current()
    if lowering is None and host_step_of(node):
        raise NeedsHost("it works on strings, sequences, maps or optionals")

    def infos() -> list[TensorInfo | None]:
        return [None if x is None else info_of(x) for x in inputs]

    around, context.inline = getattr(context, "inline", inline), inline
    try:
        with blaming(node, infos), placed(origin=caller or node.label):
            if lowering:
                return lowering(node, inputs)
            try:
                body = functions.expand(node, infos())
            except UnsupportedError:  # some of ONNX's definitions need sizes as numbers
                fixed = [None if x is None else TensorInfo("", x.dtype, tuple(map(static, x.shape))) for x in inputs]
                body = functions.expand(node, fixed)
            return inline(body, [x for x in inputs if x is not None])
    finally:
        context.inline = around


def info_of(x: Tensor) -> TensorInfo:
    return TensorInfo("", x.dtype, tuple(size if isinstance(size, int) else str(size) for size in x.shape))


def info_of_value(value: Any) -> TensorInfo | None:
    if isinstance(value, list):
        return TensorInfo("", getattr(next(iter(value), None), "dtype", FLOAT32), kind="sequence")
    if isinstance(value, ValueMap):
        return TensorInfo("", value.dtype, kind="map")
    return None if value is None else TensorInfo("", value.dtype, value.shape)


def run_on_host(node: Node, arrays: Sequence[Any]) -> list[Any]:
    """Runs one node in NumPy: by its host step if it has one, else by evaluating its lowering."""
    if step := host_step_of(node):
        with blaming(node, lambda: [info_of_value(x) for x in arrays]):
            return step(node, arrays)
    if any(name and not isinstance(x, np.ndarray) for name, x in zip(node.inputs, arrays, strict=True)):
        raise ModelError(f"{node.label}: needs tensors, but got a sequence or an empty optional")
    if node.op in _MOVES and arrays and getattr(arrays[0], "dtype", None) == STRING:
        return _moved(node, *arrays)
    return _evaluated(node, arrays)


def _moved(node: Node, strings: Array, *others: Array | None) -> list[Array]:
    """Lowering takes far longer than moving a few strings. So it moves their positions, which later calls reuse."""
    key = strings.shape, [None if x is None else (x.dtype, x.shape, x.tobytes()) for x in others]
    moved = kept_for(node, lambda: _evaluated(node, [np.arange(strings.size).reshape(strings.shape), *others]), key)
    return [strings.take(positions.ravel()).reshape(positions.shape) for positions in moved]


def _evaluated(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    with without_inputs() as measures:
        results = lower_node(node, [None if x is None else constant(x) for x in arrays], _no_subgraphs)
        return [np.array(x) for x in Evaluator({}, {}).run([*measures, *results])[len(measures) :]]


@contextmanager
def without_inputs() -> Iterator[list[Tensor]]:
    """A context for lowering constants alone. It gives their Measures."""
    with (
        guards.recording(cautious=True),
        flow.measuring() as measures,
        Context(lambda _: np.empty(0), first=True).active(),
    ):
        yield measures


def _no_subgraphs(graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    raise UnsupportedError("it cannot run on these types")
