"""What the classical models share: rows of features, the transforms of scores, and labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.typing import ArrayLike

from strida.errors import ModelError, UnsupportedError
from strida.ir import build
from strida.ir.dtypes import FLOAT32, INT64
from strida.ir.graph import Node
from strida.ir.tensor import Tensor, apply, constant
from strida.ops.library.reduction import position_of

LABELS = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")
_WINITZKI = 0.147  # the constant of the approximate inverse of erf with which ONNX's reference defines PROBIT
_ZERO = 1e-7  # a score that SOFTMAX_ZERO leaves out


def as_rows(x: Tensor) -> Tensor:
    if x.rank not in (1, 2):
        raise ModelError(f"the input must be [rows, features] or [features], not {list(x.shape)}")
    return x if x.rank == 2 else x.unsqueeze(0)


def floats(values: ArrayLike) -> Tensor:
    return constant(values, FLOAT32)


def matrix(values: Sequence[float], rows: int) -> Tensor:
    if rows < 1 or not values or len(values) % rows:
        raise ModelError(f"{len(values)} coefficients do not make {rows} row(s)")
    return floats(values).reshape((rows, len(values) // rows))


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Of [rows, scores]. There is nothing to normalise in a single column, so only PROBIT changes it."""
    match transform:
        case "PROBIT":
            return _probit(scores)
        case "NONE":
            return scores
        case "LOGISTIC" | "SOFTMAX" | "SOFTMAX_ZERO" if scores.shape[1] == 1:
            return scores
        case "LOGISTIC":
            return apply("sigmoid", scores)
        case "SOFTMAX":
            return build.softmax(scores, 1)
        case "SOFTMAX_ZERO":
            powers = apply("exp", scores - build.reduce("max", scores, [1]))
            powers = build.where(apply("abs", scores) > _ZERO, powers, 0)
            return powers / build.reduce("add", powers, [1])
    raise ModelError(f'there is no post_transform "{transform}"')


def _probit(chances: Tensor) -> Tensor:
    x = chances * 2 - 1
    log = apply("log", (1 - x) * (1 + x))
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    magnitude = apply("sqrt", (apply("sqrt", middle * middle - log / _WINITZKI) - middle) * 2)
    return build.where(x < 0, -magnitude, magnitude)


def of_two_classes(score: Tensor, transform: str, is_chance: bool) -> Tensor:
    """Both columns, from the second. Chances add up to 1, and margins to 0."""
    is_chance &= transform != "LOGISTIC"
    scores = build.where(build.arange(2).eq(0), 1 - score if is_chance else -score, score)
    return scores if transform in ("SOFTMAX", "SOFTMAX_ZERO") else transformed(scores, transform)


def best(scores: Tensor) -> Tensor:
    return position_of("max", scores, 1, keep=False)


def exceeds(score: Tensor, threshold: float) -> Tensor:
    """The class that a single column chooses."""
    return (score.select(1, 0) > threshold).cast(INT64)


def class_labels(node: Node) -> list[int]:
    if node.attributes.get("classlabels_strings"):  # a file's reader moves them into a node of their own
        raise UnsupportedError("number the classes, and turn the numbers into strings with a CategoryMapper")
    labels: list[int] = node.attributes.get("classlabels_ints") or node.attributes.get("classlabels_int64s", [])
    if not labels:
        raise ModelError("it has no class labels")
    return labels


def labelled(index: Tensor, labels: Sequence[int]) -> Tensor:
    """The caller keeps `index` within the labels."""
    return index if list(labels) == list(range(len(labels))) else build.take(constant(labels, INT64), index, 0)
