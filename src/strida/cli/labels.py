"""Names a classifier's best classes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from strida.cli.label_files import Labels
from strida.errors import InputError
from strida.ir.dtypes import STRING, Array, is_integer
from strida.tools.units import shape_text


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    score: float  # a probability, or the value itself in an integer output that has no scale


def top_classes(outputs: Mapping[str, Array], labels: Labels, count: int) -> list[list[Guess]]:
    """For each item of the batch, from the first output that has a score for each label."""
    for array in outputs.values():
        if names := _names_for(array, labels):
            rows = array.reshape(-1, len(names))
            scores = rows.astype(np.float64) if is_integer(rows.dtype) else _probabilities(rows.astype(np.float64))
            best = np.argsort(-scores, kind="stable")[:, :count].tolist()
            return [[Guess(n, names[n], float(row[n])) for n in top] for row, top in zip(scores, best, strict=True)]
    names = labels.readings[0]
    shapes = ", ".join(f"{name!r} {shape_text(array.shape)}" for name, array in outputs.items())
    advice = _advice(names, {_classes(array) for array in outputs.values()})
    raise InputError(f"there are {len(names)} labels, but no output has that many scores: {shapes}{advice}")


def is_classifier(outputs: Mapping[str, Array], labels: Labels) -> bool:
    """Whether there is one row of scores for each item. Detectors and segmenters carry labels too."""
    scores = next((array for array in outputs.values() if _names_for(array, labels)), None)
    return scores is not None and scores.size in (_classes(scores), _classes(scores) * len(scores))


def _classes(array: Array) -> int:
    return next((size for size in reversed(array.shape) if size != 1), 1)


def _names_for(array: Array, labels: Labels) -> list[str] | None:
    return None if array.dtype == STRING else labels.for_classes(_classes(array))


def _advice(names: list[str], widths: set[int]) -> str:
    filled = list(filter(None, names))
    if len(names) + 1 in widths:
        return '; if class 0 is the background, add a first line "background"'
    if filled and not widths.isdisjoint(range(max(len(filled) - 4, 2), len(filled))):
        return f"; remove any header, footer or background line (the first is {filled[0]!r}, the last {filled[-1]!r})"
    return ""


def _probabilities(scores: Array) -> Array:
    """Applies softmax, unless the model has ended with a softmax or a sigmoid of its own."""
    if ((scores >= 0) & (scores <= 1)).all():
        return scores
    with np.errstate(all="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))
