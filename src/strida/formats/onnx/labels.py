"""Plans hold no strings, so a classifier with named classes becomes one with numbered classes, and a lookup."""

from __future__ import annotations

from strida.ir.graph import ML, Graph, Node
from strida.ir.graph_builder import Names
from strida.ir.rename import all_names

_NUMBERED_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}


def number_classes(main: Graph) -> None:
    graphs = [graph for graph in main.walk() if any(map(_names_classes, graph.nodes))]
    names = Names(all_names(main) if graphs else set())
    for graph in graphs:
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            graph.nodes.append(node)
            if _names_classes(node):
                strings = node.attributes.pop("classlabels_strings")
                node.attributes[_NUMBERED_LABELS[node.op]] = numbers = list(range(len(strings)))
                label, node.outputs[0] = node.outputs[0], names.fresh(f"{node.outputs[0]}_number")
                table = {"cats_int64s": numbers, "cats_strings": strings}
                graph.nodes.append(Node("CategoryMapper", node.outputs[:1], [label], table, "", ML, node.opset))


def _names_classes(node: Node) -> bool:
    is_classifier = node.domain == ML and node.op in _NUMBERED_LABELS and bool(node.outputs)
    return is_classifier and bool(node.attributes.get("classlabels_strings"))
