"""What the graph of every decoder takes and gives, and how it uses the key/value cache.

The cache is a pool of rows that all sequences share. A step is told which row holds each position of each sequence.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida import expr as E
from strida.expr import Expr
from strida.expr.assembly import graph_of
from strida.ir.dtypes import DType
from strida.ir.graph import Graph


class Step:
    def __init__(self, cache_type: DType) -> None:
        self.tokens = E.input("tokens", ("batch", "length"), "int64")
        self.positions = E.input("positions", ("batch", "length"), "int64")
        self.rows = E.input("rows", ("batch", "keys"), "int64")  # those after a sequence's end are masked
        self.wanted = E.input("wanted", ("batch", "picks"), "int64")  # the tokens whose logits are the result
        self.new_rows = E.take_along_axis(self.rows, self.positions, 1)
        self.cache_type = cache_type
        self.pools: dict[Expr, Expr] = {}  # before and after the step
        self.masks: dict[int | None, Expr] = {}

    def visible(self, window: int | None) -> Expr:
        """Which keys each query sees, as [batch, length, keys]."""
        if window not in self.masks:
            key, query = E.arange(self.rows.shape[1]), self.positions[:, :, None]
            self.masks[window] = key <= query if window is None else (key <= query) & (key > query - window)
        return self.masks[window]

    def remember(self, new: Expr) -> Expr:
        """Stores one layer's [batch, length, heads, size], and gives all it has seen as [batch, heads, keys, size]."""
        heads, size = new.shape[2:]
        pool = E.input(f"cache_{len(self.pools)}", (heads, "capacity", size), self.cache_type)
        updates = new.astype(self.cache_type).reshape(-1, heads, size).swapaxes(0, 1)
        places = E.broadcast_to(self.new_rows.reshape(1, -1, 1), updates.shape)
        self.pools[pool] = filled = E.op("ScatterElements", pool, places, updates, axis=1)
        seen: Expr = E.op("Gather", filled, self.rows, axis=1).swapaxes(0, 1).astype("float32")
        return seen

    def attend(
        self, queries: Expr, keys_and_values: Expr, scale: float, window: int | None = None, cap: float | None = None
    ) -> Expr:
        """Both are [batch, length, heads, size], with the keys' heads before the values'. The result's are joined."""
        batch, length, heads, size = queries.shape
        keys, values = E.split(self.remember(keys_and_values)[:, :, None], 2, axis=1)
        grouped = queries.reshape(batch, length, keys.shape[1], -1, size).transpose(0, 2, 3, 1, 4)
        scores = grouped @ keys.swapaxes(-1, -2) * scale
        scores = scores if cap is None else E.tanh(scores / cap) * cap
        weights = E.softmax(E.where(self.visible(window)[:, None, None], scores, -np.inf))
        return (weights @ values).transpose(0, 3, 1, 2, 4).reshape(batch, length, heads * size)

    def picked(self, x: Expr) -> Expr:
        """The wanted tokens of [batch, length, width]."""
        return E.take_along_axis(x, self.wanted[:, :, None], 1)

    def graph(self, logits: Expr) -> Graph:
        """Each pool becomes state. It starts empty, which leaves its capacity open for its owner to raise."""
        pools = {str(old.name): old for old in self.pools}
        state = {name: f"{name}_next" for name in pools}
        graph = graph_of({"logits": logits} | {state[name]: self.pools[old] for name, old in pools.items()}, {})
        empty = {name: np.empty((int(x.shape[0]), 0, int(x.shape[2])), x.dtype) for name, x in pools.items()}
        inputs = [info for info in graph.inputs if info.name not in pools]
        graph = replace(graph, inputs=inputs, outputs=graph.outputs[:1], initializers=graph.initializers | empty)
        return replace(graph, state=state, rolls_back=False)
