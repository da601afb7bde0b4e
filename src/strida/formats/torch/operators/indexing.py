"""Operators that read at positions which tensors give."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from strida.formats.torch.emitter import Emitter, Size, Value
from strida.formats.torch.rules import NotCovered, translates
from strida.ir.dtypes import BOOL, INT64, UINT8


class Selection(NamedTuple):
    """What `x[indices]` picks, in the terms of ONNX's GatherND and ScatterND."""

    order: list[int]  # of the axes of x, with the indexed ones first
    tuples: Value  # [..., indexed axes]
    shape: Value  # of the selection, in that order
    result_order: list[int]  # from that order to PyTorch's, where adjacent indexed axes keep their place


def by_axis(g: Emitter, indices: Sequence[Value | None]) -> dict[int, tuple[Value, int]]:
    """The integer index for each axis that has one, and its rank. A mask gives one for each of its axes."""
    found, axis = dict[int, tuple[Value, int]](), 0
    for index in indices:
        if index is not None and index.dtype in (BOOL, UINT8):
            if not index.rank:
                raise NotCovered("with a single boolean as an index")
            positions = g.op("NonZero", index)
            found |= {axis + n: (g.op("Gather", positions, n), 1) for n in range(index.rank)}
            axis += index.rank - 1
        elif index is not None:
            found[axis] = index.to(INT64), index.rank
        axis += 1
    return found


def selection_of(x: Value, indices: dict[int, tuple[Value, int]]) -> Selection:
    g, axes, rest = x.g, list(indices), [axis for axis in range(x.rank) if axis not in indices]
    rank = max(rank for _, rank in indices.values())
    common = g.op("Shape", functools.reduce(operator.add, (index for index, _ in indices.values())))
    tuples = g.op("Concat", *(g.op("Expand", index, common).unsqueeze(-1) for index, _ in indices.values()), axis=-1)
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(rest))]
    return Selection(axes + rest, tuples, g.op("Concat", common, list(map(x.size, rest)), axis=0), result_order)


@translates("index", "_unsafe_index")
def index(g: Emitter, x: Value, indices: Sequence[Value | None]) -> Value:
    found = by_axis(g, indices)
    if len(found) == 1:
        ((axis, (positions, _)),) = found.items()
        return g.op("Gather", x, positions, axis=axis)
    selection = selection_of(x, found)
    return g.op("GatherND", x.permute(selection.order), selection.tuples).permute(selection.result_order)


@translates("embedding")
def embedding(g: Emitter, table: Value, indices: Value, *for_gradients: Any) -> Value:
    return g.op("Gather", table, indices)


@translates("index_select")
def index_select(g: Emitter, x: Value, dim: int, indices: Value) -> Value:
    return g.op("Gather", x, indices if indices.rank else indices.unsqueeze(0), axis=dim) if x.rank else x


@translates("gather")
def gather(g: Emitter, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    if not (x.rank and indices.rank):
        return g.op("Gather", x.reshape([-1]), indices)
    return g.op("GatherElements", x, indices, axis=dim)


@translates("take_along_dim")
def take_along(g: Emitter, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return g.op("Gather", x.reshape([-1]), indices.reshape([-1]))

    def spread(a: Value, like: Value) -> Value:
        return a.expand([1 if axis == x.axis(dim) else size for axis, size in enumerate(like.sizes)])

    return g.op("GatherElements", spread(x, indices), spread(indices, x), axis=dim)


@translates("take")
def take(g: Emitter, x: Value, indices: Value) -> Value:
    return g.op("Gather", x.reshape([-1]), indices)


@translates("nonzero")
def nonzero(g: Emitter, x: Value) -> Value:
    return g.op("NonZero", x).permute([1, 0])


@translates("nonzero_numpy", "where.default")
def nonzero_by_axis(g: Emitter, x: Value) -> list[Value]:
    positions = g.op("NonZero", x if x.rank else x.unsqueeze(0))
    return [g.op("Gather", positions, axis) for axis in range(len(g.results))]


@translates("masked_select")
def masked_select(g: Emitter, x: Value, mask: Value) -> Value:
    return g.op("Compress", x.expand(mask.sizes), mask.expand(x.sizes).reshape([-1]))


@translates("one_hot")
def one_hot(g: Emitter, x: Value, num_classes: Size = -1) -> Value:
    if isinstance(num_classes, int) and num_classes < 0:
        num_classes = g.op("ReduceMax", x, keepdims=0) + 1
    return x.unsqueeze(-1).equals(g.arange(num_classes))


@translates("searchsorted.Tensor")
def search_sorted(
    g: Emitter, bounds: Value, x: Value, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Value:
    """Counts the bounds below each element."""
    dtype = max(bounds.dtype, x.dtype, key=lambda each: (each.kind not in "iu", each.itemsize))
    rows, points = bounds.to(dtype).unsqueeze(*[-2] * (bounds.rank > 1)), x.to(dtype).unsqueeze(-1)
    beyond = g.op("Greater" if right or side == "right" else "GreaterOrEqual", rows, points)
    return g.op("ReduceSum", g.op("Not", beyond).to(INT64), [-1], keepdims=0)


@translates("bucketize.Tensor")
def bucketize(g: Emitter, x: Value, bounds: Value, out_int32: bool = False, right: bool = False) -> Value:
    return search_sorted(g, bounds, x, right=right)


@translates("repeat_interleave.Tensor")
def repeated_positions(g: Emitter, counts: Value, output_size: Size | None = None) -> Value:
    ends = g.op("CumSum", counts.to(INT64), 0)
    total = g.op("ReduceSum", counts.to(INT64), keepdims=0) if output_size is None else output_size
    return g.op("ReduceSum", g.op("LessOrEqual", ends, g.arange(total).unsqueeze(1)).to(INT64), [1], keepdims=0)


@translates("repeat_interleave.self_Tensor")
def repeat_by_counts(
    g: Emitter, x: Value, counts: Value, dim: int | None = None, output_size: Size | None = None
) -> Value:
    positions = repeated_positions(g, counts.expand([x.count if dim is None else x.size(dim)]), output_size)
    return g.op("Gather", x.reshape([-1]) if dim is None else x, positions, axis=dim or 0)
