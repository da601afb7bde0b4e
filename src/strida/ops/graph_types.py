"""The types and shapes of the tensors inside a model, worked out as they are asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from strida.errors import StridaError, UnsupportedError
from strida.ir.graph import CALL_PYTHON, Graph, Node, TensorInfo
from strida.ops.context import NeedsHost
from strida.ops.inference import AbstractValue, common_shape, infer_graph, infer_node, map_sizes, open_size


class GraphTypes:
    """For one graph, inside those of `outer`. Shapes hold in all runs in which no open axis is below `shortest`.

    Each question lowers, in one piece, the nodes between it and what is known. Node by node, sizes that the model
    computes would be lost.
    """

    def __init__(self, graph: Graph, shortest: int, outer: GraphTypes | None = None) -> None:
        self.graph, self.shortest, self.outer = graph, shortest, outer
        self.makers = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs if name}
        self.declared = {info.name: info for info in graph.inputs}
        self.known = {
            name: AbstractValue(x.dtype, x.shape, None if name in graph.state else x)
            for name, x in graph.initializers.items()
        }

    def of(self, names: Sequence[str]) -> list[AbstractValue]:
        nodes, given = self._behind(names)
        found = given | self._infer(nodes, given)
        # Vectors and scalars may hold sizes, whose values a later question finds only by lowering their nodes again.
        self.known |= {name: x for name, x in found.items() if name in given or x.shape is None or len(x.shape) > 1}
        return [found[name] for name in names]

    def _behind(self, names: Sequence[str]) -> tuple[list[Node], dict[str, AbstractValue]]:
        """The nodes that lead to these tensors, and what they start from."""
        pending, indices, given = list(names), set[int](), dict[str, AbstractValue]()
        while pending:
            name = pending.pop()
            if name in self.known:
                given[name] = self.known[name]
            elif name not in self.makers:
                given[name] = self.known[name] = self._from_outside(name)
            elif self.makers[name] not in indices:
                indices.add(self.makers[name])
                pending += self.graph.nodes[self.makers[name]].reads()
        return [self.graph.nodes[index] for index in sorted(indices)], given

    def _from_outside(self, name: str) -> AbstractValue:
        if name not in self.declared and self.outer:
            return self.outer.of([name])[0]
        # In a loop's body, a name need not stand for the size that it does outside.
        return _as_declared(self.declared[name], named=self.outer is None)

    def _infer(self, nodes: Sequence[Node], given: dict[str, AbstractValue]) -> dict[str, AbstractValue]:
        if not nodes:
            return {}
        made = [name for node in nodes for name in node.outputs if name]
        reads = {name: given[name] for name in Graph(nodes=list(nodes)).captures()}
        if all(x.shape is not None for x in reads.values()):
            weights = {name: x.array for name, x in reads.items() if x.array is not None}
            fed = [name for name in reads if name not in weights]
            part = Graph(list(map(TensorInfo, fed)), list(map(TensorInfo, made)), list(nodes), weights)
            with contextlib.suppress(NeedsHost, StridaError):
                return dict(zip(made, infer_graph(part, [reads[name] for name in fed], self.shortest), strict=True))
        if len(nodes) == 1:
            return dict(zip(nodes[0].outputs, self._of_node(nodes[0], reads), strict=False))
        first = self._infer(nodes[: len(nodes) // 2], given)  # halving isolates the nodes that cannot be lowered
        return first | self._infer(nodes[len(nodes) // 2 :], given | first)

    def _of_node(self, node: Node, reads: dict[str, AbstractValue]) -> list[AbstractValue]:
        if node.op == CALL_PYTHON:
            return [_as_declared(info, named=False) for info in node.attributes["results"]]
        if not node.subgraphs():
            operands = [reads[name] if name else None for name in node.inputs]
            count = len(node.outputs)
            return infer_node(node.op, operands, node.attributes, count, self.shortest, node.domain, node.opset)
        if node.op == "If":
            pairs = zip(*map(self._results, node.subgraphs()), strict=True)
            return [AbstractValue(a.dtype, common_shape(a.shape, b.shape)) for a, b in pairs]
        results = self._results(node.attributes["body"])[node.op == "Loop" :]
        return [AbstractValue(x.dtype, None) for x in results]

    def _results(self, subgraph: Graph) -> list[AbstractValue]:
        return GraphTypes(subgraph, self.shortest, self).of([info.name for info in subgraph.outputs])


def _as_declared(info: TensorInfo, named: bool) -> AbstractValue:
    if info.dtype is None or info.kind != "tensor":
        raise UnsupportedError(f"{info.name!r} is not declared to be a tensor of some type")
    shape = map_sizes(lambda size: size if isinstance(size, int) else open_size(size if named else None), info.shape)
    return AbstractValue(info.dtype, shape)
