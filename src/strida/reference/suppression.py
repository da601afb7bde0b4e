"""Non-maximum suppression in NumPy."""

import numpy as np

from strida.ir.dtypes import Array


def survivors(scores: Array, eligible: Array, corners: Array, overlap: Array, limit: int) -> list[int]:
    """See `strida.ir.primitives.Suppress`."""
    kept: list[int] = []
    for batch, label in np.argwhere(eligible.any(-1)):
        backwards = np.flatnonzero(eligible[batch, label])[::-1]
        ranked = backwards[np.argsort(scores[batch, label, backwards], kind="stable")][::-1]
        first = (batch * scores.shape[1] + label) * scores.shape[2]
        kept += (first + ranked[_of_one_class(corners[batch, ranked], overlap, limit)]).tolist()
    return kept


def _of_one_class(corners: Array, overlap: Array, limit: int) -> list[int]:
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
