"""Functions that make tensors of a given shape, or rearrange the elements of others."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from strida.errors import ModelError
from strida.expr.dimensions import Dim, Dims, as_axes, as_axis, as_dims, size_scalar, size_vector
from strida.expr.expression import Axes, Expr, Layout, Operand
from strida.expr.promotion import as_expr, astype, promote
from strida.expr.recording import apply, apply_many, as_dtype, check_layout, const


def full(shape: Dim | Dims, fill_value: Operand, dtype: DTypeLike | None = None) -> Expr:
    """A tensor that holds one value everywhere."""
    return broadcast_to(as_expr(fill_value, None if dtype is None else as_dtype(dtype)), shape)


def zeros(shape: Dim | Dims, dtype: DTypeLike = "float32") -> Expr:
    """`full(shape, 0, dtype)`."""
    return full(shape, 0, dtype)


def ones(shape: Dim | Dims, dtype: DTypeLike = "float32") -> Expr:
    """`full(shape, 1, dtype)`."""
    return full(shape, 1, dtype)


def arange(start: Dim, stop: Dim | None = None, step: Dim = 1, dtype: DTypeLike = "int64") -> Expr:
    """The whole numbers of Python's `range`."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    return astype(apply("Range", *map(size_scalar, bounds)), dtype)


def reshape(x: Operand, shape: Dim | Dims) -> Expr:
    """The same elements in another shape. One size may be -1, for whatever remains."""
    return apply("Reshape", as_expr(x), size_vector(shape), allowzero=1)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Expr:
    """With the axes from `start_dim` up to and including `end_dim` merged into one."""
    x = as_expr(x)
    if (start_dim, end_dim) == (0, -1):
        return reshape(x, -1)
    start, end = as_axis(start_dim, x.ndim), as_axis(end_dim, x.ndim) + 1
    if start >= end:
        raise ModelError(f"start_dim={start_dim} lies after end_dim={end_dim}")
    return reshape(x, [*x.shape[:start], functools.reduce(operator.mul, x.shape[start:end]), *x.shape[end:]])


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Expr:
    """With the axes in the given order, or reversed."""
    x = as_expr(x)
    order = list(range(x.ndim))[::-1] if axes is None else as_axes(axes, x.ndim)
    return x if order == list(range(x.ndim)) else apply("Transpose", x, perm=order)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Expr:
    """With two axes exchanged."""
    x = as_expr(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def squeeze(x: Operand, axis: Axes = None) -> Expr:
    """Without the given axes of size 1, or without all whose size is fixed at 1."""
    x = as_expr(x)
    axes = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    return apply("Squeeze", x, const(axes)) if axes else x


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Expr:
    """With axes of size 1 at the given places of the result."""
    x = as_expr(x)
    axes = as_axes(axis, x.ndim + np.size(axis))
    return apply("Unsqueeze", x, const(axes)) if axes else x


def broadcast_to(x: Operand, shape: Dim | Dims) -> Expr:
    """`x` repeated along its axes of size 1, and along new ones in front."""
    x, sizes = as_expr(x), as_dims(shape)
    y = apply("Expand", x, size_vector(sizes))
    # Expand also broadcasts the other way, which NumPy refuses.
    pairs = zip(y.shape, sizes, strict=False)
    if y.ndim != len(sizes) or any(
        isinstance(got, int) and isinstance(size, int) and got != size for got, size in pairs
    ):
        raise ModelError(f"cannot broadcast {list(x.shape)} to {sizes}")
    return y


def _operands(tensors: Iterable[Operand]) -> list[Expr]:
    given = list(tensors)
    if not given:
        raise ModelError("there is nothing to join")
    parts = promote(*given)
    if len({x.ndim for x in parts}) > 1:
        raise ModelError(f"cannot join {', '.join(str(list(x.shape)) for x in parts)}: they differ in rank")
    return parts


def concat(tensors: Iterable[Operand], axis: int = 0) -> Expr:
    """The tensors one after another along an axis that they have."""
    parts = _operands(tensors)
    return apply("Concat", *parts, axis=as_axis(axis, parts[0].ndim))


def stack(tensors: Iterable[Operand], axis: int = 0) -> Expr:
    """The tensors one after another along a new axis."""
    return concat([expand_dims(x, axis) for x in _operands(tensors)], axis)


def split(x: Operand, indices_or_sections: int | Sequence[Dim], axis: int = 0) -> list[Expr]:
    """`x` cut into a number of equal parts, or before each of the given indices."""
    x = as_expr(x)
    axis = as_axis(axis, x.ndim)
    if not isinstance(indices_or_sections, int | np.integer):
        borders = itertools.pairwise([None, *indices_or_sections, None])
        return [x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in borders]
    count = int(indices_or_sections)
    if count < 1:
        raise ModelError(f"cannot split into {count} parts")
    return apply_many("Split", count, x, size_vector([x.shape[axis] // count] * count), axis=axis)


def tile(x: Operand, reps: Dim | Dims) -> Expr:
    """`x` repeated as a whole, `reps` times along each of its last axes."""
    x, counts = as_expr(x), as_dims(reps)
    x = expand_dims(x, range(len(counts) - x.ndim))
    return apply("Tile", x, size_vector([1] * (x.ndim - len(counts)) + counts))


def pad(
    x: Operand,
    pad_width: Dim | Dims | Sequence[Dims],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    constant_values: Operand = 0,
) -> Expr:
    """`x` with a border. `pad_width` is one amount, one (before, after) pair, or a pair for each axis."""
    x = as_expr(x)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ModelError(f"the mode must be constant, edge, reflect or wrap, not {mode!r}")
    given: list[Any] = as_dims(pad_width)  # type: ignore[arg-type]
    is_nested = any(isinstance(item, tuple | list | np.ndarray) for item in given)
    pairs = [as_dims(pair) for pair in given] if is_nested else [given]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ModelError(f"pad_width={pad_width!r} does not fit the shape {list(x.shape)}")
    pairs = pairs * x.ndim if len(pairs) == 1 else pairs
    amounts = size_vector([pair[side] for side in (0, -1) for pair in pairs])
    return apply("Pad", x, amounts, as_expr(constant_values, x.dtype) if mode == "constant" else None, mode=mode)


def convert(x: Operand, to: Layout, *, source: Layout | None = None) -> Expr:
    """`x` in another layout. It comes from `x.layout`, unless `source` says otherwise.

    NC4HW4 has the shape and the values of NCHW: how channels are packed in memory is up to the compiler.
    """
    x = as_expr(x)
    was_last, is_last = check_layout(source or x.layout) == "NHWC", check_layout(to) == "NHWC"
    if was_last == is_last or x.ndim < 3:
        y = apply("Identity", x)
    else:
        y = transpose(x, [0, *range(2, x.ndim), 1] if is_last else [0, -1, *range(1, x.ndim - 1)])
    y._layout = to
    return y
