"""The types and shapes of the tensors inside a model, worked out as they are asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from strida.errors import StridaError, UnsupportedError
from strida.ir.dtypes import BOOL, INT64
from strida.ir.graph import CALL_PYTHON, Graph, Node, TensorInfo
from strida.ops.context import NeedsHost
from strida.ops.functions import declared_outputs
from strida.ops.inference import AbstractValue, common_shape, infer_graph, infer_node, map_sizes, open_size

_MAKE_CONTAINERS = "Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence"


class _Container(AbstractValue):
    """A sequence, optional or map. Nothing lowers it, so what ONNX's definitions declare is all that is known."""

    declared: TensorInfo

    def info(self, name: str) -> TensorInfo:
        return replace(self.declared, name=name)


class GraphTypes:
    """For one graph, which may be a subgraph of the node `owner` in that of `outer`.

    Shapes hold in all runs in which no open axis is below `shortest`. Each question lowers, in one piece, the nodes
    between it and what is known. Node by node, sizes that the model computes would be lost.
    """

    def __init__(self, graph: Graph, shortest: int, outer: GraphTypes | None = None, owner: Node | None = None) -> None:
        self.graph, self.shortest, self.outer, self.owner = graph, shortest, outer, owner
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
        if self.declared[name].dtype is None and self.outer and self.owner:  # a body need not declare its types
            place = list(self.declared).index(name)
            if self.owner.op == "Loop" and place < 2:
                return AbstractValue((INT64, BOOL)[place], ())
            return _of_any_shape(self.outer.of([self.owner.inputs[place]])[0])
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
            if node.op in _MAKE_CONTAINERS or any(isinstance(x, _Container) for x in operands):
                infos = declared_outputs(node, [x and x.info("") for x in operands], {})
                return [_as_declared(infos[name], named=False) for name in node.outputs]
            count = len(node.outputs)
            return infer_node(node.op, operands, node.attributes, count, self.shortest, node.domain, node.opset)
        results = [GraphTypes(part, self.shortest, self, node)._results() for part in node.subgraphs()]
        if node.op == "If":
            pairs = zip(*results, strict=True)
            return [
                _of_any_shape(a) if a.shape is None else AbstractValue(a.dtype, common_shape(a.shape, b.shape))
                for a, b in pairs
            ]
        if node.op == "SequenceMap":
            return [_as_declared(TensorInfo("", x.dtype, kind="sequence"), named=False) for x in results[0]]
        return list(map(_of_any_shape, results[0][node.op == "Loop" :]))

    def _results(self) -> list[AbstractValue]:
        return self.of([info.name for info in self.graph.outputs])


def _of_any_shape(x: AbstractValue) -> AbstractValue:
    return _as_declared(replace(x.info(""), shape=None), named=False)


def _as_declared(info: TensorInfo, named: bool) -> AbstractValue:
    if info.dtype is None:
        raise UnsupportedError(f"the type of {info.name!r} is not declared")
    if info.kind != "tensor":
        container = _Container(info.dtype, None)
        container.declared = info
        return container
    shape = map_sizes(lambda size: size if isinstance(size, int) else open_size(size if named else None), info.shape)
    return AbstractValue(info.dtype, shape)
