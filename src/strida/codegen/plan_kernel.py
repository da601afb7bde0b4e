"""What the kernels of every back end have in common: how the sizes and tensors of a plan become values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import Builder, Index, Type, Value
from strida.ir.dtypes import DType
from strida.ir.sizes import Size
from strida.ir.tensor import Tensor


class PlanKernel(Builder, ABC):
    aligns_vectors = False  # whether a vector in memory must begin at a multiple of its size

    @abstractmethod
    def size(self, size: Size) -> Index:
        """A number to compile in, or an argument."""

    @abstractmethod
    def address(self, x: Tensor) -> Value:
        """A pointer to the first element."""

    @abstractmethod
    def number(self, value: float, type: Type) -> Value:
        """One of a formula's constants."""

    @abstractmethod
    def convert(self, x: Value, source: DType, target: DType) -> Value: ...

    @abstractmethod
    def fail(self, origin: str, index: Value, size: Value) -> None:
        """Reports that this node met an index that is out of range for a size. Both are int64."""

    def apply(self, op: str, args: Sequence[Value]) -> Value:
        return elementwise.apply(op, args)

    def moves_whole(self, x: Tensor, axis: int, width: int) -> bool:
        """Whether one access can move `width` neighbours along `axis`, starting at any multiple of `width`."""
        return x.region.strides[axis] == 1

    def gather(self, place: Value, distances: Value) -> Value:
        return self.vector([(place + distances.lane(lane)).load() for lane in range(distances.type.lanes)])

    def unravel(self, position: Index, sizes: Sequence[Size]) -> list[Index]:
        """The index along each axis of the element at `position`."""
        indices: list[Index] = []
        for axis in range(len(sizes) - 1, -1, -1):
            if sizes[axis] == 1:
                indices.append(0)
            elif all(size == 1 for size in sizes[:axis]):
                indices.append(position)
            else:
                size = self.size(sizes[axis])
                rest = (self._unsigned(position) // self._unsigned(size)).cast(self.index_type)
                indices.append(position - rest * size)
                position = rest
        return indices[::-1]

    def within(self, index: Index, size: Size) -> Value:
        """Whether 0 <= index < size, in one comparison."""
        return self._unsigned(index) < self._unsigned(self.size(size))

    def offset(self, indices: Sequence[Index], strides: Sequence[Size]) -> Index:
        result: Index = 0
        for index, stride in zip(indices, strides, strict=True):
            if stride != 0 and not (isinstance(index, int) and index == 0):
                result = result + index * self.size(stride)
        return result

    def _unsigned(self, index: Index) -> Value:
        type = self.index_type._replace(kind="u")
        return self.value(index, type).cast(type)
