"""Walks the operators of a subgraph, and hands each to its rule."""

from __future__ import annotations

from strida.errors import ModelError
from strida.formats.tflite.complex_numbers import rule_for
from strida.formats.tflite.model import Operator, Tensor
from strida.formats.tflite.op import Op
from strida.formats.tflite.scope import SubgraphScope
from strida.ir.graph import Node


def translate(scope: SubgraphScope, arguments: list[str]) -> list[str]:
    """Translates the subgraph with `arguments` as its inputs, and returns its outputs."""
    subgraph = scope.subgraph
    if len(arguments) != len(subgraph.inputs):
        raise ModelError(f'subgraph "{subgraph.name}" takes {len(subgraph.inputs)} inputs, not {len(arguments)}')
    scope.values.update(zip(subgraph.inputs, arguments, strict=True))
    for operator in subgraph.operators:
        _translate_operator(scope, operator)
        scope.makers |= dict.fromkeys(operator.outputs, operator)
    return [scope.value(tensor) for tensor in subgraph.outputs]


def _translate_operator(scope: SubgraphScope, operator: Operator) -> None:
    nodes = scope.builder.graph.nodes
    first = len(nodes)
    op = Op(operator, scope, scope.builder)
    result = rule_for(operator)(op)
    results = [result] if isinstance(result, str) else result
    if len(results) != len(operator.outputs):
        raise ModelError(f"{op.label} has {len(operator.outputs)} outputs where {len(results)} are expected")
    last = nodes[-1] if len(nodes) > first else None
    for tensor, value in zip(operator.outputs, results, strict=True):
        _bind(scope, tensor, value, last if results.count(value) == 1 else None)
    for node in nodes[first:]:  # so that a message about a node leads back to the file
        if operator.outputs and not node.name and node.outputs[0] not in (owner := scope.names[op.output], ""):
            node.name = f"{owner}/{node.outputs[0]}"


def _bind(scope: SubgraphScope, tensor: Tensor, value: str, last: Node | None) -> None:
    """Gives a result its tensor's name: in place where the `last` node makes it, as nothing reads that yet."""
    if tensor in scope.values:
        raise ModelError(f'the tensor "{tensor.name}" is given a value twice')
    name = scope.values[tensor] = value if tensor.is_resource else scope.names[tensor]
    if last and value in last.outputs:
        last.outputs[last.outputs.index(value)] = name
    elif name != value:
        scope.builder.graph.nodes.append(Node("Identity", [value], [name]))
