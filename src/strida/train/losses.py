"""The losses that have names. Each is a mean, as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from strida import expr as E
from strida.errors import InputError
from strida.expr import Expr
from strida.ir.dtypes import is_float


class Score(NamedTuple):
    loss: Expr
    terms: Expr  # how many that mean has
    accuracy: Expr | None = None


def cross_entropy(logits: Expr, targets: Expr) -> Score:
    """Targets are classes, of which a negative one is left out, or else a probability for each class."""
    if is_float(targets.dtype) and targets.ndim > 1:
        logits, targets = (x.reshape(-1, logits.shape[-1]) for x in (logits, targets))
        losses, classes = -(E.log_softmax(logits) * targets).sum(-1), targets.argmax(-1)
    elif is_float(targets.dtype):
        raise InputError("cross_entropy takes classes as integers, or a row of probabilities for each item")
    else:
        logits, classes = _classes_last(logits, targets), targets.reshape(-1).astype("int64")
        losses = -E.take_along_axis(E.log_softmax(logits), E.maximum(classes, 0)[:, None], 1)[:, 0]
    count = (counts := classes >= 0).astype(logits.dtype).sum()
    right = (logits.argmax(-1) == classes).astype(logits.dtype).sum()
    return Score(E.where(counts, losses, 0).sum() / count, count, right / count)


def _classes_last(logits: Expr, targets: Expr) -> Expr:
    """A row for each target. The classes are on the last axis, or on the second if only that fits the targets."""
    if targets.ndim == 1 and logits.ndim > 1:
        logits = logits.flatten(1)
    sizes = zip(logits.shape[1:], targets.shape[1:], strict=False)
    if logits.ndim > 2 and any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes):
        logits = logits.transpose(0, *range(2, logits.ndim), 1)
    return logits.reshape(targets.reshape(-1).shape[0], logits.shape[-1])


def binary_cross_entropy(logits: Expr, targets: Expr) -> Score:
    targets = targets.reshape(logits.shape).astype(logits.dtype)
    right = ((logits > 0) == (targets > 0.5)).astype(logits.dtype)
    return Score((E.softplus(logits) - logits * targets).mean(), _count(logits), right.mean())


def squared_error(y: Expr, targets: Expr) -> Score:
    return Score(((y - targets.reshape(y.shape).astype(y.dtype)) ** 2).mean(), _count(y))


def _count(x: Expr) -> Expr:
    return E.ones(x.shape).sum()


# Each with the operator that turns its logits into probabilities. If a model ends with that, the loss looks behind it.
LOSSES: dict[str, tuple[Callable[[Expr, Expr], Score], str | None]] = {
    "cross_entropy": (cross_entropy, "Softmax"),
    "binary_cross_entropy": (binary_cross_entropy, "Sigmoid"),
    "squared_error": (squared_error, None),
}
