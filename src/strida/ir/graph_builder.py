"""A convenient way to write model graphs, for the format translators and `strida.expr`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strida.ir.dtypes import Array
from strida.ir.graph import Graph, Node


class Names:
    """Hands out names that are unique across a graph and its subgraphs."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while not name or name in self._taken:
            self._tries[stem] = self._tries.get(stem, 0) + 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


class GraphBuilder:
    """Appends nodes to `graph`. An input is a tensor's name, an array (made a constant) or None (omitted)."""

    def __init__(self, name: str = "main", names: Names | None = None) -> None:
        self.graph = Graph(name=name)
        self.names = names or Names()

    def subgraph(self, name: str) -> GraphBuilder:
        return GraphBuilder(name, self.names)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, name: str = "constant") -> str:
        name = self.names.fresh(name)
        self.graph.initializers[name] = np.asarray(value, dtype)
        return name

    def node(self, op: str, *inputs: str | Array | None, **attributes: Any) -> str:
        """Adds an operator with one output, and returns that output's name."""
        return self.multi(op, 1, *inputs, **attributes)[0]

    def multi(self, op: str, count: int, *inputs: str | Array | None, domain: str = "", **attributes: Any) -> list[str]:
        """Adds an operator with `count` outputs. Attributes that are None are left out."""
        names = [self._name_of(x) for x in inputs]
        outputs = [self.names.fresh(op) for _ in range(count)]
        node = Node(op, names, outputs, {key: value for key, value in attributes.items() if value is not None})
        if domain:
            node.domain, node.opset = domain, 1
        self.graph.nodes.append(node)
        return outputs

    def _name_of(self, operand: str | Array | None) -> str:
        if operand is None:
            return ""
        return operand if isinstance(operand, str) else self.constant(operand)
