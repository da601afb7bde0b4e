"""Matrix products and attention. Operands are cast to the result's type, which is all that autocast does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from strida.formats.torch.emitter import Emitter, Operand, Value, is_constant
from strida.formats.torch.operators.movement import transpose
from strida.formats.torch.rules import NotCovered, translates
from strida.ir.dtypes import BOOL


@translates("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul", "_int_mm")
def matmul(g: Emitter, a: Value, b: Value) -> Value:
    return g.op("MatMul", a.to(g.dtype), b.to(g.dtype))


@translates("linear")
def linear(g: Emitter, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = matmul(g, x, weight.permute(range(weight.rank)[::-1]))
    return y if bias is None else y + bias


@translates("addmm", "baddbmm", "addmv")
def add_product(g: Emitter, addend: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    y = matmul(g, a, b) * alpha
    return y if is_constant(beta, 0) else y + addend * beta


@translates("outer", "ger")
def outer(g: Emitter, a: Value, b: Value) -> Value:
    return a.to(g.dtype).unsqueeze(1) * b


@translates("einsum")
def einsum(g: Emitter, equation: str, operands: Sequence[Value], path: object = None) -> Value:
    return g.op("Einsum", *(x.to(g.dtype) for x in operands), equation=equation.replace(" ", ""))


@translates("scaled_dot_product_attention")
def attention(
    g: Emitter,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise NotCovered("with dropout; call eval() on the module")
    rank, mask = max(q.rank, k.rank, v.rank), attn_mask
    if mask is not None:
        mask = mask if mask.dtype == BOOL else mask.to(g.dtype)
    if rank > 4 or any(
        x.rank != rank or x.shape[: -3 if enable_gqa else -2] != q.shape[: -3 if enable_gqa else -2] for x in (k, v)
    ):
        return _plain_attention(g, q, k, v, mask, is_causal, scale)
    if mask is not None and mask.shape[-2:] != (q.shape[-2], k.shape[-2]):
        mask = mask.expand([q.size(-2), k.size(-2)])  # ONNX would pad it
    added = range(4 - rank)
    operands = (x.to(g.dtype).unsqueeze(*added) for x in (q, k, v))
    return g.op("Attention", *operands, mask, is_causal=int(is_causal), scale=scale).squeeze(*added)


def _plain_attention(
    g: Emitter, q: Value, k: Value, v: Value, mask: Value | None, is_causal: bool, scale: float | None
) -> Value:
    """For operands that broadcast, or that have more axes than ONNX's Attention takes."""
    scores = matmul(g, q, transpose(g, k)).widened()
    scores = scores / g.op("Sqrt", g.cast(q.size(-1), scores.dtype)) if scale is None else scores * scale
    if is_causal:
        mask = g.op("LessOrEqual", g.arange(k.size(-2)), g.arange(q.size(-2)).unsqueeze(1))
    if mask is not None:
        scores = g.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    is_blind = g.op("ReduceMax", scores, [-1]).equals(-math.inf)
    return matmul(g, g.where(is_blind, 0, g.op("Softmax", scores, axis=-1)), v)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    g: Emitter, q: Value, k: Value, v: Value, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> Value:
    """Its second result is only for gradients."""
    return attention(g, q, k, v, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=True, **options)


@translates("_native_multi_head_attention")
def multi_head_attention(
    g: Emitter,
    q: Value,
    k: Value,
    v: Value,
    width: int,
    heads: int,
    weight: Value,
    bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Value | None]:
    """The fast path of `nn.MultiheadAttention`. Its masks say what is hidden."""

    def projected(number: int, x: Value) -> Value:
        part = number * width, (number + 1) * width
        y = matmul(g, x, weight.slice(0, *part).permute([1, 0])) + bias.slice(0, *part)
        return g.op("Reshape", y, [0, 0, heads, width // heads]).permute([0, 2, 1, 3])

    q, k, v = (projected(number, x) for number, x in enumerate((q, k, v)))
    scores = matmul(g, q, k.permute([0, 1, 3, 2])) * (width // heads) ** -0.5
    if mask is not None:
        scores = g.where(mask.to(BOOL).unsqueeze(*[1, 2] * (mask_type == 1 and mask.rank == 2)), -math.inf, scores)
    weights = g.op("Softmax", scores, axis=-1)
    joined = g.op("Reshape", matmul(g, weights, v).permute([0, 2, 1, 3]), [0, 0, width])
    shown = g.op("ReduceMean", weights, [1], keepdims=0) if average_weights else weights
    return [linear(g, joined, out_weight, out_bias), shown if need_weights else None]


@translates("_transformer_encoder_layer_fwd")
def encoder_layer(g: Emitter, x: Value, width: int, heads: int, *rest: Any) -> Value:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, epsilon), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Value) -> Any:
        settings: list[Any] = [*projections, mask, False, False, mask_type]
        return multi_head_attention(g, y, y, y, width, heads, *settings)[0]

    def feed_forward(y: Value) -> Value:
        return linear(g, g.op("Gelu" if use_gelu else "Relu", linear(g, y, *layers[:2])), *layers[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        y = x if norm_first else x + block(x)
        y = g.op("LayerNormalization", y, scale, shift, epsilon=epsilon)
        x = x + block(y) if norm_first else y
    return x
