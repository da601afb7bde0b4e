"""Einsum, as views, sums and matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor, broadcast_shape
from strida.ops.registry import operator

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a different label on each axis."""

    tensor: Tensor
    labels: list[str]

    def summed_to(self, needed: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Term(build.reduce("add", self.tensor, axes, keep=False), kept)

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With its axes in this order, and of size 1 for the labels that it lacks."""
        axes = dict(zip(self.labels, self.tensor.region.axes, strict=True))
        return self.tensor.view([axes.get(label, (1, 0)) for label in labels])


@operator("Einsum", widen=True)
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    inputs, output = _parse(equation, [x.rank for x in tensors])
    sizes: dict[str, Size] = {}
    for x, labels in zip(tensors, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shape([sizes.get(label, 1)], [size])
    result, *pending = (_distinct(x, labels, sizes) for x, labels in zip(tensors, inputs, strict=True))
    while pending:
        other = pending.pop(0)
        result = _contract(result, other, set(output).union(*(term.labels for term in pending)), sizes)
    return result.summed_to(output).arranged(output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input and of the output. Axes under an ellipsis are numbered from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    invalid = ModelError(f'the equation "{equation}" does not fit inputs of the ranks {list(ranks)}')

    def labels_of(term: str, rank: int) -> list[str]:
        if not (match := _TERM.fullmatch(term)):
            raise invalid
        head, dots, tail = match.groups()
        return [*head, *(map(str, range(len(head + tail) - rank, 0)) if dots else ()), *tail]

    terms = left.split(",")
    inputs = [labels_of(term, rank) for term, rank in zip(terms, ranks, strict=False)]
    if len(terms) != len(ranks) or list(map(len, inputs)) != list(ranks):
        raise invalid
    used = [label for labels in inputs for label in labels]
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    unnamed = len({label for label in used if not label.isalpha()})
    output = labels_of(right, len(right.replace(".", "")) + unnamed)
    if len(set(output) & set(used)) != len(output):
        raise invalid
    return inputs, output


def _distinct(x: Tensor, labels: Sequence[str], sizes: dict[str, Size]) -> _Term:
    """Takes the diagonal of the axes that share a label, and drops those that only broadcast."""
    strides: dict[str, Size] = {}
    for label, (size, stride) in zip(labels, x.region.axes, strict=True):
        if not guards.equal(size, 1):
            strides[label] = strides.get(label, 0) + stride
    return _Term(x.view([(sizes[label], stride) for label, stride in strides.items()]), list(strides))


def _contract(a: _Term, b: _Term, needed: set[str], sizes: dict[str, Size]) -> _Term:
    """The product of two terms, summed over the labels that nothing later needs."""
    a, b = a.summed_to(needed.union(b.labels)), b.summed_to(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)

    def matrices(term: _Term, down: list[str], across: list[str]) -> Tensor:
        groups = [*([label] for label in batch), down, across]
        return term.arranged(batch + down + across).reshape([product(map(sizes.__getitem__, g)) for g in groups])

    result = build.matmul(matrices(a, rows, inner), matrices(b, inner, columns)).cast(a.tensor.dtype)
    return _Term(result.reshape([sizes[label] for label in labels]), labels)
