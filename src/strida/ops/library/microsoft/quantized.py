"""The quantised operators of onnxruntime's domain: packed weights, integer products and the QLinear family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from strida.errors import ModelError, UnsupportedError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, INT64, UINT8, is_float
from strida.ir.graph import Node
from strida.ir.sizes import Size, ceil_div
from strida.ir.tensor import Tensor, apply, as_tensor, constant
from strida.ops.library.elementwise import leaky_relu
from strida.ops.library.indexing import checked_from_front
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES
from strida.ops.library.layers.pooling import average_pool, global_average_pool, max_pool
from strida.ops.library.microsoft.fused import embed_layer_normalization
from strida.ops.library.quantization import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    product_scale,
    quantize,
    requantize,
    zero_point,
)
from strida.ops.library.reduction import softmax
from strida.ops.library.shapes import along
from strida.ops.registry import MICROSOFT, operator

_INT8_ACCURACY = 4
# What the codes of bitsandbytes' two formats stand for: a 4-bit float, and quantiles of the normal distribution.
_FLOAT4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NORMAL4 = (
    -1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363, 0.0,
    0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1.0,
)  # fmt: skip


def bit_fields(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte, lowest first, along a new last axis."""
    if bits not in (1, 2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not supported")
    if packed.dtype != UINT8:
        raise ModelError(f"packed codes must be uint8, not {packed.dtype}")
    fields = packed.unsqueeze(-1)
    return fields if bits == 8 else (fields >> constant(range(0, 8, bits), UINT8)) & (2**bits - 1)


def unpacked(packed: Tensor, bits: int, count: Size) -> Tensor:
    """The first `count` codes along the last axis."""
    if not guards.equal(packed.shape[-1], ceil_div(count * bits, 8)):
        raise ModelError(f"rows of {packed.shape[-1]} bytes do not hold {count} codes of {bits} bits")
    return bit_fields(packed, bits).reshape((*packed.shape[:-1], packed.shape[-1] * (8 // bits))).slice(-1, 0, count)


@operator("MatMulNBits", domain=MICROSOFT, widen=True)
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    block_of: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for a GPU are not supported")
    if packed.is_empty:  # it stands for a projection that is left out
        return build.full((*a.shape[:-1], N), 0 if bias is None else bias, a.dtype)
    blocks = ceil_div(K, block_size)
    codes = bit_fields(packed.reshape((N, blocks, block_size * bits // 8)), bits)
    if zeros is None:
        zeros = build.full((N, blocks), 2 ** (bits - 1), UINT8)
    elif not is_float(zeros.dtype):
        zeros = unpacked(zeros.reshape((N, zeros.size // N)), bits, blocks)
    scales, zeros = (x.reshape((N, blocks, 1, 1)) for x in (scales, zeros))
    if block_of is not None:  # it names the block whose scale applies to each of the K rows
        index = checked_from_front(block_of.reshape((block_of.size,)), blocks)
        index = build.pad(index, [0], [guards.larger(blocks * block_size - index.size, 0)])
        scales, zeros = (build.take(x, index, 1).reshape(codes.shape) for x in (scales, zeros))
    if is_float(zeros.dtype):
        weights = (codes.cast(FLOAT32) - zeros) * scales
    else:
        weights = build.dequantize(codes, scales, zeros)
    matrix = weights.reshape((N, blocks * block_size)).slice(1, 0, K).transpose((1, 0))
    y = build.matmul(a, matrix, may_round=accuracy_level == _INT8_ACCURACY)
    return y if bias is None else y + bias


@operator("MatMulBnb4", domain=MICROSOFT, widen=True, ignored=["training_mode"])
def matmul_bitsandbytes(
    a: Tensor, packed: Tensor, peaks: Tensor, *, K: int, N: int, block_size: int, quant_type: int, transB: int = 1
) -> Tensor:
    """Blocks run on from one row of weights to the next, and the high half of a byte comes first."""
    levels = constant({0: _FLOAT4, 1: _NORMAL4}[quant_type], a.dtype)
    codes = bit_fields(packed, 4).flip(-1).reshape((2 * packed.size,))
    scales = peaks.reshape((peaks.size, 1)).broadcast((peaks.size, block_size)).reshape((peaks.size * block_size,))
    if min(K, N) < 0 or guards.less(guards.smaller(codes.size, scales.size), K * N):
        raise ModelError(f"{packed.size} bytes in {peaks.size} blocks do not hold {N} x {K} weights")
    weights = build.take(levels, codes.slice(0, 0, K * N).cast(INT64), 0) * scales.slice(0, 0, K * N)
    return build.matmul(a, weights.reshape((N, K)).transpose((1, 0) if transB else (0, 1)))


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embedding(
    tokens: Tensor, segments: Tensor | None, *rest: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """After the indices come five tables, the mask, and the tables' scales and zero points."""
    tables = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    real: list[Any] = [None if codes is None else dequantize(codes, scale, zero) for codes, scale, zero in tables]
    return embed_layer_normalization(tokens, segments, *real, *rest[5:6], epsilon=epsilon)[:2]


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the chosen rows are unpacked. An index that is out of range gives zeros."""
    axis, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    packed = data.dtype == UINT8 and bits < 8
    shape = list(data.shape)
    shape[-1] *= 8 // bits if packed else 1
    block_size = block_size or guards.static(shape[blocked])
    shape[blocked] = ceil_div(shape[blocked], block_size)
    if packed and axis == data.rank - 1:
        raise ModelError("cannot gather along the axis that is packed")
    scales = scales.broadcast(shape)
    if zeros is not None:
        zeros = (unpacked(zeros, bits, shape[-1]) if packed else zeros).broadcast(shape)
    elif data.dtype == UINT8:
        zeros = as_tensor(2 ** (bits - 1), UINT8)

    size, wanted = data.shape[axis], indices.cast(INT64).reshape((indices.size,))
    wanted = build.where(wanted < 0, wanted + size, wanted)
    index = build.clip(wanted, 0, size - 1)
    codes = build.take(data, index, axis)
    codes = unpacked(codes, bits, codes.shape[-1] * (8 // bits)) if packed else codes
    rows, block_size = (index / block_size, 1) if axis == blocked else (index, block_size)
    zeros = zeros if zeros is None or not zeros.rank else build.take(zeros, rows, axis)
    y = dequantize(codes, build.take(scales, rows, axis), zeros, axis=blocked, block_size=block_size)
    y = build.where(along(index.eq(wanted), [axis], y.rank), y, 0)
    return y.reshape((*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]))


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # The scales only multiply the product, so onnxruntime's optimiser may hand them over in either order.
    y = matmul_integer(a, b, a_zero, b_zero).cast(FLOAT32) * (a_scale.widen() * b_scale.widen())
    return (y if bias is None else y + bias.widen()).cast(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT, widen=True)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (x.transpose((1, 0) if flipped else (0, 1)) for x, flipped in ((a, transA), (b, transB)))
    sums = matmul_integer(a, b, a_zero, b_zero)
    sums = sums if c is None else sums + c.broadcast(sums.shape)
    unit = product_scale(a_scale, b_scale) * alpha
    if y_scale is None:
        return sums.cast(FLOAT32) * unit
    return requantize(sums, unit, y_scale, zero_point(y_zero, a.dtype))


def _through_floats(
    function: Callable[[Tensor], Tensor], x: Tensor, *parameters: Tensor | None, channels_last: int = 0
) -> Tensor:
    """Dequantises by the first scale and zero point, applies `function`, and quantises by the second pair."""
    x_scale, x_zero, y_scale, y_zero = (*parameters, None)[:4]
    if x_scale is None or y_scale is None:
        raise ModelError("a scale is missing")
    real = dequantize(x, x_scale, x_zero)
    y = function(real.move_axis(-1, 1)).move_axis(1, -1) if channels_last else function(real)
    return quantize(y, y_scale, zero_point(y_zero, x.dtype))


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _through_floats(lambda real: apply("sigmoid", real), x, *parameters)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(x: Tensor, *parameters: Tensor | None, alpha: float = 0.01) -> Tensor:
    return _through_floats(lambda real: leaky_relu(real, alpha=alpha), x, *parameters)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(x: Tensor, *parameters: Tensor | None, opset: int, axis: int = -1, node: Node) -> Tensor:
    plain = replace(node, op="Softmax", opset=opset)
    return _through_floats(lambda real: softmax(real, axis=axis, node=plain), x, *parameters)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(x: Tensor, *parameters: Tensor | None, channels_last: int = 0) -> Tensor:
    return _through_floats(global_average_pool, x, *parameters, channels_last=channels_last)


@operator("QLinearAveragePool", domain=MICROSOFT, ignored=WINDOW_ATTRIBUTES)
def qlinear_average_pool(
    x: Tensor, *parameters: Tensor | None, channels_last: int = 0, count_include_pad: int = 0, node: Node
) -> Tensor:
    def pool(real: Tensor) -> Tensor:
        return average_pool(real, count_include_pad=count_include_pad, node=node)

    return _through_floats(pool, x, *parameters, channels_last=channels_last)


@operator("QLinearReduceMean", domain=MICROSOFT)
def qlinear_reduce_mean(x: Tensor, *parameters: Tensor | None, axes: Sequence[int], keepdims: int) -> Tensor:
    return _through_floats(lambda real: build.mean(real, axes, bool(keepdims)), x, *parameters)


@operator("NhwcMaxPool", domain=MICROSOFT, ignored=WINDOW_ATTRIBUTES)
def max_pool_channels_last(x: Tensor, *, node: Node) -> Tensor:
    return max_pool(x.move_axis(-1, 1), node=node)[0].move_axis(1, -1)


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    node: Node,
) -> Tensor:
    op = "add" if node.op == "QLinearAdd" else "mul"
    y = apply(op, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, y_scale, zero_point(y_zero, a.dtype))


def _rescaled(scale: Tensor, zero: Tensor, triples: tuple[Tensor, ...]) -> list[Tensor]:
    """Each (codes, scale, zero point) as codes of another scale and zero point."""
    if len(triples) % 3:
        raise ModelError("each input needs a scale and a zero point")
    return [quantize(dequantize(*triples[start : start + 3]), scale, zero) for start in range(0, len(triples), 3)]


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    return build.concat(_rescaled(y_scale, y_zero, triples), axis)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Tensor, *rest: Tensor) -> Tensor:
    chosen, other = _rescaled(rest[-2], rest[-1], rest[:-2])
    return build.where(condition, chosen, other)
