"""Finds the range of each activation by running the float model, and fits 8-bit codes to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.api import model_of
from strida.ir.graph import Graph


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


def calibrate(graph: Graph, names: Sequence[str], samples: Sequence[Mapping[str, Any]]) -> dict[str, Grid]:
    model = model_of(graph, {"outputs": names})
    ranges = dict.fromkeys(names, (0.0, 0.0))
    for feeds in samples:
        for name, values in model.run(feeds).items():
            (low, high), finite = ranges[name], values[np.isfinite(values)]
            ranges[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
    return {name: Grid.covering(*bounds) for name, bounds in ranges.items()}
