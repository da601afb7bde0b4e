"""The tensors of the graph under construction, with what is known of their types, sizes and values.

A .mnn file stores none of these, and its converter computes axes from ranks at run time, where ONNX wants attributes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from strida.errors import UnsupportedError
from strida.formats.mnn.schema import Layout
from strida.ir.dtypes import Array, DType
from strida.ops.inference import AbstractValue, agreed_sizes, open_size

Shape = tuple[int | str | None, ...]  # an open size is a name, or None if it has none


@dataclass(frozen=True, eq=False)
class Value:
    """`shape` is None where even the rank depends on the run."""

    name: str
    dtype: DType
    shape: Shape | None
    layout: Layout = Layout.NCHW
    array: Array | None = None  # its content, if that is fixed

    @property
    def sizes(self) -> Shape:
        if self.shape is None:
            raise UnsupportedError("the rank of an input depends on the run")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def fixed_size(self, axis: int) -> int:
        size = self.sizes[axis]
        if not isinstance(size, int):
            raise UnsupportedError(f"size {axis} of an input depends on the run")
        return size

    def numbers(self) -> list[Any]:
        if self.array is None:
            raise UnsupportedError("an input that has to be constant is computed at run time")
        return list(self.array.ravel().tolist())

    def abstract(self, stem: str) -> AbstractValue:
        """Its sizes that have no name get one that starts with `stem`."""
        sizes = enumerate(self.shape or ())
        shape = tuple(size if isinstance(size, int) else open_size(size or f"{stem}.{axis}") for axis, size in sizes)
        return AbstractValue(self.dtype, None if self.shape is None else shape, self.array)


@dataclass(frozen=True, eq=False)
class TensorArray(Value):
    """A sequence of tensors. Its type and shape are those of the elements that have been written."""

    written: bool = False
    grows: bool = False  # a write past its end extends it
    blank_length: Value | None = None  # set until it is first written, or enters a subgraph


def either(first: Value, second: Value) -> Value:
    """`first`, but with only what is also known of `second`."""
    if isinstance(first, TensorArray) and isinstance(second, TensorArray) and not (first.written and second.written):
        return replace(first, shape=(second if second.written else first).shape, written=first.written | second.written)
    return replace(first, shape=agreed_sizes(first.shape, second.shape))
