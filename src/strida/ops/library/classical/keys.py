"""Numbers as unsigned integers in the same order, which compare exactly and quickly on every device."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from strida.ir import build
from strida.ir.dtypes import Array, DType
from strida.ir.tensor import Tensor, constant
from strida.reference import value_of


def key_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def keys_of(x: Tensor, missing: ArrayLike) -> Tensor:
    """Of floats. Both zeros get one key, and NaN gets `missing`; no number has the smallest or the largest."""
    unsigned = key_type(x.dtype)
    bits, sign = x.bitcast(unsigned), constant(1 << 8 * unsigned.itemsize - 1, unsigned)
    return build.where(x.ne(x), constant(missing, unsigned), build.where(bits < sign, bits | sign, ~bits + 1))


def bounds_of(thresholds: Array, dtype: DType) -> tuple[Array, Array]:
    """The largest key of a `dtype` that is below each threshold, and the largest that is not above it."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(dtype)
    keys = value_of(keys_of(constant(rounded), 0))
    return keys - (rounded >= thresholds), keys - (rounded > thresholds)
