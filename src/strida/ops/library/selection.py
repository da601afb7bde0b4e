"""Operators that pick a subset of their input one element after another, and so run on the host."""

from __future__ import annotations

import numpy as np

from strida.errors import ModelError
from strida.ir.dtypes import INT64, STRING, Array
from strida.ops.registry import host_operator


@host_operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(
            f"needs boxes [batch, boxes, 4] and scores [batch, classes, boxes], "
            f"not {list(boxes.shape)} and {list(scores.shape)}"
        )
    limit = 0 if max_output_boxes_per_class is None else max_output_boxes_per_class.item()
    overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
    eligible = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    rows = []
    for batch, label in np.argwhere(eligible.any(-1)):
        candidates = np.flatnonzero(eligible[batch, label])
        ranked = candidates[np.argsort(-scores[batch, label, candidates], kind="stable")]
        rows += [(batch, label, box) for box in ranked[_survivors(corners[batch, ranked], overlap, limit)]]
    return np.array(rows, INT64).reshape(-1, 3)


def _survivors(corners: Array, overlap: float, limit: int) -> list[int]:
    """Which of the boxes, given best first, stay. Each one that does is compared with all later ones at once."""
    top, left, bottom, right = np.ascontiguousarray(corners.T)
    kept: list[int] = []
    alive, best = np.ones(len(corners), bool), 0
    with np.errstate(all="ignore"):  # boxes without area give NaN, which suppresses nothing
        areas = (bottom - top) * (right - left)
        while len(kept) < limit and alive[best]:
            kept.append(best)
            height = np.minimum(bottom[best:], bottom[best]) - np.maximum(top[best:], top[best])
            width = np.minimum(right[best:], right[best]) - np.maximum(left[best:], left[best])
            shared = np.maximum(height, 0) * np.maximum(width, 0)
            alive[best:] &= ~(shared / (areas[best:] + areas[best] - shared) > overlap)
            alive[best] = False
            best += int(alive[best:].argmax())
    return kept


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
