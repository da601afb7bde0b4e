"""Operators that pick a subset of their input one element after another."""

from __future__ import annotations

import numpy as np

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import BOOL, FLOAT32, INT64, STRING, Array
from strida.ir.primitives import Suppress
from strida.ir.tensor import Tensor, apply, as_tensor, empty
from strida.ops.known import known_size, measure_beside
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
    if (scores.rank, boxes.rank) != (3, 3) or not all(map(guards.equal, boxes.shape, (*scores.shape[::2], 4))):
        raise ModelError(
            f"needs boxes [batch, boxes, 4] and scores [batch, classes, boxes], "
            f"not {list(boxes.shape)} and {list(scores.shape)}"
        )
    batch, classes, count = scores.shape
    limit = 0 if max_output_boxes_per_class is None else known_size(max_output_boxes_per_class)
    if scores.is_empty or guards.less(limit, 1):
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
    room = batch * classes * guards.smaller(limit, count)
    found = Suppress(INT64, (1 + room,), (scores, eligible, corners, overlap)).tensor
    total, (found,) = measure_beside(found.select(0, 0), found)
    flat = found.slice(0, 1, total).unsqueeze(1)
    return build.concat([flat / (classes * count), apply("rem", flat / count, classes), apply("rem", flat, count)], 1)


@host_operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    if axis is None:
        x, axis = x.ravel(), 0
    # NumPy cannot compare slices of objects, so strings are replaced by their rank.
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype == STRING else x
    _, first, inverse, counts = np.unique(keys, True, True, True, None if x.ndim == 1 else axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis), first.astype(INT64), inverse.ravel().astype(INT64), counts.astype(INT64)
