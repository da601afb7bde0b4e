"""Scaled dot-product attention and rotary position embeddings, and the parts that their variants share.

ONNX defines both as functions, but those copy each key and value head once for every query head that uses it,
and rotate in several passes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import BOOL, FLOAT64, INT64
from strida.ir.sizes import Size
from strida.ir.tensor import Operand, Tensor, apply, as_tensor, constant
from strida.ops.library.casting import element_type
from strida.ops.library.indexing import checked_from_front
from strida.ops.registry import operator


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, heads * width] to [batch, heads, length, width]."""
    if x.rank != 3 or heads < 1 or not guards.equal(x.shape[2] % heads, 0):
        raise ModelError(f"cannot split {list(x.shape)} into {heads} heads")
    return x.reshape((*x.shape[:2], heads, guards.static(x.shape[2]) // heads)).move_axis(2, 1)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.move_axis(1, 2).reshape((batch, length, heads * width))


def per_batch(x: Tensor, batch: Size) -> Tensor:
    """One integer for each batch entry, shaped to broadcast to the scores."""
    return x.cast(INT64).reshape((batch, 1, 1, 1))


def extended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else build.concat([past, new], 2)


class Attended(NamedTuple):
    output: Tensor  # [batch, heads, queries, width]
    stages: tuple[Tensor, ...]  # the scores when scaled, capped, masked and normalised


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Sequence[Tensor] = (),
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    precise: bool = False,
) -> Attended:
    """Attention on [batch, heads, length, width], where several query heads may share one key and value head.

    A mask broadcasts to [batch, heads, queries, keys]; a boolean one says what is visible, any other is added.
    `sinks` holds a score for each head that takes its share of the softmax but has no value.
    `precise` takes the softmax in float64.
    """
    fits = q.rank == k.rank == v.rank == 4 and all(map(guards.equal, k.shape[:3], v.shape[:3]))
    if not fits or guards.equal(k.shape[1], 0) or not guards.equal(q.shape[1] % k.shape[1], 0):
        raise ModelError(f"the queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit")
    batch, heads, queries, width = q.shape
    shared, keys = k.shape[1:3]
    shape = (batch, heads, queries, keys)

    def grouped(x: Tensor) -> Tensor:
        first, (_, stride), *rest = x.region.axes
        return x.view([first, (shared, stride * (heads // shared)), (heads // shared, stride), *rest])

    scaled = build.matmul(grouped(q), k.move_axis(2, 3).unsqueeze(2))
    scaled = scaled if scale == 1 else scaled * (default_scale(width) if scale is None else scale)
    capped = apply("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    masked = functools.reduce(_masked, (grouped(mask.broadcast(shape)) for mask in masks), capped)
    scores = masked.cast(FLOAT64) if precise else masked
    if sinks is not None:
        column = sinks.cast(scores.dtype).reshape((sinks.size, 1, 1)).broadcast((*shape[:3], 1))
        scores = build.concat([scores, grouped(column)], 4)
    weights = build.softmax(scores, 4).slice(4, 0, keys).cast(v.dtype)
    output = build.matmul(weights, v.unsqueeze(2)).reshape((*shape[:3], v.shape[3]))
    return Attended(output, tuple(stage.reshape(shape) for stage in (scaled, capped, masked, weights)))


def default_scale(width: Size) -> float:
    return 1 / math.sqrt(max(guards.static(width), 1))


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return build.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask.cast(scores.dtype)


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    joined = q.rank == 3
    if joined:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = extended(past_key, k), extended(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    key_at = build.arange(keys)

    masks = [] if mask is None else [_padded_mask(mask, keys)]
    before: Operand = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        masks.append(key_at < per_batch(lengths, q.shape[0]))
        before = per_batch(lengths, q.shape[0]) - queries if past_key is None else before
    query_at = build.arange(queries).unsqueeze(1) + before
    if is_causal or right_window_size >= 0:
        masks.append(_never_folded(key_at <= (query_at if is_causal else query_at + right_window_size)))
    if left_window_size >= 0:
        masks.append(_never_folded(key_at >= query_at - left_window_size))

    precise = bool(softmax_precision) and element_type(softmax_precision) == FLOAT64
    y, stages = attend(q.widen(), k.widen(), v.widen(), masks, scale=scale, softcap=softcap, precise=precise)
    shown = stages[qk_matmul_output_mode]
    if mask is not None or lengths is not None or left_window_size >= 0:  # a query that sees nothing gives zeros
        bias = functools.reduce(_masked, masks, as_tensor(0, stages[0].dtype))
        blind = build.reduce("max", bias.unbroadcast(), [-1]).eq(-math.inf)
        y = build.where(blind, 0, y)
        shown = build.where(blind, 0, shown) if qk_matmul_output_mode == 3 else shown
    return (join_heads(y) if joined else y).cast(q.dtype), k, v, shown.cast(q.dtype)


def _never_folded(mask: Tensor) -> Tensor:
    """At fixed lengths it would become a constant, with an element for each query and key."""
    if mask.buffer.operands:
        mask.buffer.constant = False
    return mask


def _padded_mask(mask: Tensor, keys: Size) -> Tensor:
    """Keys beyond the end of a mask are hidden."""
    if not mask.rank or not guards.less(mask.shape[-1], keys):
        return mask
    mask = mask if mask.dtype == BOOL or mask.widen().dtype.kind == "f" else mask.cast(FLOAT64)
    missing = [*[0] * (mask.rank - 1), keys - mask.shape[-1]]
    return build.pad(mask, [0] * mask.rank, missing, False if mask.dtype == BOOL else -math.inf)


def rows_at(table: Tensor, positions: Tensor) -> Tensor:
    """The rows of a table that has one for each position."""
    if table.rank != 2:
        raise ModelError(f"needs a table with a row for each position, not {list(table.shape)}")
    return build.take(table, checked_from_front(positions, table.shape[0]), 0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns pairs of the leading channels of [batch, heads, length, width] by angles [batch, length, pairs]."""
    pairs, width = cos.shape[-1], x.shape[3]
    if guards.less(width, 2 * pairs):
        raise ModelError(f"cannot rotate {pairs} pairs of {width} channels")
    # With the two members of a pair on an axis of their own, each finds its partner through a flipped view.
    axis = 4 if interleaved else 3
    paired = x.slice(3, 0, 2 * pairs).reshape((*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    cos, sin = (part.broadcast((x.shape[0], x.shape[2], pairs)).unsqueeze(1).unsqueeze(axis) for part in (cos, sin))
    signs = constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    turned = (paired * cos + paired.flip(axis) * (sin * signs)).reshape((*x.shape[:3], 2 * pairs))
    return build.concat([turned, x.slice(3, 2 * pairs, width - 2 * pairs)], 3)


@operator("RotaryEmbedding", widen=True)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    if not guards.equal(2 * cos.shape[-1], rotary_embedding_dim or heads.shape[3]):
        raise ModelError(f"{cos.shape[-1]} angles do not fit {rotary_embedding_dim or heads.shape[3]} channels")
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    y = rotate(heads, cos, sin, bool(interleaved))
    return join_heads(y) if x.rank == 3 else y
