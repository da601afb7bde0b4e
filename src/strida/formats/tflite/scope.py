"""Walks the operators of a subgraph, and keeps track of what its tensors and the model's variables hold."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from strida.errors import ModelError
from strida.formats.tflite.model import Model, Operator, Subgraph, Tensor
from strida.formats.tflite.op import Op
from strida.formats.tflite.rules import RULES
from strida.ir.dtypes import Array
from strida.ir.graph import Node
from strida.ir.graph_builder import GraphBuilder


@dataclass
class Variables:
    """Everything that lasts from run to run. Each variable is an initializer of the main graph."""

    main: GraphBuilder
    names: dict[Hashable, str] = field(default_factory=dict)

    def declare(self, key: Hashable, stem: str) -> str:
        if key not in self.names:
            self.names[key] = self.main.names.fresh(stem or "variable")
        return self.names[key]

    @property
    def initial(self) -> dict[str, Array]:
        return self.main.graph.initializers


class Scope:
    """One copy of a subgraph, written to `builder`. `assigned` has the latest value of each changed variable."""

    def __init__(
        self, model: Model, subgraph: Subgraph, builder: GraphBuilder, variables: Variables, assigned: dict[str, str]
    ) -> None:
        self.model, self.subgraph, self.builder = model, subgraph, builder
        self.variables, self.assigned = variables, assigned
        self.values: dict[Tensor, str] = {}  # for a resource handle, the name of its variable
        self.makers: dict[Tensor, Operator] = {}
        # Inputs and outputs choose first, so that they keep their names where other tensors repeat them.
        tensors = dict.fromkeys(subgraph.inputs + subgraph.outputs + subgraph.tensors)
        self.names = {tensor: builder.names.fresh(tensor.name or "tensor") for tensor in tensors}

    def enter(self, index: int, builder: GraphBuilder, assigned: dict[str, str]) -> Scope:
        return Scope(self.model, self.model.subgraphs[index], builder, self.variables, assigned)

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
        return self.variables.names.setdefault(tensor, self.names[tensor])

    def read(self, variable: str, like: Tensor) -> str:
        """The variable's current value. One that was given no initial value starts as zeros shaped `like`."""
        if variable not in self.variables.initial:
            like.check_fits_in_memory()
            given = like.data if like.is_variable else None
            self.variables.initial[variable] = np.full(like.default_shape, like.zero) if given is None else given
        return self.assigned.get(variable, variable)

    def assign(self, variable: str, value: str, like: Tensor) -> None:
        self.read(variable, like)
        # A copy, because `value` itself may yet be renamed after the tensor that it becomes.
        self.assigned[variable] = self.builder.node("Identity", value)

    def _translate(self, operator: Operator) -> None:
        nodes = self.builder.graph.nodes
        first = len(nodes)
        op = Op(operator, self, self.builder)
        result = RULES[operator.name](op)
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
