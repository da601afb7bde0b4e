"""Drops the nodes and weights that nothing needs."""

from collections.abc import Iterable
from dataclasses import replace

from strida.ir.graph import Graph


def pruned(graph: Graph, kept: Iterable[str] = ()) -> Graph:
    """A copy with only what its outputs, its state and the tensors `kept` need, in subgraphs too."""
    needed = {*kept, *(info.name for info in graph.outputs), *graph.state, *graph.state.values()}
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            if inner := {key: pruned(x) for key, x in node.attributes.items() if isinstance(x, Graph)}:
                node = replace(node, attributes=node.attributes | inner)
            needed.update(node.reads())
            nodes.append(node)
    initializers = {name: array for name, array in graph.initializers.items() if name in needed}
    return replace(graph, nodes=nodes[::-1], initializers=initializers)
