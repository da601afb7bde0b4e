"""Element types are NumPy dtypes; the narrow ones come from ml_dtypes, one element to a byte."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strida.errors import ModelError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

ALIGNMENT = 64  # bytes: a cache line, and the widest vector

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

# In the order of ONNX's type numbers, which start at 1.
_ONNX_NAMES = (
    "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16", "float64",
    "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn",
    "float6_e3m2fn",
)  # fmt: skip


class ValueMap(dict[Any, Any]):
    """A map inside a model. It knows the type of its values, even if it has none."""

    dtype: DType


def named(name: str) -> DType:
    """The dtype called `name`. ml_dtypes is slow to import, so only its own names load it."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def of_onnx(number: int) -> DType:
    """The dtype that an ONNX type number stands for."""
    if not 1 <= number <= len(_ONNX_NAMES):
        raise ModelError(f"{number} is not an ONNX element type")
    return named(_ONNX_NAMES[number - 1])


def onnx_number(dtype: DType) -> int:
    return _ONNX_NAMES.index(dtype.name) + 1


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
    if dtype == BOOL:
        return False
    return int(np.iinfo(dtype).min) if is_integer(dtype) else -np.inf


def highest(dtype: DType) -> float:
    """The value that loses to every other in a minimum."""
    if dtype == BOOL:
        return True
    return int(np.iinfo(dtype).max) if is_integer(dtype) else np.inf
