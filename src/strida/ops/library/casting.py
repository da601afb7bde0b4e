"""Changes of element type, and tests for the special floating-point values."""

from __future__ import annotations

import numpy as np

from strida.errors import InputError, ModelError, UnsupportedError
from strida.ir.dtypes import BOOL, FLOAT32, FLOAT64, STRING, Array, DType, is_integer, of_onnx
from strida.ir.tensor import Tensor, apply, constant
from strida.ops import narrow
from strida.ops.context import NeedsHost
from strida.ops.registry import host_operator, operator
from strida.reference import value_of


def element_type(number: int) -> DType:
    dtype = of_onnx(number)
    if dtype.kind == "c":
        raise UnsupportedError("complex numbers are not supported")
    return dtype


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = element_type(to)
    if dtype == STRING:
        raise NeedsHost("it makes strings")
    return narrow.convert(x, dtype, bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return narrow.convert(x, like.dtype, bool(saturate), round_mode)


@host_operator("Cast")
def cast_on_host(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast_like_on_host(x, np.empty(0, element_type(to)), saturate=saturate, round_mode=round_mode)


@host_operator("CastLike")
def cast_like_on_host(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    if like.dtype == STRING:
        return x if x.dtype == STRING else _printed(x)
    numbers = _parsed(x, like.dtype) if x.dtype == STRING else x
    return np.array(value_of(narrow.convert(constant(numbers), like.dtype, bool(saturate), round_mode)))


def _printed(x: Array) -> Array:
    """Floats get the fewest digits that read back as the same value."""
    if x.dtype == BOOL or narrow.integer_range(x.dtype):
        texts = [str(int(item)) for item in x.flat]
    else:
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        reals = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
        texts = [special.get(text, text.removesuffix(".0")) for text in map(str, reals.flat)]
    return np.array(texts, STRING).reshape(x.shape)


def _parsed(x: Array, target: DType) -> Array:
    """Integers do not pass through a float, which would round the large ones."""
    try:
        if not is_integer(target):
            return np.array([float(text) for text in x.flat], FLOAT64).reshape(x.shape)
        whole = [int(text) if text.strip().lstrip("+-").isdigit() else int(float(text)) for text in x.flat]
    except (ValueError, OverflowError) as error:
        raise InputError(f"a string is not a number of type {target}: {error}") from error
    return np.array([number % 2**64 for number in whole], np.uint64).reshape(x.shape)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype == STRING or dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    unsigned = x.bitcast(f"u{dtype.itemsize}") if x.dtype != BOOL else x.cast(np.uint8)
    return unsigned.cast(BOOL) if dtype == BOOL else unsigned.bitcast(dtype)


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    x = narrow.decode(x)
    return x.ne(x)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = narrow.decode(x)
    if detect_negative and detect_positive:
        return apply("abs", x).eq(np.inf)
    if detect_positive:
        return x.eq(np.inf)
    return x.eq(-np.inf if detect_negative else np.nan)  # nothing equals NaN
