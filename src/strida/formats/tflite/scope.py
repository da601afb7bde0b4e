"""Keeps track of what a subgraph's tensors and the model's variables hold."""

from __future__ import annotations

from collections.abc import Mapping

from strida.errors import ModelError
from strida.formats.tflite.model import Model, Operator, Subgraph, Tensor
from strida.formats.tflite.variables import Variables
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
