"""Users' own operators. Each node is replaced, when the model is loaded, by the expressions that define it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from strida.errors import InputError, ModelError, StridaError, UnsupportedError
from strida.expr.assembly import graph_of
from strida.expr.expression import Expr
from strida.expr.promotion import as_expr
from strida.expr.recording import SHORTEST_AXIS, record
from strida.expr.trace import CONSTANT, INPUT, TracedOp
from strida.ir.dtypes import STRING
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ir.graph_builder import Names
from strida.ir.rename import all_names, renamed
from strida.ops.functions import check_supported
from strida.ops.graph_types import GraphTypes
from strida.ops.inference import AbstractValue


class Definitions:
    """The `operators` of `load`."""

    def __init__(self, operators: Mapping[str, Callable[..., Any]]) -> None:
        if not isinstance(operators, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in operators.items()
        ):
            raise InputError(f"operators maps names to functions, as in {{'my.domain::Scale': f}}; got {operators!r}")
        self.functions: dict[tuple[str, str], Callable[..., Any]] = {}
        for name, function in operators.items():
            domain, _, op = name.rpartition("::")
            self.functions["" if domain == "ai.onnx" else domain, op] = function

    def __call__(self, graph: Graph) -> tuple[Graph, str]:
        """The graph without these operators, and a digest of what took their place.

        The digest is of the nodes that the functions made. So it follows whatever they read, such as a closure or a
        global, which one of their code would not.
        """
        others = [node for part in graph.walk() for node in part.nodes if (node.domain, node.op) not in self.functions]
        for node in others:
            if ("", dotted := f"{node.domain}.{node.op}") in self.functions:  # as errors write a missing operator
                raise InputError(f"operators names {dotted!r}; write it as '{node.domain}::{node.op}'")
        check_supported(Graph(nodes=[replace(node, attributes={}) for node in others]))
        expansion = _Expansion(self.functions, Names(all_names(graph)))
        return expansion.expanded(graph), expansion.digest.hexdigest()


class _Expansion:
    def __init__(self, functions: Mapping[tuple[str, str], Callable[..., Any]], names: Names) -> None:
        self.functions, self.names, self.digest = functions, names, hashlib.sha256()

    def expanded(self, graph: Graph, outer: GraphTypes | None = None, owner: Node | None = None) -> Graph:
        result = replace(graph, nodes=[], initializers=dict(graph.initializers))
        types = GraphTypes(replace(graph, nodes=list(graph.nodes)), SHORTEST_AXIS, outer, owner)
        for index, node in enumerate(graph.nodes):
            if (node.domain, node.op) in self.functions:
                try:
                    self._replace(node, types, result)
                except StridaError as error:
                    raise type(error)(f"{node.label}: {error}") from error
                continue
            inner = {key: self.expanded(x, types, node) for key, x in node.attributes.items() if isinstance(x, Graph)}
            if inner:
                types.graph.nodes[index] = node = replace(node, attributes=node.attributes | inner)
            result.nodes.append(node)
        return result

    def _replace(self, node: Node, types: GraphTypes, into: Graph) -> None:
        read = list(dict.fromkeys(filter(None, node.inputs)))
        operands = {name: _stand_in(name, x) for name, x in zip(read, types.of(read), strict=True)}
        results = self._call(node, [operands.get(name) for name in node.inputs])
        types.known |= {name: x._abstract for name, x in results.items()}
        body = graph_of({name: x.named(name) if x._traced.inputs else x for name, x in results.items()}, {})
        if foreign := [info.name for info in body.inputs if info.name not in operands]:
            raise ModelError(f"its definition makes the input {foreign[0]!r}; it may read only the node's own")
        # The operands have the model's own names, so the body now reads them from around it, weights included.
        weights = {name: array for name, array in body.initializers.items() if name not in operands}
        body = renamed(replace(body, inputs=[], initializers=weights), self.names, {}, kept=results)
        for piece in _pieces(body):
            self.digest.update(piece)
        into.nodes += [replace(new, name=self.names.fresh(f"{node.known_as}/{new.op}")) for new in body.nodes]
        into.initializers |= body.initializers

    def _call(self, node: Node, operands: Sequence[Expr | None]) -> dict[str, Expr]:
        """Its results, by the names of the outputs that the node uses."""
        while operands and operands[-1] is None:
            operands = operands[:-1]
        try:
            returned = self.functions[node.domain, node.op](*operands, **node.attributes)
        except StridaError:
            raise
        except Exception as error:
            raise ModelError(f"its definition raised {type(error).__name__}: {error}") from error
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
        results = {name: x for name, x in zip(node.outputs, values, strict=False) if name and x is not None}
        if len(results) < len(list(filter(None, node.outputs))):
            raise ModelError(f"it has {len(node.outputs)} output(s), but its definition returned {returned!r}")
        return {name: as_expr(x) for name, x in results.items()}


def _stand_in(name: str, x: AbstractValue) -> Expr:
    if (kind := x.info(name).kind) != "tensor":
        raise UnsupportedError(f"expressions are tensors, but its input {name!r} is a {kind}")
    traced = TracedOp(INPUT) if x.array is None else TracedOp(CONSTANT, attributes={"value": x.array})
    return record(traced, [x])[0].named(name)


def _pieces(value: Any) -> Iterator[bytes]:
    """All that compiled code can depend on. That leaves out the names of open sizes, and functions of host steps."""
    if isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield ascii(value.tolist()).encode() if value.dtype == STRING else value.tobytes()
    elif isinstance(value, TensorInfo):
        yield ascii((value.name, value.dtype, value.shape and [isinstance(n, int) and n for n in value.shape])).encode()
    elif is_dataclass(value):
        yield from _pieces([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, dict | list | tuple):
        yield f"[{len(value)}:".encode()
        for item in value.items() if isinstance(value, dict) else value:
            yield from _pieces(item)
    else:
        yield b"function," if callable(value) else f"{value!a},".encode()
