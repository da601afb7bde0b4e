"""`x[key]`, by NumPy's rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.errors import ModelError
from strida.expr.dimensions import Dim, OpenSize, size_vector
from strida.expr.expression import Expr
from strida.expr.inference import Sketch, open_size
from strida.expr.promotion import as_expr
from strida.expr.recording import apply, const, record
from strida.expr.shapes import expand_dims, stack, transpose
from strida.expr.steps import Step
from strida.ir.dtypes import BOOL, INT64, is_integer

_END = 2**63 - 1  # ONNX clamps the bounds of a slice


class _Pick(NamedTuple):
    """An integer or an array of them in the key."""

    axis: int
    indices: Expr


def select(x: Expr, key: Any) -> Expr:
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise ModelError(f"the index has too many entries for the shape {list(x.shape)}")
    slices: dict[int, slice] = {}
    picks: list[_Pick] = []
    axis = 0
    for item in items:
        if item is None:
            x = expand_dims(x, axis)
        elif isinstance(item, slice):
            slices[axis] = item
        elif isinstance(item, Expr):
            indices = _true_positions(item, x.shape[axis:]) if item.dtype == BOOL else [item]
            picks += [_Pick(i, _checked(index, x.shape[i])) for i, index in enumerate(indices, axis)]
        axis += spare if item is Ellipsis else max(_axes_taken(item), 1)
    places = [place for place, item in enumerate(items) if isinstance(item, Expr)]
    return _picked(_sliced(x, slices), picks, adjacent=not places or places[-1] - places[0] < len(places))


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
    if mask._sketch.array is not None:
        return [const(row) for row in np.nonzero(mask._sketch.array)]
    return list(record(Step("NonZero", [mask]), [Sketch(INT64, (mask.ndim, open_size()))])[0])


def _checked(index: Expr, size: int | OpenSize) -> Expr:
    """Constants are checked here, and the rest when the model runs."""
    array = index._sketch.array
    if array is not None and isinstance(size, int) and (outside := array[(array < -size) | (array >= size)]).size:
        raise ModelError(f"the index {outside[0]} is out of range for an axis of size {size}")
    return as_expr(index, INT64)


def _sliced(x: Expr, slices: dict[int, slice]) -> Expr:
    rows = []
    for axis, part in slices.items():
        start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
        if not isinstance(step, int | np.integer) or step == 0:
            raise ModelError(f"the step of a slice is an integer other than 0, not {step!r}")
        if start is None and stop is None and step == 1:
            continue
        size = x.shape[axis]
        if step < 0 and isinstance(start, int) and isinstance(size, int) and start < -size:
            start = stop = 0  # NumPy gives nothing here, where ONNX would give the first element
        first, last = (0, _END) if step > 0 else (_END, -_END)
        rows.append((first if start is None else start, last if stop is None else stop, axis, step))
    return apply("Slice", x, *map(size_vector, zip(*rows, strict=True))) if rows else x


def _picked(x: Expr, picks: Sequence[_Pick], adjacent: bool) -> Expr:
    """The axes of the index arrays stand where the arrays did, or in front if other entries lay between them."""
    arrays: list[_Pick] = []
    for done, (axis, indices) in enumerate(picks):
        axis -= done - len(arrays)
        if indices.ndim:
            arrays.append(_Pick(axis, indices))
        else:
            x = apply("Gather", x, indices, axis=axis)
    if not arrays:
        return x
    if len(arrays) == 1 and adjacent:
        return apply("Gather", x, arrays[0].indices, axis=arrays[0].axis)
    axes = [pick.axis for pick in arrays]
    x = transpose(x, axes + [axis for axis in range(x.ndim) if axis not in axes])
    zero = sum(pick.indices * 0 for pick in arrays)  # adding it broadcasts the arrays with each other
    points = stack([pick.indices + zero for pick in arrays], -1)
    y, new, before = apply("GatherND", x, points), points.ndim - 1, axes[0] if adjacent else 0
    return transpose(y, [*range(new, new + before), *range(new), *range(new + before, y.ndim)])
