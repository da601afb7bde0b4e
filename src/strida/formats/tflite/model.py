"""What a TFLite or Circle file holds, with its indices resolved and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strida.ir.dtypes import Array, DType
from strida.limits import check_fits_in_memory


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = (stored - zero_point) * scale`: per tensor, per index along `axis`, or per block along it."""

    scale: Array
    zero_point: Array
    axis: int | None = None
    block_size: int | None = None

    def transposed(self, order: Sequence[int]) -> Quantization:
        if self.axis is None:
            return self
        scale, zero_point = (x.transpose(order) if self.block_size else x for x in (self.scale, self.zero_point))
        return Quantization(scale, zero_point, order.index(self.axis), self.block_size)

    def same_as(self, other: Quantization | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )


@dataclass(eq=False)
class Tensor:
    name: str
    type_name: str  # as the schema spells it
    dtype: DType
    shape: tuple[int | None, ...]  # None is an open size
    default_shape: tuple[int, ...]  # with the sizes that the file suggests for the open ones
    has_rank: bool = True  # tells a scalar from a tensor of unknown rank
    data: Array | None = None
    quantization: Quantization | None = None
    is_variable: bool = False
    unsupported: str = ""  # what keeps Strida from reading it, if anything
    declared_shape: tuple[int | None, ...] = field(init=False)  # the file's, even if the caller opens its sizes

    def __post_init__(self) -> None:
        self.declared_shape = self.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_resource(self) -> bool:
        """Whether this is only a handle that says which variable is meant."""
        return self.type_name == "RESOURCE"

    @property
    def is_complex(self) -> bool:
        """ONNX has no complex arithmetic, so these get a last axis for their real and imaginary parts."""
        return self.type_name.startswith("COMPLEX")

    @property
    def is_list(self) -> bool:
        """A tensor list declares neither the type nor the shape of its items."""
        return self.type_name == "VARIANT"

    @property
    def zero(self) -> Array:
        """The stored value that stands for zero."""
        per_tensor = self.quantization and self.quantization.axis is None
        return self.quantization.zero_point if self.quantization and per_tensor else np.zeros((), self.dtype)

    def check_fits_in_memory(self) -> None:
        check_fits_in_memory(self.name, self.default_shape, self.dtype)


@dataclass
class Operator:
    name: str  # a builtin's name in the schema, or a custom operator's own
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Any  # the schema's accessor for its table of options; the bytes of a custom operator's
    callees: list[int]  # the subgraphs that it runs
    intermediates: list[Tensor] = field(default_factory=list)  # which only give the scales of values inside it

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor] + self.outputs


@dataclass
class Subgraph:
    name: str
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass
class Signature:
    """A named entry point, with its own names for the inputs and outputs of its subgraph."""

    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass
class Model:
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    metadata: bytes = b""  # a flatbuffer of its own

    @property
    def entries(self) -> list[int]:
        """The subgraphs that a caller can run."""
        return sorted({0, *(signature.subgraph for signature in self.signatures.values())})
