"""The attention operators of onnxruntime's domain, which its optimiser and model builder write."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError, UnsupportedError
from strida.ir import build, guards
from strida.ir.dtypes import INT64
from strida.ir.graph import Node
from strida.ir.sizes import Size, total
from strida.ir.tensor import Tensor, apply, as_tensor
from strida.ops.known import known_size
from strida.ops.library.indexing import checked_from_front
from strida.ops.library.layers.attention import attend, extended, join_heads, per_batch, rotate, rows_at, split_heads
from strida.ops.library.layers.normalization import rms_normalization
from strida.ops.library.microsoft.quantized import matmul_integer_to_float
from strida.ops.registry import MICROSOFT, operator

_PADDING_PENALTY = -10000.0


def _refuse(**features: object) -> None:
    """Each value is an optional input, or an attribute that is off when 0."""
    for name, value in features.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"{name} is not supported")


def _cut(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    """The queries, keys and values that lie side by side along the last axis."""
    if len(widths) != 3 or not guards.equal(total(widths), x.shape[-1]) or any(guards.less(w, 0) for w in widths):
        raise ModelError(f"cannot cut {list(x.shape)} into queries, keys and values of widths {list(widths)}")
    return [x.slice(-1, total(widths[:part]), widths[part]) for part in range(3)]


@operator("RotaryEmbedding", domain=MICROSOFT, widen=True)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    heads = split_heads(x, num_heads or guards.static(x.shape[2] // (2 * cos.shape[1]))) if x.rank == 3 else x
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if not guards.at_most(pairs, guards.smaller(cos.shape[1], sin.shape[1])):
        raise ModelError(f"{cos.shape[1]} angles are too few for {pairs} pairs of channels")
    if positions.rank < 2:  # only the first position is given
        positions = positions.cast(INT64).reshape(()) + build.arange(heads.shape[2])
    cos, sin = (rows_at(table.slice(1, 0, pairs), positions) for table in (cos, sin))
    y = rotate(heads, cos, sin, bool(interleaved))
    return join_heads(y) if x.rank == 3 else y


def _visible_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """Reads a padding mask: flags for each key, the ends of the valid keys, or those ends and then their starts."""
    if mask.rank in (2, 3):
        return (mask.unsqueeze(1) if mask.rank == 2 else mask).unsqueeze(1) > 0
    if mask.rank != 1 or not any(guards.equal(mask.size, size) for size in (batch, 2 * batch)):
        raise UnsupportedError(f"a padding mask of shape {list(mask.shape)} is not supported")
    visible = build.arange(keys) < per_batch(mask.slice(0, 0, batch), batch)
    if guards.equal(mask.size, batch):
        return visible
    return visible & (build.arange(keys) >= per_batch(mask.slice(0, batch, batch), batch))


def _masks(
    q: Tensor, k: Tensor, past: Size, padding: Tensor | None, bias: Tensor | None, causal: int, penalty: float
) -> list[Tensor]:
    """Padding lowers a score by a finite `penalty`, so a query that sees nothing else still gets an answer."""
    queries, keys = q.shape[2], k.shape[2]
    masks = [] if bias is None else [bias]
    if padding is not None:
        masks.append(build.where(_visible_keys(padding, q.shape[0], keys), as_tensor(0, q.dtype), penalty))
    if causal and not guards.equal(queries, 1):
        masks.append(build.arange(keys) <= build.arange(queries, past).unsqueeze(1))
    return masks


@operator("MultiHeadAttention", domain=MICROSOFT, widen=True)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _PADDING_PENALTY,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    projected = k is None or k.rank != 4  # keys that already have heads are a cache, and include their bias
    parts = [part for x in (q, k, v) if x is not None for part in _with_heads(x, num_heads)]
    if bias is not None:
        shifts = _cut(bias, [num_heads * part.shape[3] for part in parts])
        for index in range(3 if projected else 1):
            parts[index] += shifts[index].reshape((num_heads, 1, parts[index].shape[3]))
    q, k, v = parts
    k, v = extended(past_key, k), extended(past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    masks = _masks(q, k, past, padding, attention_bias, unidirectional, mask_filter_value)
    y, stages = attend(q, k, v, masks, scale=scale or None)
    return join_heads(y), k, v, stages[2]


def _with_heads(x: Tensor, heads: int) -> list[Tensor]:
    """The tensors [batch, heads, length, width] in `x`. [batch, length, heads, n, width] packs n of them."""
    if x.rank == 5:
        return [x.select(3, part).move_axis(2, 1) for part in range(guards.static(x.shape[3]))]
    return [x if x.rank == 4 else split_heads(x, heads)]


def _self_attention(
    packed: Tensor, padding: Tensor | None, past: Tensor | None, attention_bias: Tensor | None, node: Node
) -> tuple[Tensor, ...]:
    given = node.attributes
    _refuse(do_rotary=given.get("do_rotary"), past_present_share_buffer=given.get("past_present_share_buffer"))
    widths = given.get("qkv_hidden_sizes") or [packed.shape[-1] // 3] * 3
    q, k, v = (split_heads(x, given["num_heads"]) for x in _cut(packed, widths))
    if past is not None:
        if past.rank != 5 or not guards.equal(past.shape[0], 2):
            raise ModelError(f"the past must be [2, batch, heads, length, width], not {list(past.shape)}")
        k, v = extended(past.select(0, 0), k), extended(past.select(0, 1), v)
    causal, penalty = given.get("unidirectional", 0), given.get("mask_filter_value", _PADDING_PENALTY)
    masks = _masks(q, k, k.shape[2] - q.shape[2], padding, attention_bias, causal, penalty)
    y = join_heads(attend(q, k, v, masks, scale=given.get("scale") or None).output)
    return (y, build.concat([k.unsqueeze(0), v.unsqueeze(0)], 0)) if k.shape == v.shape else (y,)


# `_self_attention` reads these from the node.
_SELF_ATTENTION_ATTRIBUTES = (
    "do_rotary", "mask_filter_value", "num_heads", "past_present_share_buffer", "qkv_hidden_sizes", "scale",
    "unidirectional",
)  # fmt: skip


@operator("Attention", domain=MICROSOFT, widen=True, ignored=[*_SELF_ATTENTION_ATTRIBUTES, "rotary_embedding_dim"])
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    node: Node,
) -> tuple[Tensor, ...]:
    _refuse(past_sequence_length=past_sequence_length)
    packed = build.matmul(x, weights)
    return _self_attention(packed if bias is None else packed + bias, padding, past, attention_bias, node)


@operator("QAttention", domain=MICROSOFT, ignored=_SELF_ATTENTION_ATTRIBUTES)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    node: Node,
) -> tuple[Tensor, ...]:
    packed = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(packed, padding, past, None, node)


@operator("GroupQueryAttention", domain=MICROSOFT, widen=True, ignored=["kv_cache_bit_width"])
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    """Each batch entry has `seqlens_k + 1` tokens after this step, at the front of its cache. That count is data."""
    _refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE", k_scale=k_scale, v_scale=v_scale)
    _refuse(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    if k is None or v is None:
        width = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = _cut(q, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    batch, _, queries, _ = q.shape
    if not guards.equal(k.shape[2], queries):
        raise UnsupportedError(f"needs a new key for each of the {queries} queries, not {k.shape[2]} keys")
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_normalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    keys, stored = known_size(total_sequence_length), 0 if past_key is None else past_key.shape[2]
    if guards.less(keys, 1):
        raise ModelError(f"total_sequence_length must be positive, not {keys}")
    last = checked_from_front(per_batch(seqlens_k, batch), keys)
    fresh = apply("min", last + 1, queries) if query_seqlens is None else per_batch(query_seqlens, batch)
    kept = checked_from_front(last + 1 - fresh, stored + 1)
    # Padding after the valid queries takes the last valid position, so that its rows stay finite.
    query_at = apply("min", kept + build.arange(queries).unsqueeze(1), last)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        at = query_at.reshape((batch, queries)) if positions is None else _leading(positions, queries)
        if positions is not None and query_seqlens is None and guards.equal(queries, keys):
            at = at.select(0, 0).select(0, 0) + build.arange(queries)  # a first prompt reads only one position
        q, k = (rotate(x, rows_at(cos, at), rows_at(sin, at), bool(rotary_interleaved)) for x in (q, k))
    capacity = guards.larger(keys, stored)
    k, v = _updated_cache(past_key, k, kept, capacity), _updated_cache(past_value, v, kept, capacity)

    masks = [] if attention_bias is None else [_leading(attention_bias, keys)]
    masks.append(build.arange(keys) <= (query_at if causal else last))
    if local_window_size > 0:
        masks.append(build.arange(keys) > query_at - local_window_size)
    if sinks is None and smooth_softmax == 1:
        sinks = as_tensor(0, q.dtype)
    y, _ = attend(q, k.slice(2, 0, keys), v.slice(2, 0, keys), masks, scale=scale or None, softcap=softcap, sinks=sinks)
    return join_heads(y), k, v


def _leading(x: Tensor, count: Size) -> Tensor:
    if guards.less(x.shape[-1], count):
        raise ModelError(f"the last axis of {list(x.shape)} is shorter than {count}")
    return x.slice(-1, 0, count)


def _updated_cache(past: Tensor | None, new: Tensor, kept: Tensor, capacity: Size) -> Tensor:
    """The first `kept` rows of each batch entry's past, then the new rows, then zeros. It takes one pass."""
    row = build.coordinates((1, 1, capacity, 1), 2)
    count, new_row = new.shape[2], row - kept
    cache = build.full((*new.shape[:2], capacity, new.shape[3]), 0, new.dtype)
    if not new.is_empty:
        cache = build.where(new_row < count, build.gather(new, {2: build.clip(new_row, 0, count - 1)}), cache)
    if past is None or past.is_empty:
        return cache
    if past.rank != 4 or not all(guards.equal(past.shape[axis], new.shape[axis]) for axis in (0, 1, 3)):
        raise ModelError(f"the cache {list(past.shape)} does not fit the new rows {list(new.shape)}")
    return build.where(new_row < 0, build.gather(past, {2: apply("min", row, past.shape[2] - 1)}), cache)
