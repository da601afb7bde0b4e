"""The transforms behind Winograd's convolution.

F(m, r) computes m outputs of an r-tap filter from m + r - 1 products, by evaluating both as polynomials at that
many points. Apart from 0 and infinity the points come in pairs, +p and -p, whose rows share most of their sums.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from strida.codegen.kernel.ir import Value
from strida.ir.dtypes import Array

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity, last


class Transform(NamedTuple):
    """outputs = result @ ((weights @ filter) * (data @ inputs)), for an even number of points or a single one."""

    data: Array
    weights: Array
    result: Array

    @property
    def points(self) -> int:
        return len(self.data)

    def of_inputs(self, inputs: Sequence[Value]) -> list[Value]:
        """`data @ inputs`. The rows for +p and -p differ only in the sign of every other term."""
        if self.points == 1:
            return list(inputs)
        first, last = (_weighted_sum(zip(row, inputs, strict=True)) for row in self.data[[0, -1]])
        middle: list[Value] = []
        for plus, minus in zip(self.data[1:-1:2], self.data[2:-1:2], strict=True):
            same, opposite = (
                _weighted_sum((a, x) for a, b, x in zip(plus, minus, inputs, strict=True) if a == sign * b)
                for sign in (1, -1)
            )
            middle += [same + opposite, same - opposite]
        return [first, *middle, last]

    def of_products(self, products: Sequence[Value]) -> list[Value]:
        """`result @ products`. Even rows need only the sum of each pair, and odd rows the difference."""
        if self.points == 1:
            return list(products)
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _weighted_sum(
                [(row[0], products[0]), *zip(row[1:-1:2], by_parity[power % 2], strict=True), (row[-1], products[-1])]
            )
            for power, row in enumerate(self.result)
        ]


@functools.cache
def transform(outputs: int, taps: int) -> Transform:
    finite = _POINTS[: outputs + taps - 2]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    data = np.linalg.inv(evaluation(len(finite) + 1)).T
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in data])[:, None]  # leaves small, exact numbers
    return Transform(np.round(data / scales, 9), evaluation(taps) * scales, evaluation(outputs).T)


def _weighted_sum(terms: Iterable[tuple[float, Value]]) -> Value:
    """Starts from a term whose factor is 1 if there is one, and multiplies only where it must."""
    (factor, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    if factor != 1:
        total = total * float(factor)
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = value.builder.fma(value, float(factor), total)
    return total
