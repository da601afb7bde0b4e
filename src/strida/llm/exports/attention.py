"""Finds the attention that reads a layer's past, and works out its scale, its cap and its window."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from strida.ir.dtypes import FLOAT32, Array
from strida.ir.graph import Node
from strida.ir.sizes import hint
from strida.llm.exports.decoder import BATCH, POSITIONS, ExportedDecoder, Probe
from strida.ops.registry import MICROSOFT

GROUPED = MICROSOFT, "GroupQueryAttention"
_MULTI_HEAD, _STANDARD = (MICROSOFT, "MultiHeadAttention"), ("", "Attention")
# For each fused operator: the places of its past keys, of its mask, and of the inputs that cannot be rewritten.
_FUSED = {
    GROUPED: (3, 10, (12, 13, 16)),
    _MULTI_HEAD: (6, 5, (3, 8, 9)),
    _STANDARD: (4, 3, (6,)),
}
_COPIES = ("Cast", "Expand", "Identity", "Reshape", "Tile", "Transpose", "Unsqueeze")
_HIDING = -1e3  # a mask that adds this or less hides a key


@dataclass
class Attention:
    """Tensors by name. Those with three axes are [batch, length, width], the others [batch, heads, length, size]."""

    past: tuple[str, str]
    last: Node  # it gives the result
    queries: str
    keys: str  # the new ones, or none if they are packed with the queries
    values: str
    scores: list[tuple[Node, int]] = field(default_factory=list)  # what else is done to them, and at which input
    is_spelled_out: bool = False  # at least in part, so it must be checked

    @property
    def result(self) -> str:
        return self.last.outputs[0]

    @property
    def kind(self) -> tuple[str, str]:
        return self.last.domain, self.last.op

    def operand(self, place: int) -> str:
        return self.last.inputs[place] if place < len(self.last.inputs) else ""


def find(decoder: ExportedDecoder, past: tuple[str, str]) -> Attention:
    def refuse(node: Node) -> NoReturn:
        decoder.refuse(f'{node.label} works on "{past[0]}" or its values, and is no part of a known form of attention')

    def reader(name: str) -> Node:
        """Some exports put zeros in place of the NaNs of a query that sees nothing. Here, each sees itself."""
        nodes = [x for x in decoder.readers[name] if x.op != "IsNaN" and not _is_unused_copy(decoder, x)]
        if len(nodes) != 1:
            decoder.refuse(f'"{name}" is read by {len(nodes)} nodes, and attention is known only with one')
        return nodes[0]

    def follow(name: str, ops: tuple[str, ...], path: list[tuple[Node, int]]) -> tuple[Node, int]:
        while True:
            if name not in (node := reader(name)).inputs:
                refuse(node)
            if node.op not in (*_COPIES, *ops):
                return node, node.inputs.index(name)
            path.append((node, node.inputs.index(name)))
            name = node.outputs[0]

    joins = [reader(name) for name in past]
    if fused := _FUSED.get((joins[0].domain, joins[0].op)):
        if tuple(joins[0].inputs[fused[0] : fused[0] + 2]) != past:
            refuse(joins[0])
        return Attention(past, joins[0], joins[0].inputs[0], joins[0].inputs[1], joins[0].inputs[2])
    for name, join in zip(past, joins, strict=True):
        if join.op != "Concat" or join.inputs[:-1] != [name] or join.attributes.get("axis") not in (2, -2):
            refuse(join)
    scores: list[tuple[Node, int]] = []
    first, key_place = follow(joins[0].outputs[0], ("Mul", "Div"), scores)
    last, _ = follow(joins[1].outputs[0], (), [])
    if first is not last or (first.domain, first.op) not in (_MULTI_HEAD, _STANDARD):
        if first.op != "MatMul" or key_place != 1:
            refuse(first)
        softmax, _ = follow(first.outputs[0], ("Add", "Div", "Mul", "Tanh", "Where"), scores)
        if softmax.op != "Softmax":
            refuse(softmax)
        if (end := follow(softmax.outputs[0], ("Where",), [])[0]) is not last or last.op != "MatMul":
            refuse(end)
    for node, _ in scores:
        if node.op not in _COPIES and sum(name in decoder.data for name in node.inputs) > 1:
            refuse(node)
    return Attention(past, last, first.inputs[0], joins[0].inputs[1], joins[1].inputs[1], scores, True)


def _is_unused_copy(decoder: ExportedDecoder, node: Node) -> bool:
    return node.op == "Identity" and all(_is_unused_copy(decoder, x) for x in decoder.readers[node.outputs[0]])


def scoring(attention: Attention, far: Probe) -> tuple[float, int | None, float | None]:
    """The scale, the window and the cap. `far` is at the end of the context, where any window shows."""
    decoder, given, label = far.decoder, attention.last.attributes, attention.last.label
    scale, window, cap, masks = 1.0, None, None, list[Array]()
    if fused := _FUSED.get(attention.kind):
        _check_fused(attention, decoder)
        scale, cap = given.get("scale") or decoder.past[attention.past[0]][1] ** -0.5, given.get("softcap") or None
        window = max(given.get("local_window_size", 0), given.get("left_window_size", -1) + 1) or None
        masks += [far[name]] if (name := attention.operand(fused[1])) else []
    for node, place in attention.scores:
        if node.op == "Tanh" and cap is None:
            cap = 1.0
        elif node.op in ("Mul", "Div") and (factors := np.unique(far[node.inputs[1 - place]])).size == 1:
            factor = float(factors[0]) if node.op == "Mul" else 1 / float(factors[0])
            scale, cap = scale * factor, cap and cap * factor
        elif node.op == "Add":
            masks.append(far[node.inputs[1 - place]])
        elif node.op == "Where":
            masks.append(np.where(far[node.inputs[0]] == (place == 1), 0, far[node.inputs[3 - place]].astype(FLOAT32)))
        elif node.op not in _COPIES:
            decoder.refuse(f"{node.label} does more to attention's scores than to scale, cap or mask them")
    visible = np.ones(far.length + 1, bool)
    for mask in masks:
        shown = mask if mask.dtype == bool else mask == 0
        if not (mask.dtype == bool or (shown | (mask <= _HIDING)).all()):
            decoder.refuse(f"{label} has a bias on its scores, as with ALiBi")
        visible = visible & shown
    count = int(visible.sum(-1).max())
    if not count or (visible != (np.arange(far.length + 1) > far.length - count)).any():
        decoder.refuse(f"the mask of {label} is neither causal nor a sliding window")
    count = min(count, window or count)
    return scale, count if count <= far.length else None, cap


def _check_fused(attention: Attention, decoder: ExportedDecoder) -> None:
    node, given = attention.last, attention.last.attributes
    if extra := next(filter(None, map(attention.operand, _FUSED[attention.kind][2])), None):
        decoder.refuse(f'{node.label} takes "{extra}", which is not supported here')
    if attention.kind == GROUPED and attention.operand(9) not in ("", POSITIONS):
        decoder.refuse(f"{node.label} has positions other than {POSITIONS}")
    if not given.get("causal", 1):
        decoder.refuse(f"{node.label} is not causal")


def check(attention: Attention, near: Probe, scale: float, window: int | None, cap: float | None) -> None:
    """Holds the nodes against the formula on random operands, which shows how they arrange and share the heads."""
    heads, size = near.decoder.past[attention.past[0]]

    def with_heads(name: str) -> Array:
        return near[name].astype(FLOAT32).reshape(BATCH, heads, -1, size)

    queries, got = with_heads(attention.queries), near[attention.result].astype(FLOAT32)
    keys, values = (
        np.concatenate([with_heads(old), with_heads(new)], 2)[:, :, -(window or 0) :]
        for old, new in zip(attention.past, (attention.keys, attention.values), strict=True)
    )
    scores = queries @ keys.swapaxes(2, 3) * scale
    scores = scores if cap is None else np.tanh(scores / cap) * cap
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = weights / weights.sum(-1, keepdims=True) @ values
    shape = tuple(map(hint, near.tensors[attention.queries].shape))
    is_plain = shape in ((BATCH, 1, want.size // BATCH), (BATCH, want.size // BATCH // size, 1, size))
    # Loose enough for bfloat16. Another arrangement would be wrong altogether.
    if not (is_plain and got.shape == shape and np.allclose(got.reshape(want.shape), want, atol=0.1)):
        near.decoder.refuse(f"{attention.last.label} does not give the attention of heads in their usual order")
