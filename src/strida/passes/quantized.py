"""Runs `dequantize -> matmul or convolution -> quantize` on the integer codes.

The product sums exactly in int32, the bias joins it there, and one multiplication takes it to the output's codes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from strida.ir.primitives import Conv, MatMul
from strida.ir.regions import compose
from strida.ir.sizes import product
from strida.ir.tensor import Buffer, Map, Tensor, constant
from strida.ops.integer import integer_conv, integer_matmul
from strida.passes.rewrite import made_by, peak_of, rewrite, scalar_of
from strida.reference import value_of

_CODES = range(-128, 256)
_LARGEST_SUM = 2**30  # of the products, and likewise of the bias, so that both together fit in int32
_ROUNDER = 1.5 * 2**23  # floats near it are whole, so adding it rounds a small number and leaves that in the low bits


def use_integers(results: Sequence[Tensor]) -> list[Tensor]:
    def rule(buffer: Buffer) -> Tensor | None:
        if buffer.constant:
            return None
        match buffer:
            case Conv() | MatMul():
                return _integer_product(buffer)
            case Map(op="add") if buffer.dtype == FLOAT32:
                return _integer_bias(*buffer.operands)
            case Map(op="cast") if buffer.dtype in (INT8, UINT8):
                return _requantized(buffer)
            case Map(op="gather"):
                return _gather_codes(buffer)
        return None

    return rewrite(results, rule)


def _dequantized(x: Tensor, varying: Sequence[int]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The 8-bit codes, scale and zero point behind `x`, if the last two change along no axes but `varying`."""
    parts = made_by(x, "dequantize")
    if parts is None or parts[0].dtype not in (INT8, UINT8):
        return None
    codes, scale, zero = parts
    fixed = [axis for axis in range(x.rank) if axis - x.rank not in varying]
    if any(part.region.strides[axis] != 0 for part in (scale, zero) for axis in fixed):
        return None
    return codes, scale.unbroadcast(), zero.unbroadcast()


def _integer_product(op: Conv | MatMul) -> Tensor | None:
    left, right = _dequantized(op.operands[0], []), _dequantized(op.operands[1], [-1])
    if left is None or right is None:
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = left, right
    if not _sums_fit(op, w, w_zero) or not _is_moderate(x_scale) or not _is_moderate(w_scale):
        return None
    if isinstance(op, MatMul):
        sums = integer_matmul(x, x_zero, w, w_zero)
    elif scalar_of(op.operands[2]) == 0:
        w = w.transpose([-1, -2, *range(w.rank - 2)])
        sums = integer_conv(x.move_axis(-1, 1), x_zero, w, w_zero, op.window, op.shape[1:-1], op.groups)
        sums = sums.move_axis(1, -1)
    else:
        return None
    return sums.cast(FLOAT32) * (x_scale * w_scale)


def _sums_fit(op: Conv | MatMul, codes: Tensor, zero: Tensor) -> bool:
    """The model sums in floats, which do not wrap."""
    centred = zero.is_constant and (value_of(zero) == (0 if codes.dtype == INT8 else 128)).all()
    depth = codes.shape[-2] if isinstance(op, MatMul) else product(codes.shape[:-1])
    return guards.surely_at_most(depth * 255 * (128 if centred else 255), _LARGEST_SUM)


def _is_moderate(scale: Tensor) -> bool:
    """Whether the product of two such scales is finite."""
    return not scale.is_constant or peak_of(scale) < 1e19


def _scaled_sums(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """(sums, unit), if `x` is int32 sums times a constant."""
    parts = made_by(x, "mul")
    sums = parts and made_by(parts[0], "cast")
    if not parts or not sums or sums[0].dtype != INT32 or not parts[1].unbroadcast().is_constant:
        return None
    return sums[0], parts[1].unbroadcast()


def _integer_bias(x: Tensor, bias: Tensor) -> Tensor | None:
    scaled, bias = _scaled_sums(x), bias.unbroadcast()
    if scaled is None or not bias.is_constant or not made_by(bias, "dequantize"):
        return None
    sums, unit = scaled
    with np.errstate(all="ignore"):
        steps = value_of(bias).astype(np.float64) / value_of(unit)
    if not (np.allclose(steps, np.rint(steps), rtol=1e-6, atol=1e-3) and (np.abs(steps) < _LARGEST_SUM).all()):
        return None
    return (sums + constant(np.rint(steps), INT32)).cast(FLOAT32) * unit


def _peel(x: Tensor, op: str, absent: float) -> tuple[Tensor, float]:
    """(y, number) if `x` is `op(y, number)`; else (x, absent)."""
    parts = made_by(x, op)
    number = scalar_of(parts[1]) if parts else None
    return (x, absent) if not parts or number is None or math.isnan(number) else (parts[0], number)


def _unclipped(x: Tensor) -> tuple[Tensor, float, float]:
    x, high = _peel(x, "min", math.inf)
    x, low = _peel(x, "max", -math.inf)
    return x, low, high


def _requantized(cast: Map) -> Tensor | None:
    """`clip(round(clip(sums * unit) / scale) + zero)` with one factor and one pair of bounds."""
    x, low, high = _unclipped(cast.operands[0])
    x, zero = _peel(x, "add", 0)
    if (rounded := made_by(x, "round")) is None or not all(n in _CODES for n in (low, high, zero)):
        return None
    x, scale = _peel(rounded[0], "div", 1)
    x, least, most = _unclipped(x)
    if (scaled := _scaled_sums(x)) is None or not scale > 0 or not peak_of(scaled[1]) / scale < 1e30:
        return None
    sums, unit = scaled
    with np.errstate(over="ignore"):
        low, high = np.clip(np.rint(np.array([least, most], FLOAT32) / np.float32(scale)) + zero, low, high).tolist()
    steps = build.clip(sums.cast(FLOAT32) * (unit / scale), low - zero, high - zero)
    odd = int(zero) % 2  # adding it before the rounding would send ties the other way
    return ((steps + (_ROUNDER + zero - odd)).bitcast(INT32) + odd).cast(cast.dtype)


def _gather_codes(gather: Map) -> Tensor | None:
    """Picks rows of a quantised table before dequantising them, so that the table stays compressed."""
    source, offset = gather.operands
    table = source.buffer
    if not (isinstance(table, Map) and table.op == "dequantize" and table.constant):
        return None
    codes, scale, zero = table.operands
    region = compose(source.region, codes.region)
    if codes.region.merged().strides != (1,) or region is None or None in (scalar_of(scale), scalar_of(zero)):
        return None
    picked = Map(codes.dtype, gather.shape, (Tensor(codes.buffer, region), offset), "gather")
    return build.dequantize(picked.tensor, scale.view([]), zero.view([]))
