"""Exact matrix products and convolutions of 8-bit integers that have zero points.

The kernels multiply the raw codes. With sums over the K products that make one result,

    sum((x - p) * (w - q)) = sum(x * w) - p * sum(w) - q * sum(x - p)

where sum(w) folds for constant weights, and the last term vanishes when q is 0.
"""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError
from strida.ir import build
from strida.ir.dtypes import INT8, INT16, INT32, UINT8
from strida.ir.primitives import Window
from strida.ir.sizes import Size
from strida.ir.tensor import Tensor
from strida.reference import value_of


def integer_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. Each zero point broadcasts to its operand, with size 1 along K."""
    _check_codes(a, a_zero, b, b_zero)
    if a.rank == 1:
        return integer_matmul(a.unsqueeze(0), a_zero, b, b_zero).select(-min(2, b.rank), 0)
    if b.rank == 1:
        return integer_matmul(a, a_zero, b.unsqueeze(1), b_zero).select(-1, 0)
    a_zero, b_zero = a_zero.unbroadcast(), b_zero.unbroadcast()
    b, b_zero = _signed(b), _signed(b_zero)
    y = build.matmul(a, b)
    if a.is_empty or b.is_empty:
        return y
    if a_zero.shape[-1:] not in ((), (1,)) or b_zero.shape[-2:-1] not in ((), (1,)):
        raise ModelError(f"the zero points {list(a_zero.shape)} and {list(b_zero.shape)} vary along the inner axis")
    shape = y.shape
    if not _is_zero(a_zero):
        y = y - a_zero.cast(INT32) * build.reduce("add", b.cast(INT32), [-2])
    if not _is_zero(b_zero):
        y = y - b_zero.cast(INT32) * (build.reduce("add", a.cast(INT32), [-1]) - a_zero.cast(INT32) * a.shape[-1])
    return y.broadcast(shape)


def integer_conv(
    x: Tensor, x_zero: Tensor, w: Tensor, w_zero: Tensor, window: Window, sizes: Sequence[Size], groups: int = 1
) -> Tensor:
    """`build.conv(x - x_zero, w - w_zero, ...)` in int32.

    `x_zero` holds one value, and `w_zero` one or one per output channel. Their ranks do not matter.
    """
    _check_codes(x, x_zero, w, w_zero)
    x_zero, w_zero = x_zero.unbroadcast().reshape(()), w_zero.unbroadcast()
    w, w_zero = _signed(w), _signed(w_zero)
    if not _is_zero(w_zero):  # wider weights cost less than summing each window of the image
        w = w.cast(INT16) - w_zero.cast(INT16).reshape((w_zero.size,) + (1,) * (w.rank - 1))
    y = build.conv(x, w, window, sizes, groups, x_zero)
    if x.is_empty or y.is_empty or _is_zero(x_zero):
        return y
    sums = build.reduce("add", w.cast(INT32), range(1, w.rank))
    return y - x_zero.cast(INT32) * sums.reshape((y.shape[1],) + (1,) * len(sizes))


def _check_codes(x: Tensor, x_zero: Tensor, w: Tensor, w_zero: Tensor) -> None:
    for codes, zero in ((x, x_zero), (w, w_zero)):
        if codes.dtype not in (INT8, UINT8) or zero.dtype != codes.dtype:
            raise ModelError(f"needs codes and a zero point of one 8-bit type, not {codes.dtype} and {zero.dtype}")


def _signed(codes: Tensor) -> Tensor:
    """uint8 less 128. Processors multiply by signed weights, and the usual zero point of 128 becomes 0."""
    return (codes ^ 0x80).bitcast(INT8) if codes.dtype == UINT8 else codes


def _is_zero(zero: Tensor) -> bool:
    return zero.is_constant and not value_of(zero).any()
