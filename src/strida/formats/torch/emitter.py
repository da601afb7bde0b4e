"""Writes ONNX nodes, on values that know their types."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from strida.formats.torch.aten import Variable
from strida.ir.dtypes import BOOL, FLOAT32, INT64, Array, DType, is_half, onnx_number
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ir.graph_builder import GraphBuilder

Size: TypeAlias = "int | Value"
Operand: TypeAlias = "Value | float"

_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_POSITIONS = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero"}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. In arithmetic, the other operand takes its type. Only a rule's arguments have shapes."""

    g: Emitter
    name: str
    dtype: DType
    variable: Variable | None = None

    @property
    def shape(self) -> tuple[int | str, ...]:
        assert self.variable
        return self.variable.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_number(self) -> bool:
        return self.variable is not None and self.variable.formula is not None

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def size(self, dim: int) -> Size:
        size = self.shape[dim]
        return size if isinstance(size, int) else self.g.op("Gather", self.g.op("Shape", self), self.axis(dim))

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    @property
    def count(self) -> Size:
        return product(self.sizes)

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return replace(self.g.op("Cast", self, to=onnx_number(dtype)), dtype=dtype, variable=self.variable)

    def widened(self) -> Value:
        return self.to(working_type(self.dtype))

    def reshape(self, sizes: Sequence[Size]) -> Value:
        infers = any(isinstance(size, int) and size == -1 for size in sizes)
        return self.g.op("Reshape", self, list(sizes), allowzero=None if infers else 1)

    def expand(self, sizes: Sequence[Size]) -> Value:
        return self.g.op("Expand", self, list(sizes))

    def unsqueeze(self, *axes: int) -> Value:
        return self.g.op("Unsqueeze", self, list(axes)) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return self.g.op("Squeeze", self, list(axes)) if axes else self

    def permute(self, order: Sequence[int]) -> Value:
        return self if list(order) == sorted(order) else self.g.op("Transpose", self, perm=list(order))

    def slice(self, axis: int, start: Size = 0, end: Size = 2**63 - 1, step: Size = 1) -> Value:
        return self.g.op("Slice", self, [start], [end], [axis], [step])

    def _binary(self, op: str, a: Operand, b: Operand) -> Value:
        return self.g.op(op, self.g.cast(a, self.dtype), self.g.cast(b, self.dtype))

    def __add__(self, other: Operand) -> Value:
        return self if is_constant(other, 0) else self._binary("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if is_constant(other, 0) else self._binary("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if is_constant(other, 1) else self._binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self if is_constant(other, 1) else self._binary("Div", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        """For integers that are not negative."""
        return self / other

    def __rsub__(self, other: Operand) -> Value:
        return self._binary("Sub", other, self)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary("Div", other, self)

    __radd__, __rmul__, __rfloordiv__ = __add__, __mul__, __rtruediv__

    def __neg__(self) -> Value:
        return self.g.op("Neg", self)

    def __lt__(self, other: Operand) -> Value:
        return self._binary("Less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self._binary("Greater", self, other)

    def equals(self, other: Operand) -> Value:
        return self._binary("Equal", self, other)


def is_constant(x: object, number: float) -> bool:
    return isinstance(x, int | float) and x == number


def product(sizes: Sequence[Size]) -> Size:
    result: Size = math.prod(sizes)
    return result


def working_type(dtype: DType) -> DType:
    """PyTorch computes with 16-bit floats in 32 bits, and does not round the numbers among the arguments."""
    return FLOAT32 if is_half(dtype) else dtype


def as_real(dtype: DType) -> DType:
    """The type of the two parts of a complex number. They lie along a last axis, which `Value.shape` leaves out."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def in_pairs(array: Array) -> Array:
    return array[..., None].view(as_real(array.dtype)) if array.dtype.kind == "c" else array


class Emitter:
    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.stem = ""  # nodes are named after the call that they come from
        self.results: tuple[Variable | None, ...] = ()  # of that call

    @property
    def result(self) -> Variable:
        assert self.results[0]
        return self.results[0]

    @property
    def dtype(self) -> DType:
        """PyTorch has already worked out the type of each result, so no rule needs to promote types."""
        return self.result.dtype

    def constant(self, content: Any, dtype: DType | None = None, name: str = "") -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(content) if dtype is None else np.asarray(content).astype(dtype)
        return Value(self, self.builder.constant(in_pairs(array), name=name or f"{self.stem}/constant"), array.dtype)

    def cast(self, x: Operand, dtype: DType) -> Value:
        return x.to(dtype) if isinstance(x, Value) else self.constant(x, dtype)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(sizes, INT64)
        parts = [size.to(INT64).unsqueeze(0) if isinstance(size, Value) else [size] for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def op(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        return self.multi(op, 1, *inputs, **attributes)[0]

    def multi(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """An input is a value, an integer, a list of sizes, or None. Attributes that are None are left out."""
        values = [
            self.vector(x)
            if isinstance(x, list)
            else x
            if x is None or isinstance(x, Value)
            else self.constant(x, INT64)
            for x in inputs
        ]
        names = [self.builder.names.fresh(f"{self.stem}/{op}") for _ in range(count)]
        given = {key: x for key, x in attributes.items() if x is not None}
        self.builder.graph.nodes.append(Node(op, [x.name if x else "" for x in values], names, given))
        first = values[1 if op == "Where" else 0]
        dtype = BOOL if op in _TESTS else INT64 if op in _POSITIONS or first is None else first.dtype
        return [Value(self, name, INT64 if n and op in ("TopK", "MaxPool") else dtype) for n, name in enumerate(names)]

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Value)), None) or self.dtype
        return self.op("Where", condition, self.cast(a, dtype), self.cast(b, dtype))

    def arange(self, count: Size) -> Value:
        return self.op("Range", 0, count, 1)

    @contextmanager
    def subgraph(self, name: str) -> Iterator[Graph]:
        """Nodes go into a new graph for a while."""
        outer, self.builder = self.builder, self.builder.subgraph(name)
        try:
            yield self.builder.graph
        finally:
            self.builder = outer

    def inner_input(self, dtype: DType) -> Value:
        """An input of a subgraph, whose shape follows from its operand."""
        name = self.builder.names.fresh(f"{self.stem}/input")
        self.builder.graph.inputs.append(TensorInfo(name, dtype))
        return Value(self, name, dtype)

    def finish(self, results: Sequence[Value]) -> None:
        """Gives a subgraph its outputs, each a tensor of its own."""
        self.builder.graph.outputs += [TensorInfo(self.op("Identity", x).name, x.dtype) for x in results]

    def input(self, variable: Variable) -> Value:
        name = self.builder.names.fresh(variable.name)
        self.builder.graph.inputs.append(info_of(name, variable))
        return Value(self, name, variable.dtype, variable)

    def output(self, x: Value, name: str) -> str:
        """Makes a tensor of this very name, which must have been set aside."""
        self.builder.graph.nodes.append(Node("Identity", [x.name], [name]))
        return name


def info_of(name: str, variable: Variable) -> TensorInfo:
    sizes = enumerate(variable.shape)
    shape = tuple(size if isinstance(size, int) or size.isidentifier() else f"{name}_{axis}" for axis, size in sizes)
    return TensorInfo(name, as_real(variable.dtype), (*shape, 2) if variable.dtype.kind == "c" else shape)
