"""Finds the values for which a scalar and a vector of one element give the same results.

Some exporters write a flag or a counter as either, so that its rank depends on the path taken.
"""

from __future__ import annotations

from collections.abc import Sequence

from strida.ir.graph import Graph, Node

_ELEMENTWISE = {"Identity", "Cast", "Neg", "Abs", "Add", "Sub", "Mul", "Div", "Min", "Max", "Where"}
_ELEMENTWISE |= {"Not", "And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def ignores_rank(name: str, graphs: Sequence[Graph]) -> bool:
    """Whether all that reads a scalar only tests it or broadcasts it. `graphs` is its graph, then those around it."""
    affected = {name} - {""}
    for node in graphs[0].nodes:
        captures = ((x, graph) for graph in node.subgraphs() for x in affected.intersection(graph.captures()))
        if not all(ignores_rank(x, [graph, *graphs]) for x, graph in captures):
            return False
        if affected.isdisjoint(node.inputs) or node.op == "If":
            continue
        if not _is_elementwise(node):
            return False
        if not any(_is_weight_with_axes(x, graphs) for x in node.inputs):
            affected.update(node.outputs)
    return affected.isdisjoint(info.name for info in graphs[0].outputs)


def _is_elementwise(node: Node) -> bool:
    return node.op in _ELEMENTWISE and not node.domain and "broadcast" not in node.attributes  # as before opset 7


def _is_weight_with_axes(name: str, graphs: Sequence[Graph]) -> bool:
    graph = next((graph for graph in graphs if name in graph.defined()), Graph())
    return name in graph.initializers and name not in graph.state and graph.initializers[name].ndim > 0
