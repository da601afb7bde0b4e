"""Element types are NumPy dtypes; the narrow ones come from ml_dtypes, one element to a byte."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

ALIGNMENT = 64  # bytes: a cache line, and the widest vector

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)


def named(name: str) -> DType:
    """The dtype called `name`. ml_dtypes is slow to import, so only its own names load it."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def is_half(dtype: DType) -> bool:
    """Whether values are stored in 16 bits but computed with as float32."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def is_float(dtype: DType) -> bool:
    """Whether this is one of the floating-point types that have arithmetic."""
    return dtype.char in "fd" or is_half(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_narrow(dtype: DType) -> bool:
    """Whether this is a storage-only type of 8 bits or fewer, such as float8 or int4."""
    return dtype.itemsize == 1 and dtype.char not in "?bB"


def lowest(dtype: DType) -> float:
    """The value that loses to every other in a maximum."""
    return int(np.iinfo(dtype).min) if is_integer(dtype) else False if dtype == BOOL else -np.inf


def highest(dtype: DType) -> float:
    """The value that loses to every other in a minimum."""
    return int(np.iinfo(dtype).max) if is_integer(dtype) else True if dtype == BOOL else np.inf
