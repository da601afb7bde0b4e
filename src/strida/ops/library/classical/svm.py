"""Support vector machines, as libsvm defines them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from strida.errors import ModelError
from strida.ir import build, flow
from strida.ir.dtypes import FLOAT32
from strida.ir.graph import ML, Node
from strida.ir.sizes import Sym
from strida.ir.tensor import Tensor, apply, constant
from strida.ops.library.classical import scores as s
from strida.ops.library.classical.linear import affine
from strida.ops.registry import operator
from strida.reference import value_of

_LARGEST_EXPANDED = 64  # of gamma |v|^2; beyond it, |x|^2 - 2 x.v + |v|^2 cancels digits that an RBF kernel needs
# libsvm's settings for turning the chances of pairs into those of classes.
_LEAST_CHANCE = 1e-7
_TOLERANCE = 0.005
_MOST_SWEEPS = 100


def _kernel(x: Tensor, vectors: Tensor, kind: str, parameters: Sequence[float]) -> Tensor:
    """[rows, vectors]."""
    x = s.as_rows(x).cast(FLOAT32)
    gamma, offset, degree = parameters or (0, 0, 0)
    if kind == "RBF":
        return apply("exp", _rbf_exponents(x, vectors, gamma))
    products = build.matmul(x, vectors.transpose((1, 0)))
    match kind:
        case "LINEAR":
            return products
        case "SIGMOID":
            return apply("tanh", products * gamma + offset)
        case "POLY":
            base = products * gamma + offset
            return base * base if degree == 2 else base * base * base if degree == 3 else apply("pow", base, degree)
    raise ModelError(f'there is no kernel_type "{kind}"')


def _rbf_exponents(x: Tensor, vectors: Tensor, gamma: float) -> Tensor:
    centre = s.floats(value_of(vectors).mean(0))
    centred = vectors - centre
    lengths = build.reduce("add", centred * centred, [1], keep=False) * gamma
    if value_of(lengths).max() > _LARGEST_EXPANDED:
        differences = x.unsqueeze(2) - vectors.transpose((1, 0)).copy()
        return build.reduce("add", differences * differences, [1], keep=False) * -gamma
    x = x - centre
    products = build.matmul(x, (centred * (2 * gamma)).transpose((1, 0)))
    return products - lengths - build.reduce("add", x * x, [1]) * gamma


@operator("SVMRegressor", domain=ML, ignored=["post_transform"])
def regress(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    one_class: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
) -> Tensor:
    if n_supports:
        x = _kernel(x, s.matrix(support_vectors, n_supports), kernel_type, kernel_params)
    y = affine(x, coefficients, rho[:1], 1)
    return build.where(y > 0, s.floats(1), -1) if one_class else y


@operator("SVMClassifier", domain=ML, ignored=s.LABELS)
def classify(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    post_transform: str = "NONE",
    node: Node,
) -> tuple[Tensor, Tensor]:
    labels = s.class_labels(node)
    if not any(vectors_per_class):
        scores = affine(x, coefficients, rho[:1], len(labels))
        return s.labelled(s.best(scores), labels), s.transformed(scores, post_transform)
    if not 2 <= len(labels) == len(vectors_per_class) or min(vectors_per_class) < 0:
        raise ModelError(f"{len(labels)} classes cannot have {list(vectors_per_class)} support vectors")
    kernel = _kernel(x, s.matrix(support_vectors, sum(vectors_per_class)), kernel_type, kernel_params)
    margins = _margins(kernel, s.matrix(coefficients, len(labels) - 1), vectors_per_class) + s.floats(rho)
    votes = build.reduce("add", _by_pair((margins > 0).cast(FLOAT32), len(labels)), [2], keep=False)
    if prob_a:
        chances = apply("sigmoid", -(margins * s.floats(prob_a) + s.floats(prob_b)))
        scores = _coupled(_by_pair(build.clip(chances, _LEAST_CHANCE, 1 - _LEAST_CHANCE), len(labels)), len(labels))
    elif len(labels) == 2:
        return s.labelled(s.best(votes), labels), s.of_two_classes(margins, post_transform, post_transform != "NONE")
    else:
        scores = margins
    return s.labelled(s.best(votes), labels), s.transformed(scores, post_transform)


def _margins(kernel: Tensor, coefficients: Tensor, counts: Sequence[int]) -> Tensor:
    """[rows, pairs of classes]. A class's vectors have a row of coefficients against each of the other classes."""
    if coefficients.shape[1] != sum(counts):
        raise ModelError(f"the coefficients {list(coefficients.shape)} do not fit {sum(counts)} support vectors")
    spans = zip(itertools.accumulate(counts, initial=0), counts, strict=False)
    parts = [build.matmul(kernel.slice(1, *span), coefficients.slice(1, *span).transpose((1, 0))) for span in spans]
    halves, others = build.concat(parts, 1), len(counts) - 1
    first, second = np.triu_indices(len(counts), 1)
    ours, theirs = constant(first * others + second - 1), constant(second * others + first)
    return build.take(halves, ours, 1) + build.take(halves, theirs, 1)


def _by_pair(wins: Tensor, classes: int) -> Tensor:
    """[rows, i, j]: how far class i wins against class j, from that for the pairs with i < j."""
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    spread = build.take(wins, constant(pairs + pairs.T), 1)
    i, j = (build.coordinates(pairs.shape, axis) for axis in (0, 1))
    return build.where(i < j, spread, build.where(j < i, 1 - spread, 0))


def _coupled(wins: Tensor, classes: int) -> Tensor:
    """The chances p that minimise p Q p, by the coordinate descent of Wu, Lin and Weng.

    It ends well before it converges, so each row has to stop at the very sweep at which libsvm does.
    """
    losses = wins.transpose((0, 2, 1))
    diagonal = build.reduce("add", losses * losses, [2], keep=False)
    on_diagonal = build.arange(classes).eq(build.arange(classes).unsqueeze(1))
    q = build.where(on_diagonal, diagonal.unsqueeze(2), -(wins * losses))

    def step(i: Sym, carried: list[Tensor]) -> flow.Trip:
        p, slopes = carried
        change = (build.reduce("add", p * slopes, [1]) - slopes.slice(1, i, 1)) / diagonal.slice(1, i, 1)
        p = build.where(build.arange(classes).eq(i), p + change, p)
        return flow.Trip([p / (change + 1), (slopes + change * q.select(1, i)) / (change + 1)])

    def sweep(_: Sym, carried: list[Tensor]) -> flow.Trip:
        (p,) = carried
        slopes = build.reduce("add", q * p.unsqueeze(1), [2], keep=False)
        errors = apply("abs", slopes - build.reduce("add", p * slopes, [1]))
        unsettled = build.reduce("max", errors, [1]) >= _TOLERANCE / classes
        (better, _slopes), _none = flow.loop(step, [p, slopes], classes)
        return flow.Trip([build.where(unsettled, better, p)], going=build.reduce("max", unsettled, [0, 1]))

    return flow.loop(sweep, [build.full(diagonal.shape, 1 / classes, FLOAT32)], _MOST_SWEEPS)[0][0]
