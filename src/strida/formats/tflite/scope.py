"""Walks the operators of a subgraph, and keeps track of what its tensors and the model's variables hold."""

from __future__ import annotations

from collections.abc import Mapping

from strida.errors import ModelError
from strida.formats.tflite.complex_numbers import rule_for
from strida.formats.tflite.model import Model, Operator, Subgraph, Tensor
from strida.formats.tflite.op import Op
from strida.formats.tflite.variables import Variables
from strida.ir.graph import Node
from strida.ir.graph_builder import GraphBuilder


class SubgraphScope:
    """One copy of a subgraph, written to `builder`. `assigned` has the latest value of each changed variable.

    The tensors in `named` have their names already.
    """

    def __init__(
        self,
        model: Model,
        subgraph: Subgraph,
        builder: GraphBuilder,
        variables: Variables,
        assigned: dict[str, str],
        named: Mapping[Tensor, str],
    ) -> None:
        self.model, self.subgraph, self.builder = model, subgraph, builder
        self.variables, self.assigned = variables, assigned
        self.values: dict[Tensor, str] = {}  # for a resource handle, the name of its variable
        self.makers: dict[Tensor, Operator] = {}
        self.names = {x: named.get(x) or builder.names.fresh(x.name or "tensor") for x in subgraph.tensors}

    def enter(self, index: int, builder: GraphBuilder, assigned: dict[str, str]) -> SubgraphScope:
        return SubgraphScope(self.model, self.model.subgraphs[index], builder, self.variables, assigned, {})

    def run(self, arguments: list[str]) -> list[str]:
        """Translates the subgraph with `arguments` as its inputs, and returns its outputs."""
        subgraph = self.subgraph
        if len(arguments) != len(subgraph.inputs):
            raise ModelError(f'subgraph "{subgraph.name}" takes {len(subgraph.inputs)} inputs, not {len(arguments)}')
        self.values.update(zip(subgraph.inputs, arguments, strict=True))
        for operator in subgraph.operators:
            self._translate(operator)
            self.makers |= dict.fromkeys(operator.outputs, operator)
        return [self.value(tensor) for tensor in subgraph.outputs]

    def value(self, tensor: Tensor) -> str:
        if tensor in self.values:
            return self.values[tensor]
        if tensor.is_variable:
            return self.read(self.variable_of(tensor), tensor)
        if tensor.data is None:
            raise ModelError(f'the tensor "{tensor.name}" has no data, and is read before anything computes it')
        self.builder.graph.initializers[self.names[tensor]] = tensor.data
        return self.names[tensor]

    def variable_of(self, tensor: Tensor) -> str:
        """The variable behind a tensor that a recurrent operator updates in place."""
        return self.variables.names[tensor]

    def read(self, variable: str, like: Tensor) -> str:
        """The variable's current value. One that was given no initial value starts as zeros shaped `like`."""
        self.variables.use(variable, like)
        return self.assigned.get(variable, variable)

    def assign(self, variable: str, value: str, like: Tensor) -> None:
        self.read(variable, like)
        # A copy, because `value` itself may yet be renamed after the tensor that it becomes.
        self.assigned[variable] = self.builder.node("Identity", value)

    def _translate(self, operator: Operator) -> None:
        nodes = self.builder.graph.nodes
        first = len(nodes)
        op = Op(operator, self, self.builder)
        result = rule_for(operator)(op)
        results = [result] if isinstance(result, str) else result
        if len(results) != len(operator.outputs):
            raise ModelError(f"{op.label} has {len(operator.outputs)} outputs where {len(results)} are expected")
        last = nodes[-1] if len(nodes) > first else None
        for tensor, value in zip(operator.outputs, results, strict=True):
            self._bind(tensor, value, last if results.count(value) == 1 else None)
        for node in nodes[first:]:  # so that a message about a node leads back to the file
            if operator.outputs and not node.name and node.outputs[0] not in (owner := self.names[op.output], ""):
                node.name = f"{owner}/{node.outputs[0]}"

    def _bind(self, tensor: Tensor, value: str, last: Node | None) -> None:
        """Gives a result its tensor's name: in place where the `last` node makes it, as nothing reads that yet."""
        if tensor in self.values:
            raise ModelError(f'the tensor "{tensor.name}" is given a value twice')
        name = self.values[tensor] = value if tensor.is_resource else self.names[tensor]
        if last and value in last.outputs:
            last.outputs[last.outputs.index(value)] = name
        elif name != value:
            self.builder.graph.nodes.append(Node("Identity", [value], [name]))
