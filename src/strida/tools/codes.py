"""Converts between a quantised input's or output's integers and the real values that they stand for."""

from __future__ import annotations

from typing import Any

import numpy as np

from strida.ir.dtypes import FLOAT32, Array, highest, lowest
from strida.ir.graph import TensorInfo


def dequantized(value: Any, info: TensorInfo) -> Any:
    """`value` itself, unless the tensor is quantised."""
    if info.scale is None:
        return value
    return np.asarray((np.asarray(value, np.float64) - (info.zero_point or 0)) * info.scale, FLOAT32)


def quantized(values: Array, info: TensorInfo) -> Array:
    """`values` themselves, unless the tensor is quantised."""
    if info.scale is None or info.dtype is None:
        return values
    codes = np.rint(np.asarray(values, np.float64) / info.scale) + (info.zero_point or 0)
    return np.asarray(np.clip(codes, lowest(info.dtype), highest(info.dtype)), info.dtype)
