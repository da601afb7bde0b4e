"""`x.at[key].set(v)` and `.add(v)`. Each is one ScatterND on `x` itself, which the compiler can do in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from strida.errors import ModelError
from strida.expr.arithmetic import where
from strida.expr.dimensions import size_scalar
from strida.expr.elementwise import clip
from strida.expr.expression import Expr, Operand
from strida.expr.indexing import Key, as_points, parse, sliced
from strida.expr.promotion import as_expr
from strida.expr.recording import apply
from strida.expr.shapes import arange, broadcast_to, expand_dims, squeeze
from strida.ir.dtypes import INT64


@dataclass(frozen=True, eq=False)
class Indexer:
    """`x.at`, which waits for a key."""

    _x: Expr

    def __getitem__(self, key: Any) -> Selection:
        return Selection(self._x, key)


@dataclass(frozen=True, eq=False)
class Selection:
    """The elements that `x[key]` reads. The methods give a new expression, and leave `x` as it is."""

    _x: Expr
    _key: Any

    def set(self, value: Operand) -> Expr:
        """`x` with `value` in place of these elements. Of an element that is named twice, the last value stays."""
        return _update(self._x, self._key, value, "none")

    def add(self, value: Operand) -> Expr:
        """`x` with `value` added to these elements, as often as each is named."""
        return _update(self._x, self._key, value, "add")


def _update(x: Expr, index: Any, value: Operand, reduction: Literal["none", "add"]) -> Expr:
    key, values = parse(index, x.shape), as_expr(value, x.dtype)
    wide = expand_dims(x, key.new_axes)  # only its sizes are read
    depth = 1 + max([*key.slices, *(pick.axis for pick in key.picks)], default=-1)
    indices, rank = _indices(wide, key, depth)
    own = [indices[axis] for axis in range(depth) if axis not in key.new_axes]
    points = as_points(own) if own else None
    leading = [1] * rank if points is None else points.shape[:-1]
    values = _fitted(values, [*leading, *wide.shape[depth:]])
    values = squeeze(values, [rank + axis - depth for axis in key.new_axes if axis >= depth])
    if points is None:
        values = squeeze(values, range(rank))
        return x + values if reduction == "add" else where(True, values, x)  # which keeps the layout of `x`
    return apply("ScatterND", x, points, values, reduction=reduction)


def _indices(x: Expr, key: Key, depth: int) -> tuple[dict[int, Expr], int]:
    """Along each of the first `depth` axes, the places that are selected; and the rank to which they broadcast."""
    picked = dict(key.picks)
    ranged = [axis for axis in range(depth) if axis not in picked]
    width = max((index.ndim for index in picked.values()), default=0)
    before = min(picked, default=0) if key.adjacent else 0
    rank = len(ranged) + width

    def spread(index: Expr, end: int) -> Expr:
        return expand_dims(index, [axis for axis in range(rank) if not end - index.ndim <= axis < end])

    indices = {axis: spread(index, before + width) for axis, index in picked.items()}
    for place, axis in enumerate(ranged):
        places = _places(x, axis, key.slices[axis]) if axis in key.slices else arange(x.shape[axis])
        indices[axis] = spread(places, 1 + place + (width if place >= before else 0))
    return indices, rank


def _places(x: Expr, axis: int, part: slice) -> Expr:
    size, count = size_scalar(x.shape[axis]), sliced(x, {axis: part}).shape[axis]
    first: Operand
    if part.start is None:
        first = 0 if part.step > 0 else size - 1
    else:
        start = size_scalar(part.start)
        first = clip(start + as_expr(start < 0, INT64) * size, 0, size - 1)
    places: Expr = arange(count) * part.step + first
    return places


def _fitted(values: Expr, shape: list[Any]) -> Expr:
    spare = max(values.ndim - len(shape), 0)  # as in NumPy, axes of size 1 in front do no harm
    try:
        return broadcast_to(squeeze(values, range(spare)), shape)
    except ModelError:
        raise ModelError(f"cannot broadcast the values {list(values.shape)} to the selection {shape}") from None
