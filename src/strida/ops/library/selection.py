"""Operators that pick a subset of their input one element after another."""

from __future__ import annotations

import numpy as np

from strida.errors import ModelError
from strida.ir import build, flow, guards
from strida.ir.dtypes import BOOL, FLOAT32, INT64, STRING, UINT8, Array
from strida.ir.primitives import Suppress
from strida.ir.sizes import Size, minimum
from strida.ir.tensor import Tensor, apply, as_tensor, empty
from strida.ops.context import NeedsHost
from strida.ops.known import known_size, measure
from strida.ops.library.indexing import true_positions
from strida.ops.registry import host_operator, operator


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if (scores.rank, boxes.rank) != (3, 3) or not all(map(guards.match, boxes.shape, (*scores.shape[::2], 4))):
        raise ModelError(
            f"needs boxes [batch, boxes, 4] and scores [batch, classes, boxes], "
            f"not {list(boxes.shape)} and {list(scores.shape)}"
        )
    batch, classes, count = scores.shape
    limit = 0 if max_output_boxes_per_class is None else known_size(max_output_boxes_per_class)
    if scores.is_empty or not guards.within(1, limit):
        return empty((0, 3), INT64)
    boxes, scores = boxes.cast(FLOAT32), scores.cast(FLOAT32)
    overlap = as_tensor(iou_threshold if iou_threshold is not None else 0, FLOAT32).cast(FLOAT32).reshape(())
    eligible = build.full(scores.shape, 1, BOOL)
    if score_threshold is not None:
        eligible = scores > score_threshold.cast(FLOAT32).reshape(())
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = build.concat([apply("min", first, second), apply("max", first, second)], 2)
    guards.expect_some(batch * classes, 1)
    room = batch * classes * minimum([limit, count])
    found = Suppress(INT64, (1 + room,), (scores, eligible, corners, overlap)).tensor
    flat = found.slice(0, 1, measure(found.select(0, 0), room)).unsqueeze(1)
    return build.concat([flat / (classes * count), apply("rem", flat / count, classes), apply("rem", flat, count)], 1)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, axis = (x.reshape((x.size,)), 0) if axis is None else (x, x.axis(axis))
    if x.is_empty:
        raise NeedsHost("its input is empty")
    length = x.shape[axis]
    rows = x.move_axis(axis, 0).reshape((length, x.size // length))
    order = _lexical_order(rows.cast(UINT8) if rows.dtype == BOOL else rows)
    # Each row beside the one before it. NaNs count as one value.
    these, those = (
        build.take(rows, build.take(order, apply("max", build.arange(length, -n), 0), 0), 0) for n in (0, 1)
    )
    differs = these.ne(those) & (these.eq(these) | those.eq(those))
    is_new = build.reduce("max", differs, [1], keep=False) | build.arange(length).eq(0)
    starts = true_positions(is_new)
    count = starts.size
    ends = build.take(starts, apply("min", build.arange(count, 1), count - 1), 0)
    first, counts = build.take(order, starts, 0), build.where(ends > starts, ends, length) - starts
    inverse = _placed(build.scan("add", is_new.cast(INT64), 0) - 1, order)
    if not sorted:
        seen = build.scan("add", _placed(is_new.cast(INT64), order), 0) - 1  # distinct rows before each, in x
        ranks = build.take(seen, first, 0)
        first, counts, inverse = _placed(first, ranks), _placed(counts, ranks), build.take(ranks, inverse, 0)
    return build.take(x, first, axis), first, inverse, counts


def _lexical_order(rows: Tensor) -> Tensor:
    """One stable sort for each column, from the last to the first."""
    length, columns = rows.shape

    def by_column(counter: Size, orders: list[Tensor]) -> flow.Trip:
        keys = build.take(rows.select(1, columns - 1 - counter), orders[0], 0)
        return flow.Trip([build.take(orders[0], build.argsort(keys, 0, length, descending=False), 0)])

    if columns == 1:
        return build.argsort(rows.select(1, 0), 0, length, descending=False)
    return flow.loop(by_column, [build.arange(length)], columns)[0][0]


def _placed(values: Tensor, permutation: Tensor) -> Tensor:
    return build.scatter(build.full(values.shape, 0, values.dtype), [permutation], values, distinct=True)


@host_operator("Unique")
def unique_on_host(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    if axis is None:
        x, axis = x.ravel(), 0
    # NumPy cannot compare slices of objects, so strings are replaced by their rank.
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype == STRING else x
    _, first, inverse, counts = np.unique(keys, True, True, True, None if x.ndim == 1 else axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis), first.astype(INT64), inverse.ravel().astype(INT64), counts.astype(INT64)
