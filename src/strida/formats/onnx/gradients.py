"""Converts between ONNX's Gradient, which names its tensors in attributes, and Strida's, which takes them as inputs."""

from __future__ import annotations

from collections.abc import Iterator

from strida.errors import ModelError
from strida.ir.graph import GRADIENT, OWN_DOMAIN, TRAINING, Graph, Node, TensorInfo
from strida.ir.graph_builder import Names
from strida.ir.prune import pruned
from strida.ir.rename import all_names, inline


def read_gradients(main: Graph) -> None:
    for graph in list(main.walk()):
        if any((node.domain, node.op) == (TRAINING, GRADIENT) for node in graph.nodes):
            nodes, graph.nodes, names = graph.nodes, [], Names(all_names(main) | graph.defined())
            for node in nodes:
                is_gradient = (node.domain, node.op) == (TRAINING, GRADIENT)
                graph.nodes.append(_own_form(node, graph, nodes, names) if is_gradient else node)


def _own_form(node: Node, graph: Graph, nodes: list[Node], names: Names) -> Node:
    """ONNX holds the xs and zs independent, and may give them other values. Then y is computed again from those."""
    xs, y = list(node.attributes.get("xs", ())), node.attributes.get("y")
    starts = [*xs, *node.attributes.get("zs", ())]
    if not xs or not isinstance(y, str) or len(starts) != len(node.inputs) or len(node.outputs) > len(xs):
        raise ModelError(f"{node.label}: needs y, an input for each of its xs and zs, and an output for each x")
    rest = [each for each in nodes if each is not node and set(starts).isdisjoint(each.outputs)]
    if starts != node.inputs or (len(starts) > 1 and len(rest) < len(nodes) - 1):
        part = pruned(Graph(list(map(TensorInfo, starts)), [TensorInfo(y)], rest))
        first = len(graph.nodes)
        (y,) = inline(part, node.inputs, graph, names)
        xs = [copy.outputs[0] for copy in graph.nodes[first : first + len(xs)]]
    wanted = {output: x for output, x in zip(node.outputs, xs, strict=False) if output}
    return Node(GRADIENT, [y, *wanted.values()], list(wanted), {}, node.name, OWN_DOMAIN, 1)


def standard_gradients(node: Node, graph: Graph) -> Iterator[Node]:
    """An x that is computed gets a node of its own, as it may depend on another."""
    y, *xs = node.inputs
    is_computed = any(not set(xs).isdisjoint(each.outputs) for each in graph.nodes) or len(set(xs)) < len(xs)
    pairs = list(zip(xs, node.outputs, strict=True))
    for together in [[pair] for pair in pairs] if is_computed else [pairs]:
        own, outputs = map(list, zip(*together, strict=True))
        part = pruned(Graph([], [TensorInfo(y)], [each for each in graph.nodes if set(own).isdisjoint(each.outputs)]))
        others = [name for name in part.captures() if name not in own and name not in graph.initializers]
        attributes = {"xs": own, "y": y} | ({"zs": others} if others else {})
        yield Node(GRADIENT, [*own, *others], outputs, attributes, "", TRAINING, 1)
