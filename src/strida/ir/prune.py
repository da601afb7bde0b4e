"""Drops the nodes and weights that nothing needs."""

from collections.abc import Iterable
from dataclasses import replace

from strida.ir.graph import Graph


def pruned(graph: Graph, kept: Iterable[str] = ()) -> Graph:
    """A copy with only what its outputs, its state and the tensors `kept` need. Subgraphs are left as they are."""
    needed = {*kept, *(info.name for info in graph.outputs), *graph.state, *graph.state.values()}
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            nodes.append(node)
    initializers = {name: array for name, array in graph.initializers.items() if name in needed}
    return replace(graph, nodes=nodes[::-1], initializers=initializers)


def prune_throughout(main: Graph, kept: Iterable[str] = ()) -> None:
    """Prunes `main` and its subgraphs in place: the innermost first, since they may then capture less."""
    for graph in reversed(list(main.walk())):
        lean = pruned(graph, kept if graph is main else ())
        graph.nodes, graph.initializers = lean.nodes, lean.initializers
