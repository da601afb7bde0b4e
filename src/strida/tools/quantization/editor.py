"""A copy of a graph that is being quantised, and the edits that all the steps share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from strida.ir.dtypes import FLOAT32, Array
from strida.ir.graph import Graph, Node
from strida.ir.graph_builder import Names
from strida.ir.prune import pruned
from strida.ir.rename import all_names
from strida.ir.validate import validate

_CHANNEL_SCALES_OPSET = 13


class Editor:
    """New nodes go to the end of their graph, and `finished` puts them in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = _copy(graph)
        self.names = Names(all_names(graph))
        self.opset = max([_CHANNEL_SCALES_OPSET, *graph.standard_opsets()])
        self.compressed: list[str] = []  # the weights that have become integers
        self.excluded: set[int] = set()  # the ids of the layers that stay in floats

    def add(self, into: Graph, op: str, inputs: list[str | Array], output: str, **attributes: Any) -> str:
        """Adds a node that makes the tensor `output`. An input that is an array becomes a constant."""
        names = [x if isinstance(x, str) else self.constant(into, f"{output}_constant", x) for x in inputs]
        into.nodes.append(Node(op, names, [output], attributes, opset=self.opset))
        return output

    def constant(self, into: Graph, stem: str, array: Array) -> str:
        name = self.names.fresh(stem)
        into.initializers[name] = array
        return name

    def weight(self, name: str) -> Array | None:
        """The value of a float32 constant of the main graph. State is not constant."""
        array = self.graph.initializers.get(name)
        return None if array is None or array.dtype != FLOAT32 or name in self.graph.state else array

    def readers(self) -> defaultdict[str, list[Node | None]]:
        """The nodes of the main graph that read each tensor. None stands for the caller."""
        readers: defaultdict[str, list[Node | None]] = defaultdict(list)
        for name in _results(self.graph):
            readers[name].append(None)
        for node in self.graph.nodes:
            for name in node.reads():
                readers[name].append(node)
        return readers

    def finished(self) -> Graph:
        validate(self.graph)
        return pruned(self.graph)


def is_standard(node: Node, *ops: str) -> bool:
    return not node.domain and node.op in ops


def _results(graph: Graph) -> set[str]:
    return {info.name for info in graph.outputs} | set(graph.state.values())


def _copy(graph: Graph) -> Graph:
    """Shares only the arrays with `graph`."""
    nodes = []
    for node in graph.nodes:
        attributes = {key: _copy(x) if isinstance(x, Graph) else x for key, x in node.attributes.items()}
        nodes.append(replace(node, inputs=list(node.inputs), outputs=list(node.outputs), attributes=attributes))
    return replace(graph, nodes=nodes, initializers=dict(graph.initializers))
