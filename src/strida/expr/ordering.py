"""Sorting and picking along an axis. Equal elements keep their order."""

from __future__ import annotations

from strida.errors import ModelError
from strida.expr.dimensions import Dim, as_axis, cast, size_vector
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import as_expr, widened
from strida.expr.recording import apply, apply_many
from strida.ir.dtypes import INT64, is_integer


def top_k(x: Operand, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Expr, Expr]:
    """The `k` largest or smallest elements, the most extreme first, and their indices."""
    x = as_expr(x)
    axis = as_axis(axis, x.ndim)
    values, indices = apply_many("TopK", 2, widened(x), size_vector([k]), axis=axis, largest=int(largest))
    return cast(values, x.dtype), indices


def _ordered(x: Expr, axis: int | None, descending: bool) -> tuple[Expr, Expr]:
    x, axis = (x.flatten(), 0) if axis is None else (x, as_axis(axis, x.ndim))
    return top_k(x, x.shape[axis], axis, descending)


def sort(x: Operand, axis: int | None = -1, descending: bool = False) -> Expr:
    """The elements in order; with `axis=None`, those of the flattened tensor."""
    return _ordered(as_expr(x), axis, descending)[0]


def argsort(x: Operand, axis: int | None = -1, descending: bool = False) -> Expr:
    """The indices that `sort` takes its elements from."""
    return _ordered(as_expr(x), axis, descending)[1]


def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Expr:
    """From each line of `x` along `axis`, the elements that the same line of `indices` names. Other axes broadcast."""
    x, indices = as_expr(x), as_expr(indices)
    x, axis = (x.flatten(), 0) if axis is None else (x, as_axis(axis, x.ndim))
    if not is_integer(indices.dtype) or indices.ndim != x.ndim:
        raise ModelError(f"the indices into {x!r} must be integers with {x.ndim} axes, not {indices!r}")

    def resized(shape: tuple[Dim, ...], size: Dim) -> list[Dim]:
        return [*shape[:axis], size, *shape[axis + 1 :]]

    def spread(a: Expr, b: Expr) -> Expr:
        """`a`, broadcast with `b` along the other axes. Expand, unlike `broadcast_to`, lets either size be the 1."""
        same = resized(a.shape, 1) == resized(b.shape, 1)
        return a if same else apply("Expand", a, size_vector(resized(b.shape, 1)))

    return apply("GatherElements", spread(x, indices), spread(cast(indices, INT64), x), axis=axis)
