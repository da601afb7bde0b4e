"""Turns operands into expressions, and brings them to the types that an operator takes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strida.expr.dimensions import OpenSize, cast
from strida.expr.expression import Expr, Operand
from strida.expr.recording import apply, as_dtype, const
from strida.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    if isinstance(value, OpenSize):
        value = value._scalar()
    if not isinstance(value, Expr):
        return const(value, dtype)
    return value if dtype is None else cast(value, dtype)


def astype(x: Operand, dtype: DTypeLike) -> Expr:
    """`x` with another element type. Floats are truncated to integers."""
    return cast(as_expr(x), as_dtype(dtype))


def as_float(value: Operand) -> Expr:
    x = as_expr(value)
    return x if is_float(x.dtype) else cast(x, FLOAT32)


def promote(*operands: Operand) -> list[Expr]:
    """The operands in one type."""
    dtype = common_type(*operands)
    return [as_expr(x, dtype) for x in operands]


def common_type(*operands: Operand) -> DType:
    """Floats beat integers, which beat booleans. Within the winning kind, Python's numbers adapt to the tensors."""
    dtypes = [type_of(x) for x in operands]
    top = max(map(_kind, dtypes))
    firm = {dtype for dtype, x in zip(dtypes, operands, strict=True) if _kind(dtype) == top and not _adapts(x)}
    return _widest(firm) if firm else (BOOL, INT64, FLOAT32)[top]


def type_of(value: Operand) -> DType:
    if isinstance(value, OpenSize):
        return INT64
    return value.dtype if isinstance(value, Expr | np.ndarray) else const(value).dtype


def _adapts(value: Operand) -> bool:
    return isinstance(value, int | float | list | tuple | OpenSize)


def _kind(dtype: DType) -> int:
    return 2 if is_float(dtype) else int(dtype != BOOL)


def _widest(dtypes: Collection[DType]) -> DType:
    first = next(iter(dtypes))
    if len(dtypes) > 1 and is_float(first):
        return FLOAT64 if FLOAT64 in dtypes else FLOAT32
    return np.result_type(*dtypes)


def widened(x: Expr) -> Expr:
    """Booleans and short integers as int32. ONNX or its other engines leave them out of many operators."""
    return cast(x, INT32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x


def apply_widened(op: str, *operands: Operand, **attributes: Any) -> Expr:
    exprs = promote(*operands)
    return cast(apply(op, *map(widened, exprs), **attributes), exprs[0].dtype)
