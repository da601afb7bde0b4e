"""Names a classifier's best classes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strida.errors import InputError
from strida.formats.files import ModelFile
from strida.ir.dtypes import STRING, Array, is_integer
from strida.tools.units import shape_text


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    score: float  # a probability, or an integer output's own value


def read_labels(source: str) -> list[str]:
    """From a file with a label on each line, a JSON list, or a Hugging Face config.json."""
    try:
        text = ModelFile.open(source).data[:].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"the labels in {source} are not UTF-8 text") from error
    if not source.lower().endswith(".json"):
        return [line.strip() for line in text.rstrip().splitlines()]
    try:
        content = json.loads(text)
        if isinstance(content, list):
            return list(map(str, content))
        by_number = content.get("id2label", content)
        return [str(by_number[str(number)]) for number in range(len(by_number))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{source} holds neither a JSON list of labels nor an id2label table") from error


def top_classes(outputs: Mapping[str, Array], labels: Sequence[str], count: int) -> list[list[Guess]]:
    """For each item of the batch, from the first output that has a score for each label."""
    for array in outputs.values():
        classes = next((size for size in reversed(array.shape) if size != 1), 1)
        if labels and classes == len(labels) and array.dtype != STRING:
            rows = array.reshape(-1, classes)
            scores = rows.astype(np.float64) if is_integer(rows.dtype) else _probabilities(rows.astype(np.float64))
            best = np.argsort(-scores, kind="stable")[:, :count].tolist()
            return [[Guess(n, labels[n], float(row[n])) for n in top] for row, top in zip(scores, best, strict=True)]
    shapes = ", ".join(f"{name!r} {shape_text(array.shape)}" for name, array in outputs.items())
    one_more = any(len(labels) + 1 in array.shape for array in outputs.values())
    advice = '; if class 0 is the background, add a first line "background"' if one_more else ""
    raise InputError(f"there are {len(labels)} labels, but no output has that many scores: {shapes}{advice}")


def _probabilities(scores: Array) -> Array:
    """Applies softmax, unless the model has ended with a softmax or a sigmoid of its own."""
    if ((scores >= 0) & (scores <= 1)).all():
        return scores
    with np.errstate(all="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))
