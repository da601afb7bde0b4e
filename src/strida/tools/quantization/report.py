"""What quantising did to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from strida.runtime.model import Model
from strida.tools.progress import counted
from strida.tools.similarity import Similarity

_LEAST_COSINE = 0.9
_LEAST_AGREEMENT, _FEWEST_CHOICES = 0.5, 10  # fewer choices than that may all have been close calls
_SHOWN = 8


@dataclass(frozen=True)
class OutputChange:
    """How far one output moved. None: the measure does not apply, as none does to an output that changed shape."""

    name: str
    cosine: float | None  # the similarity to the original on the worst sample; a common offset drives it towards 1
    max_error: float | None  # the largest difference in any element
    centred_cosine: float | None = None  # over all the samples, with each row's mean removed
    top1_agreement: float | None = None  # the share of rows whose largest element is still the same one
    damaged: bool = False

    def __str__(self) -> str:
        measures = [
            ("centred cosine", self.centred_cosine, ".4f"),
            ("top-1 agreement", self.top1_agreement, ".1%"),
            ("cosine", self.cosine, ".5f"),
            ("largest error", self.max_error, ".3g"),
        ]
        text = ", ".join(f"{label} {value:{form}}" for label, value, form in measures if value is not None)
        otherwise = "its NaNs or infinities differ" if self.damaged else "cannot be compared"
        return f"{self.name}: {text or otherwise}"


@dataclass(frozen=True)
class QuantizationReport:
    original_bytes: int
    quantized_bytes: int
    weights: int  # the tensors that are now stored as integers
    integer_layers: int  # the convolutions and matrix products whose input is 8-bit too
    measured_on: Literal["samples", "calibration", "made-up inputs"]
    outputs: list[OutputChange]
    samples: int = 0  # how many the outputs were compared on
    four_bit_share: float = 0.0  # of the values in the quantised weights, embedding tables aside
    kept_at_8_bits: list[str] = field(default_factory=list)  # the layers that 4 bits would harm most
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([*self.lines(), *(f"WARNING: {warning}" for warning in self.warnings)])

    def lines(self) -> list[str]:
        """All but the warnings. Of many outputs, those that moved most."""
        share = self.quantized_bytes / max(self.original_bytes, 1)
        lines = [
            f"{self.original_bytes:,} bytes -> {self.quantized_bytes:,} bytes ({share:.0%})",
            f"{self.weights} weights quantised, {self.integer_layers} layers computed in integers",
        ]
        if self.four_bit_share:
            kept = f"; {len(self.kept_at_8_bits)} sensitive layer(s) keep 8" if self.kept_at_8_bits else ""
            lines.append(f"{self.four_bit_share:.0%} of the layers' values have 4 bits{kept}")
        shown = self.outputs
        if len(shown) > _SHOWN:
            shown = [shown[0], *sorted(shown[1:], key=lambda x: (not x.damaged, x.centred_cosine or 1))[: _SHOWN - 1]]
        lines.append(f"Change in each output, on the {self.measured_on} ({self.samples}):")
        lines += [f"  {change}" for change in shown]
        if rest := len(self.outputs) - len(shown):
            lines.append(f"  and {rest} more, which changed less")
        return lines


def measure_changes(original: Model, quantized: Model, samples: Sequence[Mapping[str, Any]]) -> list[OutputChange]:
    found = {info.name: Similarity() for info in original.outputs}
    for feeds in counted("Measuring the change", samples):
        before, after = original.run(feeds), quantized.run(feeds)
        for name, similarity in found.items():
            similarity.observe(before[name], after[name])
    return [_change(name, similarity) for name, similarity in found.items()]


def _change(name: str, found: Similarity) -> OutputChange:
    if not found.comparable:
        return OutputChange(name, None, None, damaged=found.lost_values)
    centred, agreement = found.centred_cosine, found.top1_agreement
    drifted = centred is not None and centred < _LEAST_COSINE
    disagrees = agreement is not None and agreement < _LEAST_AGREEMENT and found.choices >= _FEWEST_CHOICES
    return OutputChange(name, found.cosine, found.max_error, centred, agreement, drifted or disagrees)
