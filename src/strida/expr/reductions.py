"""Reductions. `axis=None` means all axes, and `keepdims` leaves a size of 1 where an axis was."""

from __future__ import annotations

from strida.expr.dimensions import as_axes, as_axis, cast
from strida.expr.expression import Axes, Expr, Operand
from strida.expr.promotion import as_expr, as_float, widened
from strida.expr.recording import apply, const
from strida.ir.dtypes import BOOL, INT64, is_float


def _reduce(op: str, x: Expr, axis: Axes, keepdims: bool) -> Expr:
    axes = None if axis is None else as_axes(axis, x.ndim)
    if axes == []:  # to ONNX, no axes would mean all of them
        return x
    return cast(apply(op, widened(x), None if axes is None else const(axes), keepdims=int(keepdims)), x.dtype)


def _for_totals(x: Operand) -> Expr:
    x = as_expr(x)
    return x if is_float(x.dtype) or x.dtype.itemsize == 8 else cast(x, INT64)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """The sum. Booleans and integers add up in 64 bits."""
    return _reduce("ReduceSum", _for_totals(x), axis, keepdims)


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """The product. Booleans and integers multiply in 64 bits."""
    return _reduce("ReduceProd", _for_totals(x), axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """The average. Integers become float32 first."""
    return _reduce("ReduceMean", as_float(x), axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """The largest element."""
    return _reduce("ReduceMax", as_expr(x), axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """The smallest element."""
    return _reduce("ReduceMin", as_expr(x), axis, keepdims)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """Whether some element is true or not 0."""
    return max(widened(as_expr(x, BOOL)), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Expr:
    """Whether every element is true or not 0."""
    return min(widened(as_expr(x, BOOL)), axis, keepdims) > 0


def _position(op: str, x: Expr, axis: int | None, keepdims: bool) -> Expr:
    if axis is not None:
        return apply(op, widened(x), axis=as_axis(axis, x.ndim), keepdims=int(keepdims))
    flat = _position(op, x.flatten(), 0, keepdims=False)
    return flat.reshape([1] * x.ndim) if keepdims else flat


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Expr:
    """The index of the first largest element; without an axis, in the flattened tensor."""
    return _position("ArgMax", as_expr(x), axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Expr:
    """The index of the first smallest element; without an axis, in the flattened tensor."""
    return _position("ArgMin", as_expr(x), axis, keepdims)


def cumsum(x: Operand, axis: int | None = None) -> Expr:
    """The running sum; without an axis, of the flattened tensor."""
    x = _for_totals(x)
    return apply("CumSum", x.flatten(), const(0)) if axis is None else apply("CumSum", x, const(as_axis(axis, x.ndim)))
