"""Conversions to and from the storage-only types, such as float8 and int4, in arithmetic that kernels have.

A value of these types lies in the low bits of its byte.
"""

from __future__ import annotations

import functools

import numpy as np

from strida.errors import ModelError
from strida.ir import build
from strida.ir.dtypes import FLOAT32, FLOAT64, INT8, INT64, UINT8, Array, DType, is_float, is_integer, is_narrow
from strida.ir.tensor import Tensor, apply, constant

_INTEGER_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
_POWERS_OF_TWO = "float8_e8m0fnu"


def integer_range(dtype: DType) -> tuple[int, int] | None:
    """The lowest and highest value of an integer type of any width, or None for other types."""
    bits = dtype.itemsize * 8 if is_integer(dtype) else _INTEGER_BITS.get(dtype.name)
    if bits is None:
        return None
    return (0, 2**bits - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def decode(x: Tensor) -> Tensor:
    """Narrow integers as int8 or uint8, narrow floats as float32, anything else unchanged."""
    if not is_narrow(x.dtype):
        return x
    codes = x.bitcast(UINT8)
    if bits := _INTEGER_BITS.get(x.dtype.name):
        if x.dtype.name.startswith("u"):
            return codes & ((1 << bits) - 1)
        return (codes << (8 - bits)).bitcast(INT8) >> (8 - bits)
    return build.take(constant(_values(x.dtype)), codes.cast(INT64), 0)


def convert(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """`Tensor.cast` for every numeric type. `saturate` concerns float8, and `round_mode` float8e8m0 alone."""
    if not is_narrow(dtype):
        return decode(x).rounded(dtype)
    if x.dtype == dtype:
        return x
    x = decode(x)
    if bits := _INTEGER_BITS.get(dtype.name):
        codes = x.widen().cast(INT8).cast(UINT8) & ((1 << bits) - 1)
        if is_float(x.dtype):  # ONNX leaves a float out of range undefined; ml_dtypes makes it 0
            codes = build.where(decode(codes.bitcast(dtype)).cast(x.dtype).eq(apply("trunc", x)), codes, 0)
        return codes.bitcast(dtype)
    real = x if x.dtype == FLOAT64 else x.cast(FLOAT32)
    if dtype.name == _POWERS_OF_TWO:
        return _exponent_codes(real, saturate, round_mode).cast(UINT8).bitcast(dtype)
    return _float_codes(real, dtype, saturate).cast(UINT8).bitcast(dtype)


@functools.cache
def _values(dtype: DType) -> Array:
    """What each byte stands for."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=UINT8).view(dtype).astype(FLOAT32)


def _code(value: float, dtype: DType) -> int:
    return int(np.array(value, FLOAT32).astype(dtype).view(UINT8))


def _bits(x: Tensor) -> Tensor:
    return x.bitcast(f"u{x.dtype.itemsize}")


def _float_codes(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    """Rounds to the nearest code, ties to even. Codes count up with magnitude, so a carry needs no special case."""
    import ml_dtypes

    wide, narrow = np.finfo(x.dtype), ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    magnitude = apply("abs", x)
    bits, dropped = _bits(magnitude), wide.nmant - narrow.nmant
    rounded = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped
    normal = rounded - ((narrow.minexp - wide.minexp) << narrow.nmant)
    least = float(narrow.smallest_normal)
    subnormal = apply("round", apply("min", magnitude, least) / float(narrow.smallest_subnormal)).cast(bits.dtype)
    code = build.where(magnitude < least, subnormal, normal)

    largest = _code(float(narrow.max), dtype)
    code = build.where(code > largest, largest if saturate else _code(np.inf, dtype), code)
    sign = (_bits(x) >> (wide.bits - 1)) << (narrow.bits - 1)
    if _code(-0.0, dtype) == 0:  # the pattern of negative zero is this type's NaN
        sign = build.where(code.eq(0), 0, sign)
    return build.where(x.ne(x), _code(np.nan, dtype), code) | sign


def _exponent_codes(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """Code c stands for 2 ** (c - 127), and 255 for NaN."""
    magnitude = apply("abs", x).cast(FLOAT64)  # the smallest code is subnormal in float32
    fraction = np.finfo(FLOAT64).nmant
    carries = {"down": 0, "nearest": 2 ** (fraction - 1), "up": 2**fraction - 1}
    if round_mode not in carries:
        raise ModelError(f'round_mode must be one of {", ".join(carries)}, not "{round_mode}"')
    exponent = ((_bits(magnitude) + carries[round_mode]) >> fraction).cast(INT64) - 1023
    return build.where(magnitude < np.inf, build.clip(exponent + 127, 0, 254 if saturate else 255), 255)
