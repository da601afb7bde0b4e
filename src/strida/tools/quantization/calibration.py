"""Finds the range and mean of each activation by running the float model, and fits 8-bit codes to it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.api import model_of
from strida.ir.dtypes import Array
from strida.tools.progress import counted
from strida.tools.quantization.editor import Editor, is_standard


class Grid(NamedTuple):
    """The values `(code - zero) * scale` for the codes 0 to 255."""

    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float) -> Grid:
        """Zero is always on the grid, so that padding is exact."""
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32((high - low) / 255))
        return cls(scale, round(-low / scale)) if scale > 1e-20 else cls(1 / 255, 0)

    def lies_within(self, low: float, high: float) -> bool:
        """Whether clipping to these bounds first would leave every code as it is."""
        return low / self.scale + self.zero < 0.5 and high / self.scale + self.zero > 254.5


class Statistics:
    """The finite values of one tensor, for each channel along `axis`. With no axis, it is all one channel."""

    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.low = self.high = self._sum = self._count = np.zeros(1)
        self.positions = 0  # the size of the largest map, if the axes are those of a convolution

    def observe(self, values: Array) -> None:
        others = tuple(axis for axis in range(values.ndim) if self.axis not in (axis, axis - values.ndim))
        finite = np.isfinite(values)
        values = np.where(finite, values, 0)
        self.low = np.minimum(self.low, values.min(others, initial=0))
        self.high = np.maximum(self.high, values.max(others, initial=0))
        self._sum = self._sum + values.sum(others, np.float64)
        self._count = self._count + finite.sum(others)
        self.positions = max(self.positions, math.prod(values.shape[2:]))

    def multiply(self, factors: Array) -> None:
        self.low, self.high, self._sum = self.low * factors, self.high * factors, self._sum * factors

    def mean(self) -> Array:
        return self._sum / np.maximum(self._count, 1)

    def grid(self) -> Grid:
        return Grid.covering(float(self.low.min()), float(self.high.max()))


def calibrate(
    editor: Editor, channel_axes: Mapping[str, int | None], samples: Sequence[Mapping[str, Any]]
) -> dict[str, Statistics]:
    model = model_of(editor.graph, {"outputs": list(channel_axes)})
    statistics = {name: Statistics(axis) for name, axis in channel_axes.items()}
    partners = _rectified_terms(editor)
    for feeds in counted("Calibrating", samples):
        tensors = model.run(feeds)
        for name, values in tensors.items():
            if (other := tensors.get(partners.get(name, ""))) is not None:
                # Where Relu discards the sum, a term only has to reach far enough down to cancel the other.
                values = np.where(values > -other, values, np.minimum(-other, 0))
            statistics[name].observe(values)
    return statistics


def _rectified_terms(editor: Editor) -> dict[str, str]:
    """Maps `a` to `b` if all that reads `a` is `Relu(a + b)`."""
    readers = editor.readers()
    partners: dict[str, str] = {}
    for add in editor.graph.nodes:
        if is_standard(add, "Add") and all(node and is_standard(node, "Relu") for node in readers[add.outputs[0]]):
            partners |= {term: other for term, other in (add.inputs, add.inputs[::-1]) if len(readers[term]) == 1}
    return partners
