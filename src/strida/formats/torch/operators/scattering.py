"""Operators that give a tensor with some of its elements replaced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strida.formats.torch.emitter import Emitter, Operand, Size, Value, is_constant
from strida.formats.torch.operators.indexing import by_axis, selection_of
from strida.formats.torch.rules import NotCovered, translates
from strida.ir.dtypes import BOOL, INT64, highest, lowest

_END = 2**63 - 1
_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _along(x: Value, dim: int, positions: Value, content: Value, reduction: str | None = None) -> Value:
    """Writes to the slices of `x` at a vector of positions. State that is changed this way is changed in place."""
    g, axis = x.g, x.axis(dim)
    sizes = [g.op("Size", positions) if n == axis else size for n, size in enumerate(x.sizes)]
    places = positions.to(INT64).reshape([-1, *[1] * (x.rank - axis - 1)]).expand(sizes)
    return g.op("ScatterElements", x, places, content.to(x.dtype).expand(sizes), axis=axis, reduction=reduction)


@translates("slice_scatter")
def slice_scatter(
    g: Emitter, x: Value, part: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    start, end = start or 0, _END if end is None else end
    if part.shape == x.shape:
        return part
    if not is_constant(step, 1):
        return _along(x, dim, g.arange(x.size(dim)).slice(0, start, end, step), part)
    rest = x.slice(dim, start).slice(dim, part.size(dim))
    return g.op("Concat", x.slice(dim, 0, start), part.to(x.dtype), rest, axis=dim)


@translates("select_scatter")
def select_scatter(g: Emitter, x: Value, part: Value, dim: int, index: Size) -> Value:
    axis = x.axis(dim)
    return _along(x, axis, g.vector([index]), part.unsqueeze(axis))


@translates("index_put", "_unsafe_index_put")
def index_put(g: Emitter, x: Value, indices: Sequence[Value | None], content: Value, accumulate: bool = False) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (axis, first), reduction = given[0], "add" if accumulate else None
    if len(given) == 1 and first.dtype == BOOL and set(content.shape) <= {1}:
        mask, value = first.unsqueeze(*range(first.rank, x.rank - axis)), content.to(x.dtype).reshape([])
        return g.where(mask, x + value if accumulate else value, x)
    found = by_axis(g, indices)
    rank = x.rank - len(found) + max(rank for _, rank in found.values())
    content = content.squeeze(*range(content.rank - rank)).unsqueeze(*range(rank - content.rank)).to(x.dtype)
    if len(found) == 1 and rank == x.rank:
        return _along(x, axis, found[axis][0], content, reduction)
    selection = selection_of(x, found)
    updates = g.op("Expand", content.permute(np.argsort(selection.result_order).tolist()), selection.shape)
    written = g.op("ScatterND", x.permute(selection.order), selection.tuples, updates, reduction=reduction)
    return written.permute(np.argsort(selection.order).tolist())


@translates("index_copy")
def index_copy(g: Emitter, x: Value, dim: int, positions: Value, content: Value) -> Value:
    return _along(x, dim, positions, content)


@translates("index_add")
def index_add(g: Emitter, x: Value, dim: int, positions: Value, content: Value, alpha: Operand = 1) -> Value:
    return _along(x, dim, positions, content * alpha, "add")


@translates("index_fill")
def index_fill(g: Emitter, x: Value, dim: int, positions: Value, value: Operand) -> Value:
    return _along(x, dim, positions, g.cast(value, x.dtype))


@translates("scatter")
def scatter(g: Emitter, x: Value, dim: int, places: Value, content: Operand, reduce: str | None = None) -> Value:
    updates = g.cast(content, x.dtype)
    if not x.rank:
        raise NotCovered("on a tensor without axes")
    if not (updates.variable and updates.rank):
        updates = updates.expand(places.sizes)
    elif updates.shape != places.shape:
        updates = g.op("Slice", updates, [0] * places.rank, places.sizes)
    return g.op("ScatterElements", x, places, updates, axis=dim, reduction=reduce and _REDUCTIONS[reduce])


@translates("scatter_add")
def scatter_add(g: Emitter, x: Value, dim: int, places: Value, content: Value) -> Value:
    return scatter(g, x, dim, places, content, "add")


@translates("scatter_reduce")
def scatter_reduce(
    g: Emitter, x: Value, dim: int, places: Value, content: Value, reduce: str, include_self: bool = True
) -> Value:
    def filled(number: float) -> Value:
        return replace(g.constant(number, x.dtype).expand(x.sizes), variable=x.variable)

    neutral = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(reduce, 0)
    base = x if include_self else replace(scatter(g, x, dim, places, neutral), variable=x.variable)
    result = scatter(g, base, dim, places, content, reduce)
    if reduce != "mean":
        return result
    counts = g.op("Max", scatter(g, filled(include_self), dim, places, 1, "add"), g.constant(1, x.dtype))
    return (result - g.op("Mod", result, counts) if x.dtype.kind == "i" else result) / counts


@translates("masked_scatter")
def masked_scatter(g: Emitter, x: Value, mask: Value, content: Value) -> Value:
    spread = mask.expand(x.sizes)
    flat = spread.reshape([-1]).to(INT64)
    # The first element is a spare one, which the places outside the mask read.
    source = g.op("Concat", g.constant([0], x.dtype), content.reshape([-1]), axis=0)
    taken = g.op("Gather", source, g.op("CumSum", flat, 0) * flat)
    return g.where(spread, g.op("Reshape", taken, g.op("Shape", spread), allowzero=1), x)
