"""Linear quantisation, and the products and convolutions that work on its codes."""

from __future__ import annotations

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType, is_float, is_integer
from strida.ir.graph import Node
from strida.ir.sizes import ceil_div
from strida.ir.tensor import Tensor, apply, as_tensor
from strida.ops import narrow
from strida.ops.integer import integer_conv, integer_matmul
from strida.ops.library.casting import element_type
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES, per_channel, slide
from strida.ops.registry import MICROSOFT, operator


def zero_point(zero: Tensor | None, dtype: DType) -> Tensor:
    """An optional zero point's value, as a scalar if it holds only one."""
    return as_tensor(0, dtype) if zero is None else _scalar_if_single(zero)


def _scalar_if_single(x: Tensor) -> Tensor:
    return x.reshape(()) if x.size == 1 else x


def aligned(x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views in which the scale and zero point broadcast to `x`. Blocks may split an axis of `x` in two."""
    scale, zero = _scalar_if_single(scale), _scalar_if_single(zero)
    if not scale.rank and not zero.rank:
        return x, scale, zero
    axis = x.axis(axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    expected = (*before, ceil_div(size, block), *after) if block > 0 else (size,)
    for given in (scale, zero):
        if given.rank and not (given.rank == len(expected) and all(map(guards.equal, given.shape, expected))):
            raise ModelError(f"needs scales and zero points of shape {list(expected)}, not {list(given.shape)}")
    whole_blocks = block > 0 and guards.equal(size % block, 0)

    def spread(given: Tensor) -> Tensor:
        if not given.rank:
            return given
        if block <= 0:
            return given.reshape((size,) + (1,) * len(after))
        return given.unsqueeze(axis + 1) if whole_blocks else build.take(given, build.arange(size) / block, axis)

    return x.reshape((*before, size // block, block, *after)) if whole_blocks else x, spread(scale), spread(zero)


def to_codes(steps: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    """The integer codes that lie nearest to `steps` above the zero point. Ties go to an even number of steps."""
    limits = narrow.integer_range(dtype)
    if limits is None:
        raise ModelError(f"needs an integer type for its codes, not {dtype}")
    steps = steps.cast(FLOAT64) if dtype.itemsize > 2 else steps.widen()  # float32 cannot hold int32's limits
    return narrow.convert(build.clip(apply("round", steps) + zero.cast(steps.dtype), *limits), dtype)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    implied = UINT8 if zero is None else zero.dtype
    dtype = element_type(output_dtype) if output_dtype else implied
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"the zero point is {zero.dtype}, but output_dtype is {dtype}")
    working = scale.dtype if is_float(scale.dtype) else FLOAT32
    if precision:
        working = element_type(precision)
    offset = as_tensor(0, UINT8) if zero is None else narrow.decode(zero)
    values, scale, offset = aligned(x, narrow.decode(scale), offset, axis, block_size)
    steps = values.cast(working) / scale.cast(working)
    if narrow.integer_range(dtype):
        return to_codes(steps, offset, dtype).reshape(x.shape)
    steps = steps if zero is None else steps.widen() + offset.cast(steps.widen().dtype)
    return narrow.convert(steps, dtype, bool(saturate)).reshape(x.shape)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    if zero is not None and zero.dtype != x.dtype:
        raise ModelError(f"the zero point is {zero.dtype}, but the codes are {x.dtype}")
    codes, scale = narrow.decode(x), narrow.decode(scale)
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    offset = as_tensor(0, codes.dtype) if zero is None else narrow.decode(zero)
    codes, scale, offset = aligned(codes, scale, offset, axis, block_size)
    y = build.dequantize(codes, scale, offset) if is_integer(codes.dtype) else (codes - offset) * scale.cast(FLOAT32)
    return y.reshape(x.shape).cast(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = apply("min", build.reduce("min", x, range(x.rank), keep=False), 0)
    high = apply("max", build.reduce("max", x, range(x.rank), keep=False), 0)
    scale = build.where(high.eq(low), 1, (high - low) / 255)
    zero = to_codes(-low / scale, as_tensor(0, UINT8), UINT8)
    return to_codes(x / scale, zero, UINT8), scale, zero


def _per_row(parameter: Tensor) -> Tensor:
    """A left operand's scale or zero point, of which a vector has one entry for each row."""
    parameter = _scalar_if_single(parameter)
    return parameter.unsqueeze(1) if parameter.rank == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return integer_matmul(a, _per_row(zero_point(a_zero, a.dtype)), b, zero_point(b_zero, b.dtype))


def product_scale(a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """What one unit of an integer matrix product is worth."""
    return _per_row(a_scale).cast(FLOAT32) * _scalar_if_single(b_scale).cast(FLOAT32)


def requantize(sums: Tensor, unit: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Codes for integer sums that count in `unit`."""
    steps = sums.cast(FLOAT32) * (unit / _scalar_if_single(scale).cast(FLOAT32))
    return to_codes(steps, _scalar_if_single(zero), zero.dtype)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    unit = product_scale(a_scale, b_scale)
    if is_integer(a.dtype) and is_integer(b.dtype):
        return requantize(matmul_integer(a, b, a_zero, b_zero), unit, _per_row(y_scale), _per_row(y_zero))
    left, left_zero, right, right_zero = (narrow.convert(x, FLOAT32) for x in (a, a_zero, b, b_zero))
    y = build.matmul(left - _per_row(left_zero), right - _scalar_if_single(right_zero)) * unit
    return quantize(y, y_scale.cast(FLOAT32), y_zero, axis=-2)


@operator("ConvInteger", ignored=WINDOW_ATTRIBUTES)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, *, group: int = 1, node: Node
) -> Tensor:
    window, _, sizes = slide(node, x.shape[2:], w.shape[2:])
    return integer_conv(x, zero_point(x_zero, x.dtype), w, zero_point(w_zero, w.dtype), window, sizes, group)


@operator("QLinearConv", ignored=WINDOW_ATTRIBUTES)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    node: Node,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, group=group, node=node)
    if bias is not None:
        sums = sums + per_channel(bias.cast(INT32), sums.rank)
    return requantize(sums, x_scale.reshape(()) * per_channel(w_scale, sums.rank), y_scale, y_zero)
