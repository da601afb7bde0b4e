"""Finds the updates of a tensor list, which TensorFlow's converter spells as `concat(x[:i], item, x[i + 1:])`.

Every Keras recurrent layer that becomes a loop has one. As it is written, its sizes change on each trip, which would
keep the loop out of the plan.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from circle_schema.v0_10.circle.ActivationFunctionType import ActivationFunctionType as Activation

from strida.formats.tflite.model import Operator, Tensor

Makers: TypeAlias = Mapping[Tensor, Operator]
Entry: TypeAlias = int | Tensor | None  # of an index vector: a constant, a computed scalar, or unknown


def list_update(concatenation: Operator, makers: Makers) -> tuple[Tensor, Tensor] | None:
    """The list and the index, if the operator sets one item of it to its second input."""
    match concatenation.inputs:
        case [Tensor() as head, Tensor(declared_shape=(1, *others), quantization=None), Tensor() as tail]:
            zeros, to_end = [0] * len(others), [-1] * len(others)
        case _:
            return None
    match _slice(head, makers), _slice(tail, makers):
        case (whole, [0, *a], [Tensor() as index, *b]), (same, [Tensor() as following, *c], [-1, *d]):
            fits = whole is same and concatenation.options.Axis() == 0 and a == c == zeros and b == d == to_end
            return (whole, index) if fits and _terms(following, makers) == [[index], [1]] else None
    return None


def _slice(x: Tensor, makers: Makers) -> tuple[Tensor, list[Entry], list[Entry]] | None:
    """The source, starts and sizes of the slice that `x` is."""
    match makers.get(x):
        case Operator("SLICE", [Tensor() as source, starts, sizes]):
            return source, _entries(starts, makers), _entries(sizes, makers)
    return None


def _terms(x: Tensor, makers: Makers) -> list[list[Entry]]:
    match makers.get(x):
        case Operator("ADD", terms, _, options) if options.FusedActivationFunction() == Activation.NONE:
            return [_entries(term, makers) for term in terms]
    return []


def _entries(x: Tensor | None, makers: Makers, depth: int = 2) -> list[Entry]:
    if x is None or x.rank > 1:
        return [None]
    if x.data is not None:
        return list(x.data.ravel().tolist())
    match makers.get(x) if depth else None:
        case Operator("CONCATENATION" | "PACK", parts):
            return [entry for part in parts for entry in _entries(part, makers, depth - 1)]
        case Operator("RESHAPE" | "EXPAND_DIMS", [source, *_]):
            return _entries(source, makers, depth - 1)
    return [x if x.declared_shape in ((), (1,)) else None]
