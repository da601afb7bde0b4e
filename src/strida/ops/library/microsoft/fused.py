"""Operators into which onnxruntime's optimiser fuses several standard ones. They are taken apart again here."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError, UnsupportedError
from strida.ir import build
from strida.ir.dtypes import FLOAT32, INT32
from strida.ir.graph import Node
from strida.ir.sizes import product
from strida.ir.tensor import Tensor, apply
from strida.ops.library.elementwise import gelu, softplus, swish
from strida.ops.library.layers.attention import rows_at
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES, conv
from strida.ops.library.layers.normalization import layer_normalization, rms_factor, rms_normalization
from strida.ops.library.linear import gemm
from strida.ops.library.microsoft.diffusion import halves
from strida.ops.registry import MICROSOFT, lowering_of, operator

# Each activation's attributes, in the order in which a fused operator lists them.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _sum(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)


def _activated(x: Tensor, name: str, attributes: dict[str, float]) -> Tensor:
    if not name:
        return x
    node = Node(name, ["x"], ["y"], attributes)
    lowering = lowering_of(node)
    if lowering is None or name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    y: Tensor = lowering(node, [x])[0]
    return y


@operator("Gelu", "BiasGelu", domain=MICROSOFT, widen=True)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_sum(x, bias))


@operator("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_sum(x, bias), approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT, widen=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@operator("ScaledSiLU", domain=MICROSOFT, widen=True)
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    return swish(x * (alpha if scale is None else scale.reshape(())))


@operator("SwiGLU", domain=MICROSOFT, widen=True, ignored=["round_activation"])
def clamped_swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
) -> Tensor:
    if up is None:
        gate, up = halves(gate)
    if limit > 0:
        gate, up = apply("min", gate, limit), build.clip(up, -limit, limit)
    return swish(gate, alpha=activation_alpha) * (up + activation_beta)


@operator("LinearAttentionGate", domain=MICROSOFT, widen=True)
def linear_attention_gate(a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> tuple[Tensor, ...]:
    decay = softplus(a + bias) * scale
    return (decay,) if b is None else (decay, apply("sigmoid", b))


@operator("GatedAdd", domain=MICROSOFT, widen=True)
def gated_add(x: Tensor, y: Tensor, gate: Tensor, projection: Tensor | None = None) -> Tensor:
    return x + y * (gate if projection is None else apply("sigmoid", build.matmul(gate, projection)))


@operator("GatedRMSNorm", domain=MICROSOFT, widen=True)
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many elements as there are scales is normalised by itself."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise ModelError(f'the activation must be silu, swish or sigmoid, not "{activation}"')
    heads = x.reshape((*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    y = rms_normalization(heads, scale, epsilon=epsilon).reshape(x.shape)
    return y * (apply("sigmoid", gate) if activation == "sigmoid" else swish(gate))


@operator("BiasSoftmax", domain=MICROSOFT, widen=True)
def bias_softmax(x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """A row is all the axes from `axis` on. Either neighbouring rows share a row of the bias, or its rows repeat."""
    length = product(x.shape[x.axis(axis) :])
    rows, copies = bias.reshape((bias.size // length, length)), x.size // bias.size
    rows = rows.unsqueeze(1 if is_inner_broadcast else 0)
    shape = (rows.shape[0], copies, length) if is_inner_broadcast else (copies, rows.shape[1], length)
    return build.softmax(x.reshape(shape) + rows, -1).reshape(x.shape)


@operator("GemmFastGelu", domain=MICROSOFT, widen=True)
def gemm_fast_gelu(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(build.matmul(x, w), bias)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT, widen=True)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_behind: int, flipped: int) -> Tensor:
        x = x.move_axis(0, -2) if batch_behind else x
        return x.move_axis(-1, -2) if flipped and x.rank > 1 else x

    return build.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)) * alpha


@operator("FusedGemm", domain=MICROSOFT, widen=True)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, {name: value for name, value in given.items() if value is not None})


@operator("FusedConv", "NhwcFusedConv", domain=MICROSOFT, widen=True, ignored=WINDOW_ATTRIBUTES)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    node: Node,
) -> Tensor:
    attributes = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False))
    channels = -1 if node.op == "NhwcFusedConv" else 1
    y = conv(x.move_axis(channels, 1), w, bias, group=group, node=node).move_axis(1, channels)
    return _activated(_sum(y, residual), activation, attributes)


@operator("SimplifiedLayerNormalization", ignored=["stash_type"])  # onnxruntime puts it in the standard domain
@operator("SimplifiedLayerNormalization", domain=MICROSOFT, ignored=["stash_type"])
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor]:
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon), rms_factor(x.widen(), axis, epsilon).cast(FLOAT32)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    summed = _residual(x, skip, bias)
    y, mean, factor = layer_normalization(summed, scale, shift, epsilon=epsilon)
    return y.cast(x.dtype), mean, factor, summed.cast(x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    summed = _residual(x, skip, bias)
    y, factor = simplified_layer_normalization(summed, scale, epsilon=epsilon)
    return y, build.full(factor.shape, 0, FLOAT32), factor, summed.cast(x.dtype)


def _residual(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """The bias comes first, so that it joins the matrix product that made `x`."""
    return _sum(x.widen(), None if bias is None else bias.widen(), skip.widen())


@operator("EmbedLayerNormalization", domain=MICROSOFT, ignored=["mask_index_type"])
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor, Tensor]:
    if tokens.rank != 2:
        raise ModelError(f"the tokens must be [batch, length], not {list(tokens.shape)}")
    positions = build.arange(tokens.shape[1]) if positions is None else positions
    summed = rows_at(token_table, tokens).widen() + rows_at(position_table, positions).widen()
    if segments is not None and segment_table is not None:
        summed = summed + rows_at(segment_table, segments).widen()
    y = layer_normalization(summed, scale, shift, epsilon=epsilon)[0]
    valid = build.full(tokens.shape, 0, INT32) if mask is None else mask.eq(1).cast(INT32)
    return y.cast(token_table.dtype), build.reduce("add", valid, [1], keep=False), summed.cast(token_table.dtype)
