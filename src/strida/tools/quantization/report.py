"""What quantising did to a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strida.runtime.model import Model


@dataclass(frozen=True)
class OutputChange:
    """How far one output moved, on the input where it moved most. None: it changed shape, or is not a number."""

    name: str
    cosine: float | None  # the similarity to the original, where 1 is the same direction
    max_error: float | None  # the largest difference in any element


@dataclass(frozen=True)
class QuantizationReport:
    original_bytes: int
    quantized_bytes: int
    weights: int  # the tensors that are now stored as integers
    integer_layers: int  # the convolutions and matrix products whose input is 8-bit too
    measured_on: Literal["samples", "calibration", "made-up inputs"]
    outputs: list[OutputChange]

    def __str__(self) -> str:
        share = self.quantized_bytes / max(self.original_bytes, 1)
        lines = [
            f"{self.original_bytes:,} bytes -> {self.quantized_bytes:,} bytes ({share:.0%})",
            f"{self.weights} weights quantised, {self.integer_layers} layers computed in integers",
            f"Change in each output, on the {self.measured_on}:",
        ]
        for change in self.outputs:
            if change.cosine is None:
                lines.append(f"  {change.name}: cannot be compared")
            else:
                lines.append(f"  {change.name}: cosine {change.cosine:.5f}, largest error {change.max_error:.3g}")
        return "\n".join(lines)


def measure_changes(original: Model, quantized: Model, samples: Iterable[Mapping[str, Any]]) -> list[OutputChange]:
    found: dict[str, list[tuple[float, float] | None]] = {info.name: [] for info in original.outputs}
    for feeds in samples:
        before, after = original.run(feeds), quantized.run(feeds)
        for name, distances in found.items():
            distances.append(_distance(before[name], after[name]))
    changes = []
    for name, distances in found.items():
        if None in distances:
            changes.append(OutputChange(name, None, None))
        else:
            cosines, errors = np.array(distances).T
            changes.append(OutputChange(name, float(cosines.min()), float(errors.max())))
    return changes


def _distance(before: Any, after: Any) -> tuple[float, float] | None:
    """The cosine similarity and the largest difference. Infinities and NaNs must match, and are left out."""
    if not isinstance(before, np.ndarray) or before.dtype.kind in "OUSc" or before.shape != after.shape:
        return None
    old, new = before.astype(np.float64).ravel(), after.astype(np.float64).ravel()
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return None
    old, new = old[finite], new[finite]
    error = float(np.abs(new - old).max(initial=0))
    lengths = float(np.linalg.norm(old) * np.linalg.norm(new))
    return min(float(old @ new) / lengths, 1.0) if lengths else float(error == 0), error
