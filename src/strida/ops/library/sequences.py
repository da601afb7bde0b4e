"""Sequences, which are lists of arrays, and optionals, which are a value or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from strida.errors import InputError, ModelError
from strida.ir.dtypes import INT64, Array
from strida.ops.registry import host_operator


def _position(position: Array, sequence: list[Array], past_end: bool = False) -> int:
    index, length = int(position.item()), len(sequence)
    if not -length <= index < length + past_end:
        raise InputError(f"the position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@host_operator("SequenceConstruct", "SequenceEmpty", ignored=["dtype"])
def construct(*items: Array) -> list[Array]:
    return list(items)


@host_operator("SequenceLength")
def length_(sequence: list[Array]) -> Array:
    return np.array(len(sequence), INT64)


@host_operator("SequenceAt")
def at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, sequence)].view()  # as a view, it is copied before the caller gets it


@host_operator("SequenceInsert")
def insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    if sequence and sequence[0].dtype != item.dtype:
        raise ModelError(f"cannot put {item.dtype} into a sequence of {sequence[0].dtype}")
    index = len(sequence) if position is None else _position(position, sequence, past_end=True)
    return [*sequence[:index], item, *sequence[index:]]


@host_operator("SequenceErase")
def erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    index = _position(np.array(-1) if position is None else position, sequence)
    return sequence[:index] + sequence[index + 1 :]


@host_operator("ConcatFromSequence")
def join(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@host_operator("SplitToSequence")
def split_(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    size = x.shape[axis]
    if split is None:
        return [np.array(np.take(x, [i] if keepdims else i, axis), x.dtype) for i in range(size)]
    if split < 1 if split.ndim == 0 else (split < 0).any() or split.sum() != size:
        raise ModelError(f"cannot split {size} into parts of {split.tolist()}")
    ends = range(int(split), size + int(split), int(split)) if split.ndim == 0 else np.cumsum(split)
    return [part.copy() for part in np.split(x, ends, axis)[:-1]]


@host_operator("Identity", "Optional", ignored=["type"])
def same(value: Any = None) -> Any:
    return value


@host_operator("OptionalHasElement")
def has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@host_operator("OptionalGetElement")
def get_element(value: Any) -> Any:
    if value is None:
        raise InputError("the optional is empty")
    return value
