"""One operator while it is translated: its operands in the forms that rules need, and ways to add nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from circle_schema.v0_10.circle.ActivationFunctionType import ActivationFunctionType as Activation
from numpy.typing import ArrayLike

from strida.errors import LimitError, ModelError, UnsupportedError
from strida.formats.tflite.model import Operator, Quantization, Tensor
from strida.formats.tflite.scope import SubgraphScope
from strida.ir.dtypes import FLOAT32, INT8, INT64, UINT8, Array, DType, is_float, is_integer, onnx_number
from strida.ir.graph_builder import GraphBuilder
from strida.limits import MAX_RANK

Value: TypeAlias = str | Array  # a tensor's name in the model graph, or a constant

_FOLDS: dict[str, Callable[..., ArrayLike]] = {
    "Add": np.add,
    "Div": lambda a, b: a / b if is_float(a.dtype) else np.sign(a) * np.sign(b) * (abs(a) // abs(b)),
    "Equal": np.equal,
    "Floor": np.floor,
    "Gather": lambda values, indices: values[indices],
    "Less": np.less,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Reshape": np.reshape,
    "Sub": np.subtract,
    "Transpose": np.transpose,
    "Where": np.where,
}
_WITHOUT_SCALES = ("FLOOR_DIV", "FLOOR_MOD")  # LiteRT computes these on the stored integers of any width
_CLIPPING = {Activation.RELU: (0, None), Activation.RELU6: (0, 6), Activation.RELU_N1_TO_1: (-1, 1)}


def ints(*values: int) -> Array:
    return np.array(values, INT64)


@dataclass
class Op:
    """Operands are given by their position among the operator's inputs."""

    operator: Operator
    scope: SubgraphScope
    builder: GraphBuilder

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def options(self) -> Any:
        return self.operator.options

    @property
    def output(self) -> Tensor:
        return self.operator.outputs[0]

    @property
    def positions(self) -> range:
        return range(len(self.operator.inputs))

    @property
    def label(self) -> str:
        return f'{self.name} "{self.output.name}"' if self.operator.outputs else self.name

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.label}: Strida does not support {what}")

    # Operands

    def has(self, position: int) -> bool:
        return position in self.positions and self.operator.inputs[position] is not None

    def input(self, position: int) -> Tensor:
        if position in self.positions and (tensor := self.operator.inputs[position]):
            return tensor
        raise ModelError(f"{self.label} lacks its input {position}")

    def stored(self, position: int) -> str:
        """The operand as it is stored: integers, if it is quantised."""
        return self.scope.value(self.input(position))

    def quantization(self, tensor: Tensor) -> Quantization | None:
        """Operators on integers of 32 bits and more take them as they are, even if they have scales."""
        wide = all(x.dtype.kind in "iu" and x.dtype.itemsize >= 4 for x in self.operator.inputs if x)
        ignored = self.name in _WITHOUT_SCALES or (wide and self.name not in ("DEQUANTIZE", "QUANTIZE"))
        return None if ignored else tensor.quantization

    def real(self, position: int, order: Sequence[int] = ()) -> str:
        """The operand as the numbers that it stands for, with its axes in `order` if that is given."""
        return self._real(self.stored(position), self.quantization(self.input(position)), order)

    def weights(self, position: int, order: Sequence[int] = ()) -> str:
        """Like `real`, for the weights of a layer."""
        return self._real(*self.stored_weights(position), order)

    def stored_weights(self, position: int) -> tuple[str, Quantization | None]:
        """Early converters labelled the signed weights of a float layer as unsigned."""
        tensor = self.input(position)
        data, quantization = tensor.data, tensor.quantization
        hybrid = tensor.dtype == UINT8 and is_float(self.output.dtype)
        if hybrid and data is not None and quantization and not quantization.zero_point.any():
            signed = replace(quantization, zero_point=quantization.zero_point.astype(INT8))
            return self.builder.constant(data.view(INT8)), signed
        return self.stored(position), quantization

    def bias(self, position: int, of_input: Quantization | None, weights: int) -> str | None:
        """An integer bias is in units of the input's scale times the weights', whatever it declares itself."""
        if not self.has(position):
            return None
        bias, of_weights = self.input(position), self.input(weights).quantization
        if not (is_integer(bias.dtype) and of_input and of_weights):
            return self.real(position)
        scale = np.asarray(of_input.scale * of_weights.scale)
        units = Quantization(scale, np.zeros(scale.shape, bias.dtype), 0 if scale.ndim else None)
        return self.dequantize(self.stored(position), units)

    def _real(self, stored: str, quantization: Quantization | None, order: Sequence[int]) -> str:
        # Transposing first puts DequantizeLinear right before the operator, where engines look for it.
        if order:
            stored, quantization = self.transpose(stored, *order), quantization and quantization.transposed(order)
        return self.dequantize(stored, quantization)

    def like_output(self, position: int) -> str:
        """The operand in the output's quantisation, which it mostly has already."""
        given, wanted = self.quantization(self.input(position)), self.output.quantization
        if given is None or wanted is None or wanted.same_as(given):
            return self.stored(position)
        return self.quantize(self.real(position), wanted)

    def constant(self, position: int) -> Array:
        """An operand that decides the result's rank or layout, and so has to be known now."""
        data = self.input(position).data
        if data is None:
            raise self.unsupported(f"a computed value for input {position}")
        return data

    def integers(self, position: int) -> Value:
        """Sizes or indices, as the int64 that ONNX wants."""
        tensor = self.input(position)
        return self.cast(self.stored(position), INT64) if tensor.data is None else tensor.data.astype(INT64)

    def flat_integers(self, position: int) -> Value:
        return self.fold("Reshape", self.integers(position), ints(-1))

    def axis(self, position: int) -> int:
        return int(self.constant(position).item())

    def axis_count(self, position: int) -> int:
        """The length of an operand that has one entry per axis."""
        count = math.prod(self.input(position).default_shape)
        if count > MAX_RANK:
            raise LimitError(f"{self.label} names {count} axes; the limit is {MAX_RANK}")
        return count

    def number(self, value: float) -> Array:
        """A constant of the type that `real(0)` has."""
        return np.array(value, FLOAT32 if self.quantization(self.input(0)) else self.input(0).dtype)

    # Nodes

    def node(self, op: str, *inputs: Value | None, **attributes: Any) -> str:
        return self.builder.node(op, *inputs, **attributes)

    def fold(self, op: str, *inputs: Value) -> Value:
        """A node of index arithmetic, or its result where all the inputs are constants."""
        if any(isinstance(value, str) for value in inputs):
            return self.node(op, *inputs)
        return np.asarray(_FOLDS[op](*inputs))

    def cast(self, value: Value, dtype: DType) -> str:
        return self.node("Cast", value, to=onnx_number(dtype))

    def converted(self, value: Value, dtype: DType) -> Value:
        """Like `cast`, but a constant stays one."""
        return self.cast(value, dtype) if isinstance(value, str) else value.astype(dtype)

    def transpose(self, value: Value, *order: int) -> str:
        return self.node("Transpose", value, perm=list(order))

    def reshape(self, value: Value, *sizes: int | Value) -> str:
        """Each of `sizes` is one size or a vector of them."""
        return self.node("Reshape", value, self.vector(*sizes), allowzero=1)

    def slice(self, value: Value, axis: int, start: int | Value, end: int | Value, step: int = 1) -> str:
        return self.node("Slice", value, self.vector(start), self.vector(end), ints(axis), ints(step))

    def sizes(self, value: Value, start: int = 0, end: int | None = None) -> str:
        """Part of a shape, asked for at run time so that an open size stays open."""
        return self.node("Shape", value, start=start or None, end=end)

    def size(self, value: Value, axis: int) -> str:
        return self.sizes(value, axis, axis + 1 or None)

    def vector(self, *parts: int | Value) -> Value:
        vectors = [ints(part) if isinstance(part, int) else part for part in parts]
        constants = [part for part in vectors if not isinstance(part, str)]
        if len(constants) == len(vectors):
            return np.concatenate([ints(), *constants])
        return vectors[0] if len(vectors) == 1 else self.node("Concat", *vectors, axis=0)

    def count_to(self, limit: Value) -> str:
        """0, 1, ... up to the one-element tensor `limit`."""
        return self.node("Range", np.array(0, INT64), self.reshape(limit), np.array(1, INT64))

    # Results

    def dequantize(self, value: str, quantization: Quantization | None) -> str:
        return self._convert("DequantizeLinear", value, quantization)

    def quantize(self, value: str, quantization: Quantization | None) -> str:
        return self._convert("QuantizeLinear", value, quantization)

    def _convert(self, op: str, value: str, quantization: Quantization | None) -> str:
        if quantization is None:
            return value
        scale, zero_point = quantization.scale, quantization.zero_point
        if zero_point.dtype.itemsize <= 2 or (zero_point.dtype != INT64 and op == "DequantizeLinear"):
            return self.node(op, value, scale, zero_point, axis=quantization.axis, block_size=quantization.block_size)
        # ONNX lacks the wide types, which are for biases and accumulators and have no zero point.
        if op == "DequantizeLinear":
            return self.node("Mul", self.cast(value, FLOAT32), scale)
        return self.cast(self.node("Round", self.node("Div", value, scale)), zero_point.dtype)

    def activate(self, value: str, activation: int) -> str:
        if activation == Activation.NONE:
            return value
        if activation == Activation.TANH:
            return self.node("Tanh", value)
        if activation not in _CLIPPING:
            raise self.unsupported(f"the fused activation {activation}")
        dtype = FLOAT32 if self.quantization(self.output) else self.output.dtype
        if activation == Activation.RELU and is_float(dtype):
            return self.node("Relu", value)
        return self.node("Clip", value, *(np.array(end, dtype) for end in _CLIPPING[activation] if end is not None))

    @property
    def activation(self) -> int:
        """The fused activation, for the operators that have one."""
        return int(getattr(self.options, "FusedActivationFunction", int)())

    def finish(self, real: str) -> str:
        """Makes the output's stored value from the operator's real result."""
        return self.quantize(self.activate(real, self.activation), self.quantization(self.output))
