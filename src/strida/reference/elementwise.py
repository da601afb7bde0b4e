"""What each elementwise operation means."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from strida.ir.dtypes import FLOAT32, INT64, Array, DType, is_integer

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _remainder(a: Array, b: Array) -> Array:
    return np.asarray(np.fmod(a, np.where((b == 0) | (b == -1), 1, b) if is_integer(a.dtype) else b))


def _divide(a: Array, b: Array) -> Array:
    return np.asarray((a - _remainder(a, b)) // b if is_integer(a.dtype) else a / b)


def _power(a: Array, b: Array) -> Array:
    if not is_integer(a.dtype):
        return np.asarray(np.power(a, b))
    # A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1.
    return np.where(b < 0, np.power(a, b & 1) * (np.abs(a) == 1), np.power(a, np.maximum(b, 0)))


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "f" and is_integer(dtype) and dtype.itemsize < 8:
        x = x.astype(INT64)  # wraps alike on every processor
    return x.astype(dtype, order="C")


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "copy": lambda x: x,
    "watch": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "gelu": lambda x: x * 0.5 * _erfc(x.astype(np.float64) / -math.sqrt(2)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x.astype(np.float64))),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "where": np.where,
    "dequantize": lambda codes, scale, zero: (codes.astype(np.int32) - zero.astype(np.int32)).astype(FLOAT32) * scale,
}
