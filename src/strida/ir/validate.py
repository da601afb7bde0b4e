"""The checks on a graph's structure that come before anything is lowered."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from strida.errors import LimitError, ModelError
from strida.ir.graph import Graph
from strida.limits import MAX_NESTING, MAX_NODES, MAX_RANK

_SUBGRAPHS = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",), "While": ("cond", "body")}


def validate(graph: Graph, outer: tuple[set[str], ...] = ()) -> None:
    """Checks names and limits, and puts nodes that are out of order into an order in which they can run.

    `outer` has the names of each graph around this one. Merging them for every subgraph would take quadratic time.
    """
    if len(outer) > MAX_NESTING:
        raise LimitError(f"subgraphs may be nested at most {MAX_NESTING} deep")
    if len(graph.nodes) > MAX_NODES:
        raise LimitError(f"a graph may have at most {MAX_NODES:,} nodes, and this one has {len(graph.nodes):,}")
    ranks = [array.ndim for array in graph.initializers.values()] + [len(info.shape or ()) for info in graph.inputs]
    if max(ranks, default=0) > MAX_RANK:
        raise LimitError(f"tensors may have at most {MAX_RANK} axes")
    given = {info.name for info in graph.inputs} | set(graph.initializers)
    makers: dict[str, int] = {}
    for index, node in enumerate(graph.nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ModelError(f'{node.label}: the tensor "{name}" is defined twice')
            makers[name] = index
    scopes = (given.union(makers), *outer)

    def undefined(names: Iterable[str]) -> list[str]:
        return [name for name in names if not any(name in scope for scope in scopes)]

    for node in graph.nodes:
        for key in _SUBGRAPHS.get(node.op, ()):
            if not isinstance(node.attributes.get(key), Graph):
                raise ModelError(f'{node.label}: it needs a graph as its attribute "{key}"')
        for subgraph in node.subgraphs():
            validate(subgraph, scopes)
        if missing := undefined(filter(None, node.inputs)):
            raise ModelError(f'{node.label}: nothing defines its input "{missing[0]}"')
    if missing := undefined([*(info.name for info in graph.outputs), *graph.state.values()]):
        raise ModelError(f'nothing defines the output "{missing[0]}"')
    if missing := [name for name in graph.state if name not in graph.initializers]:
        raise ModelError(f'the state "{missing[0]}" has no initial value')
    _sort(graph, makers)


def _sort(graph: Graph, makers: dict[str, int]) -> None:
    waiting = [{makers[name] for name in node.reads() if name in makers} for node in graph.nodes]
    readers: list[list[int]] = [[] for _ in graph.nodes]
    for index, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(index)
    ready = [index for index, sources in enumerate(waiting) if not sources]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader].discard(order[-1])
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(graph.nodes):
        stuck = next(node for node, sources in zip(graph.nodes, waiting, strict=True) if sources)
        raise ModelError(f"{stuck.label}: its inputs depend on a cycle of nodes")
    graph.nodes = [graph.nodes[index] for index in order]
