"""How close one output stays to its original over several samples, in measures that an offset cannot flatter."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from strida.ir.dtypes import BOOL, Array, is_integer

_SCORES_RANK = 3  # [batch, position, class]; the last axis of a larger tensor is rarely one of classes


class Similarity:
    """A row is the last axis that is longer than 1. Outputs of a single value make one row between them."""

    def __init__(self) -> None:
        self.comparable = True  # no sample changed shape or held anything but numbers
        self.lost_values = False  # NaNs or infinities came or went
        self.cosine = 1.0  # of the sample where it is lowest
        self.max_error = 0.0
        self.choices = self._same_choices = 0  # rows of scores, or elements that are labels already
        self._products = np.zeros((2, 2))  # of the centred rows, old and new, with each other
        self._singles: list[Array] = []

    def observe(self, before: Any, after: Any) -> None:
        numeric = all(isinstance(x, np.ndarray) and x.dtype.kind not in "OUSc" for x in (before, after))
        if not numeric or before.shape != after.shape:
            self.comparable = False
            return
        old, new = pair = np.array([before.ravel(), after.ravel()], np.float64)
        finite = np.isfinite(pair).all(0)
        if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
            self.comparable, self.lost_values = False, True
            return
        if not finite.any():
            return
        width = next((size for size in reversed(before.shape) if size != 1), 1)
        are_labels = before.dtype == BOOL or (is_integer(before.dtype) and before.itemsize > 1)
        if are_labels or (width > 1 and (before.ndim <= _SCORES_RANK or math.prod(before.shape[1:]) == width)):
            chosen = pair if are_labels else pair.reshape(2, -1, width).argmax(-1)
            self.choices += chosen.shape[1]
            self._same_choices += int((chosen[0] == chosen[1]).sum())
        pair[:, ~finite] = 0
        self.cosine = min(self.cosine, _cosine(pair @ pair.T))
        self.max_error = max(self.max_error, float(np.abs(new - old).max()))
        if are_labels:
            return
        if width == 1:
            self._singles.append(pair)
        else:
            self._products += _centred_products(pair.reshape(2, -1, width), finite.reshape(-1, width))

    @property
    def top1_agreement(self) -> float | None:
        return self._same_choices / self.choices if self.choices else None

    @property
    def centred_cosine(self) -> float | None:
        """None if the original does not vary, as a single number does not."""
        products = self._all_products()
        return _cosine(products) if products[0, 0] else None

    @property
    def noise(self) -> float:
        """The power of the centred error, as a share of the original's. For labels, the share that changed."""
        (old, both), (_, new) = self._all_products()
        if self.lost_values:
            return math.inf
        if old:
            return max(float((old - 2 * both + new) / old), 0.0)
        return 1 - self._same_choices / self.choices if self.choices else 0.0

    def _all_products(self) -> Array:
        if not self._singles:
            return self._products
        row = np.hstack(self._singles)[:, None]
        return self._products + _centred_products(row, np.ones(row.shape[1:], bool))


def _centred_products(rows: Array, finite: Array) -> Array:
    means = rows.sum(-1, keepdims=True) / np.maximum(finite.sum(-1, keepdims=True), 1)
    centred = ((rows - means) * finite).reshape(2, -1)
    return np.asarray(centred @ centred.T)


def _cosine(products: Array) -> float:
    (old, both), (_, new) = products.tolist()
    return min(float(both) / math.sqrt(old) / math.sqrt(new), 1.0) if old and new else float(old == new)
