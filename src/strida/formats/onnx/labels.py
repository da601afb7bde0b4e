"""Plans hold no strings or maps. So a classifier works on the numbers of its classes, and names them last."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.ir.dtypes import STRING
from strida.ir.graph import ML, Graph, Node
from strida.ir.graph_builder import Names
from strida.ir.rename import all_names

_NUMBERED_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_PICKS = {("", "Identity"), ("", "Reshape"), ("", "Squeeze"), ("", "Gather"), (ML, "ArrayFeatureExtractor")}


def number_classes(main: Graph) -> None:
    if graphs := [graph for graph in main.walk() if any(node.domain == ML for node in graph.nodes)]:
        names = Names(all_names(main))
        for graph in graphs:
            graph.nodes = [part for node in graph.nodes for part in _numbered(node, names)]
        for info in main.outputs:
            if info.dtype == STRING:
                _look_up_last(main, info.name, names)
        read = {name for node in main.nodes for name in node.reads()}
        main.nodes.sort(key=lambda node: node.op in ("CategoryMapper", "ZipMap") and read.isdisjoint(node.outputs))


def _numbered(node: Node, names: Names) -> list[Node]:
    is_classifier = node.domain == ML and node.op in _NUMBERED_LABELS and bool(node.outputs)
    if not is_classifier or not isinstance(strings := node.attributes.get("classlabels_strings"), list) or not strings:
        return [node]
    del node.attributes["classlabels_strings"]
    node.attributes[_NUMBERED_LABELS[node.op]] = list(range(len(strings)))
    label, node.outputs[0] = node.outputs[0], names.fresh(f"{node.outputs[0]}_number")
    return [node, _lookup(node.outputs[0], label, strings)]


def _lookup(number: str, label: str, strings: list[str]) -> Node:
    table = {"cats_int64s": list(range(len(strings))), "cats_strings": strings}
    return Node("CategoryMapper", [number], [label], table, domain=ML, opset=1)


def class_names(node: Node) -> list[str] | None:
    """The strings that a node gives for 0, 1 and so on, if that is what it does."""
    strings = node.attributes.get("cats_strings") if (node.domain, node.op) == (ML, "CategoryMapper") else None
    is_list = isinstance(strings, list) and node.attributes.get("cats_int64s") == list(range(len(strings)))
    return strings if is_list and len(node.inputs) == 1 else None


def _look_up_last(graph: Graph, label: str, names: Names) -> None:
    """If the label is only picked from a list of strings, the same nodes pick its number instead."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    chain, source = list[Node](), label
    while (node := makers.pop(source, None)) and (node.domain, node.op) in _PICKS and node.inputs:
        chain.append(node)
        source = node.inputs[0]
    table = graph.initializers.get(source)
    if chain and node and (strings := class_names(node)) and "default_string" not in node.attributes:
        number = node.inputs[0]
    elif chain and table is not None and table.dtype == STRING and source not in graph.state:
        strings, number = table.ravel().tolist(), names.fresh(f"{source}_numbers")
        graph.initializers[number] = np.arange(table.size, dtype=np.int64).reshape(table.shape)
    else:
        return
    copies = []
    for step in reversed(chain):
        inputs, number = [number, *step.inputs[1:]], names.fresh(f"{step.known_as}_number")
        copies.append(replace(step, inputs=inputs, outputs=[number], name=""))
    place = next(place for place, each in enumerate(graph.nodes) if each is chain[0])
    graph.nodes[place : place + 1] = [*copies, _lookup(number, label, strings)]
