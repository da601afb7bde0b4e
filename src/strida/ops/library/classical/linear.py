"""Linear models."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError
from strida.ir import build
from strida.ir.dtypes import FLOAT32
from strida.ir.graph import ML, Node
from strida.ir.tensor import Tensor
from strida.ops.library.classical import scores as s
from strida.ops.registry import operator


def affine(x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Tensor:
    y = build.matmul(s.as_rows(x).cast(FLOAT32), s.matrix(coefficients, count).transpose((1, 0)))
    return y + s.floats(intercepts).broadcast((count,)) if intercepts else y


@operator("LinearRegressor", domain=ML)
def regress(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return s.transformed(affine(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=ML, ignored=[*s.LABELS, "multi_class"])
def classify(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    node: Node,
) -> tuple[Tensor, Tensor]:
    labels = s.class_labels(node)
    count = len(intercepts) or len(labels)
    scores = affine(x, coefficients, intercepts, count)
    if count == 1 and len(labels) == 2:
        return s.labelled(s.exceeds(scores, 0), labels), s.of_two_classes(scores, post_transform, is_chance=True)
    if count != len(labels):
        raise ModelError(f"it has {count} intercepts for {len(labels)} classes")
    label = s.exceeds(scores, 0) if count == 1 else s.labelled(s.best(scores), labels)
    return label, s.transformed(scores, post_transform)
