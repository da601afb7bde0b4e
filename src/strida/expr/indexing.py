"""`x[key]`, by NumPy's rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.errors import ModelError
from strida.expr.dimensions import Dim, OpenSize, size_vector
from strida.expr.expression import Expr
from strida.expr.promotion import as_expr
from strida.expr.recording import apply, const, record
from strida.expr.shapes import expand_dims, stack, transpose
from strida.expr.trace import TracedOp
from strida.ir.dtypes import BOOL, INT64, is_integer
from strida.ops.inference import AbstractValue, open_size

_END = 2**63 - 1  # ONNX clamps the bounds of a slice


class Pick(NamedTuple):
    """An integer or an array of them in the key."""

    axis: int
    indices: Expr


class Key(NamedTuple):
    """An index, taken apart. Its axes are those of the tensor once the new ones are in it."""

    new_axes: list[int]
    slices: dict[int, slice]  # those that may leave something out or reorder it
    picks: list[Pick]
    adjacent: bool  # no other entry lies between the picks


def select(x: Expr, key: Any) -> Expr:
    new_axes, slices, picks, adjacent = parse(key, x.shape)
    return _picked(sliced(expand_dims(x, new_axes), slices), picks, adjacent)


def parse(key: Any, shape: Sequence[int | OpenSize]) -> Key:
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise ModelError(f"the index has too many entries for the shape {list(shape)}")
    places = [place for place, item in enumerate(items) if isinstance(item, Expr)]
    parsed = Key([], {}, [], adjacent=not places or places[-1] - places[0] < len(places))
    axis, sizes = 0, list(shape)
    for item in items:
        if item is None:
            parsed.new_axes.append(axis)
            sizes.insert(axis, 1)
        elif isinstance(item, slice):
            step = 1 if item.step is None else item.step
            if not isinstance(step, int | np.integer) or step == 0:
                raise ModelError(f"the step of a slice is an integer other than 0, not {step!r}")
            if item.start is not None or item.stop is not None or step != 1:
                parsed.slices[axis] = slice(item.start, item.stop, int(step))
        elif isinstance(item, Expr):
            indices = _true_positions(item, sizes[axis:]) if item.dtype == BOOL else [item]
            parsed.picks.extend(Pick(i, _checked(index, sizes[i])) for i, index in enumerate(indices, axis))
        axis += spare if item is Ellipsis else max(_axes_taken(item), 1)
    return parsed


def _as_item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    index = const(item, INT64) if isinstance(item, list) and not item else as_expr(item)
    if not is_integer(index.dtype) and not (index.dtype == BOOL and index.ndim):
        raise ModelError(f"an index holds integers, or booleans along at least one axis, but this is {index!r}")
    return index


def _axes_taken(item: Any) -> int:
    if isinstance(item, Expr) and item.dtype == BOOL:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _true_positions(mask: Expr, sizes: Sequence[Dim]) -> list[Expr]:
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(mask.shape, sizes, strict=False)):
        raise ModelError(f"the mask {list(mask.shape)} does not fit the axes {list(sizes[: mask.ndim])}")
    if mask._abstract.array is not None:
        return [const(row) for row in np.nonzero(mask._abstract.array)]
    return list(record(TracedOp("NonZero", [mask]), [AbstractValue(INT64, (mask.ndim, open_size()))])[0])


def _checked(index: Expr, size: int | OpenSize) -> Expr:
    """Constants are checked here, and the rest when the model runs."""
    array = index._abstract.array
    if array is not None and isinstance(size, int) and (outside := array[(array < -size) | (array >= size)]).size:
        raise ModelError(f"the index {outside[0]} is out of range for an axis of size {size}")
    return as_expr(index, INT64)


def sliced(x: Expr, slices: dict[int, slice]) -> Expr:
    rows = []
    for axis, part in slices.items():
        start, stop, step = part.start, part.stop, part.step
        size = x.shape[axis]
        if step < 0 and isinstance(start, int) and isinstance(size, int) and start < -size:
            start = stop = 0  # NumPy gives nothing here, where ONNX would give the first element
        first, last = (0, _END) if step > 0 else (_END, -_END)
        rows.append((first if start is None else start, last if stop is None else stop, axis, step))
    return apply("Slice", x, *map(size_vector, zip(*rows, strict=True))) if rows else x


def _picked(x: Expr, picks: Sequence[Pick], adjacent: bool) -> Expr:
    """The axes of the index arrays stand where the arrays did, or in front if other entries lay between them."""
    arrays: list[Pick] = []
    for done, (axis, indices) in enumerate(picks):
        axis -= done - len(arrays)
        if indices.ndim:
            arrays.append(Pick(axis, indices))
        else:
            x = apply("Gather", x, indices, axis=axis)
    if not arrays:
        return x
    if len(arrays) == 1 and adjacent:
        return apply("Gather", x, arrays[0].indices, axis=arrays[0].axis)
    axes = [pick.axis for pick in arrays]
    x = transpose(x, axes + [axis for axis in range(x.ndim) if axis not in axes])
    points = as_points([pick.indices for pick in arrays])
    y, new, before = apply("GatherND", x, points), points.ndim - 1, axes[0] if adjacent else 0
    return transpose(y, [*range(new, new + before), *range(new), *range(new + before, y.ndim)])


def as_points(indices: Sequence[Expr]) -> Expr:
    """The indices of several axes, broadcast with each other and side by side along a last axis."""
    if len(indices) > 1:
        zero = sum(index * 0 for index in indices)
        indices = [index + zero for index in indices]
    return stack(indices, -1)
