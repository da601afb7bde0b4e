"""Operators into which onnxruntime's optimiser fuses several standard ones. They are taken apart again here."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError, UnsupportedError
from strida.ir import build
from strida.ir.dtypes import FLOAT32, INT32
from strida.ir.graph import Node
from strida.ir.tensor import Tensor
from strida.ops.library.attention import rows_at
from strida.ops.library.convolution import WINDOW_ATTRIBUTES, conv
from strida.ops.library.elementwise import gelu, swish
from strida.ops.library.linear import gemm
from strida.ops.library.normalization import layer_normalization, rms_factor, rms_normalization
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


@operator("FusedConv", domain=MICROSOFT, widen=True, ignored=WINDOW_ATTRIBUTES)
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
    return _activated(_sum(conv(x, w, bias, group=group, node=node), residual), activation, attributes)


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
