"""Writes ONNX nodes, and keeps track of each result's type, sizes and layout tag."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strida.errors import ModelError, StridaError
from strida.formats.mnn.schema import Layout
from strida.formats.mnn.values import TensorArray, Value
from strida.ir.dtypes import BOOL, INT64, Array, DType, onnx_number
from strida.ir.graph import Graph, TensorInfo
from strida.ir.graph_builder import GraphBuilder
from strida.ops.inference import AbstractValue, as_declared, infer_node, map_sizes, open_size

# A number takes the type of the node's first tensor, a list becomes int64, and None is an omitted input.
Operand = Value | Array | float | list[int] | None

END = 2**31 - 1  # a slice's end that is past any size, and still fits MNN's integers


def declared(name: str, x: Value, shape: tuple[int | str, ...] | None = None) -> TensorInfo:
    return (
        TensorInfo(name, x.dtype, kind="sequence") if isinstance(x, TensorArray) else TensorInfo(name, x.dtype, shape)
    )


def renamed(like: Value, name: str) -> Value:
    """A value that is known to have the type, shape and layout of `like`, and nothing more."""
    value = replace(like, name=name, array=None)
    return replace(value, blank_length=None) if isinstance(value, TensorArray) else value


class Emitter:
    def __init__(self, builder: GraphBuilder, nested: bool = False) -> None:
        self.builder, self._nested = builder, nested
        self._widened_from: dict[str, Value] = {}

    def subgraph(self, name: str) -> Emitter:
        return Emitter(self.builder.subgraph(name), nested=True)

    def parameter(self, dtype: DType, like: Value | None = None) -> Value:
        """Adds an input to this subgraph: a scalar, or one with the shape and layout of `like`."""
        name = self.builder.names.fresh("parameter")
        value = renamed(like, name) if like else Value(name, dtype, ())
        self.builder.graph.inputs.append(declared(name, value, None if like else ()))
        return value

    def returning(self, results: Sequence[Value]) -> Graph:
        """Finishes this subgraph. ONNX wants each of its outputs to be made by a node of its own."""
        self.builder.graph.outputs = [declared(self.builder.node("Identity", x.name), x) for x in results]
        return self.builder.graph

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None, layout: Layout = Layout.NCHW) -> Value:
        array = np.asarray(content, dtype)
        return Value(self.builder.constant(array), array.dtype, array.shape, layout, array)

    def node(self, op: str, *operands: Operand, **attributes: Any) -> Value:
        return self.multi(op, 1, *operands, **attributes)[0]

    def multi(self, op: str, count: int, *operands: Operand, **attributes: Any) -> list[Value]:
        """Adds a node, whose results take the layout tag of its first tensor."""
        first = next((x for x in operands if isinstance(x, Value)), None)
        inputs = [self._value(x, first) for x in operands]
        while inputs[-1] is None:
            inputs.pop()
        attributes = {key: value for key, value in attributes.items() if value is not None}
        layout = first.layout if first else Layout.NCHW
        results = self._infer(op, inputs, count, attributes)
        if all(x.array is not None for x in results):
            return [self.constant(np.asarray(x.array), layout=layout) for x in results]
        names = self.builder.multi(op, count, *[x.name if x else None for x in inputs], **attributes)
        named = {open_size(size): size for x in inputs if x for size in x.shape or () if isinstance(size, str)}
        shapes = [map_sizes(lambda size: size if isinstance(size, int) else named.get(size), x.shape) for x in results]
        return [Value(name, x.dtype, shape, layout) for name, x, shape in zip(names, results, shapes, strict=True)]

    def opaque(self, op: str, inputs: Sequence[Value], results: Sequence[Value], **attributes: Any) -> list[Value]:
        """Adds a node with subgraphs or sequences, whose results the caller knows to be like `results`."""
        names = self.builder.multi(op, len(results), *[x.name for x in inputs], **attributes)
        return [renamed(like, name) for name, like in zip(names, results, strict=True)]

    def _value(self, operand: Operand, first: Value | None) -> Value | None:
        if isinstance(operand, TensorArray):
            raise ModelError("an input is a tensor array, where a tensor is needed")
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return self.constant(operand, first.dtype if first and not isinstance(operand, list) else INT64)

    def _infer(
        self, op: str, inputs: list[Value | None], count: int, attributes: dict[str, Any]
    ) -> list[AbstractValue]:
        operands = [None if x is None else x.abstract(f"?{place}") for place, x in enumerate(inputs)]
        try:
            return infer_node(op, operands, attributes, count)
        except StridaError as error:
            # Errors wait for the run, unless the definition shows them too: the search for open sizes may miss some.
            with contextlib.suppress(ModelError):
                return as_declared(op, operands, attributes, count)
            if not self._nested:
                raise ModelError(f"its inputs do not fit: {error}") from error
        # Sizes that do not fit are no error in a branch that is never taken.
        return as_declared(op, [x and AbstractValue(x.dtype, None) for x in operands], attributes, count)

    def cast(self, x: Value, dtype: DType) -> Value:
        """Booleans are held as int32, as in MNN; turning one back costs no node."""
        source = self._widened_from.get(x.name, x)
        if dtype in (x.dtype, source.dtype):
            return x if x.dtype == dtype else replace(source, layout=x.layout)
        result = self.node("Cast", x, to=onnx_number(dtype))
        if x.dtype == BOOL:
            self._widened_from[result.name] = x
        return result

    def scalar(self, x: Value) -> Value:
        """MNN makes no difference between a scalar and a tensor of one element."""
        return x if x.shape == () else self.node("Reshape", x, [])

    def indices(self, x: Value) -> Value:
        """`x` in the form in which ONNX takes sizes and axes: a vector of int64."""
        return self.cast(x if x.shape is not None and x.rank == 1 else self.node("Reshape", x, [-1]), INT64)

    def count_to(self, limit: Value) -> Value:
        """0, 1, ... in the type of `limit`, which has one element."""
        return self.node("Range", np.array(0, limit.dtype), self.scalar(limit), np.array(1, limit.dtype))

    def join(self, *parts: Value | list[int]) -> Value:
        return self.node("Concat", *parts, axis=0)

    def reshape(self, x: Value, shape: Value | Sequence[int]) -> Value:
        """Reshapes to sizes that are meant literally, so that 0 is an empty axis."""
        if isinstance(shape, Value):
            return self.node("Reshape", x, shape, allowzero=1)
        if x.shape == tuple(shape):
            return x
        return self.node("Reshape", x, list(shape), allowzero=1 if 0 in shape else None)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(len(order))) else self.node("Transpose", x, perm=list(order))

    def to_layout(self, x: Value, layout: Layout) -> Value:
        if (x.layout == Layout.NHWC) != (layout == Layout.NHWC) and x.rank > 2:
            last = x.rank - 1
            x = self.transpose(x, [0, *range(2, x.rank), 1] if layout == Layout.NHWC else [0, last, *range(1, last)])
        return replace(x, layout=layout)

    def channels_first(self, x: Value) -> Value:
        return self.to_layout(x, Layout.NCHW) if x.layout == Layout.NHWC else x

    def as_image(self, x: Value, compute: Callable[[Value], Value]) -> Value:
        """Applies `compute` to `x` seen as [batch, channels, height, width], where missing axes have size 1."""
        image = self.channels_first(x)
        if image.shape is None:
            shape = self.node("Shape", image)
            result = compute(self.reshape(image, self.node("Gather", self.join(shape, [1, 1]), [0, 1, 2, 3])))
            rank = self.node("Shape", shape)
            result = self.reshape(result, self.node("Slice", self.node("Shape", result), [0], rank))
        elif missing := list(range(image.rank, 4)):
            result = self.node("Squeeze", compute(self.node("Unsqueeze", image, missing)), missing)
        else:
            result = compute(image)
        return self.to_layout(replace(result, layout=image.layout), x.layout)
