"""Which operators take complex tensors, and how. Such a tensor has a last axis of (real, imaginary)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.formats.tflite.model import Operator, Tensor
from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import RULES, Rule
from strida.ir.dtypes import INT64

# Their own rules allow for the extra axis.
_AWARE = {"COMPLEX_ABS", "EXPAND_DIMS", "IF", "IMAG", "REAL", "RESHAPE", "RFFT2D", "SQUEEZE", "WHILE"}
# These only move or add elements, so they can treat each part by itself.
_LINEAR = {
    *("ADD", "ADD_N", "BROADCAST_TO", "CONCATENATION", "CUMSUM", "FILL", "GATHER", "GATHER_ND", "MEAN", "MIRROR_PAD"),
    *("NEG", "PACK", "PAD", "PADV2", "RANK", "REVERSE_V2", "SELECT", "SELECT_V2", "SHAPE", "SLICE", "SPLIT", "SPLIT_V"),
    *("STRIDED_SLICE", "SUB", "SUM", "TILE", "TRANSPOSE", "UNPACK", "ZEROS_LIKE"),
}
TAKE_COMPLEX = _AWARE | _LINEAR | {"CAST", "MUL"}


def rule_for(operator: Operator) -> Rule:
    if operator.name in _AWARE or not any(tensor.is_complex for tensor in operator.tensors()):
        return RULES[operator.name]
    special: dict[str, Rule] = {"CAST": _cast, "MUL": _multiply}
    return special.get(operator.name, _on_each_part)


def part(op: Op, x: str, index: int) -> str:
    return op.node("Gather", x, np.array(index, INT64), axis=-1)


def _joined(op: Op, real: Value, imaginary: Value) -> str:
    return op.node("Concat", *(op.node("Unsqueeze", x, ints(-1)) for x in (real, imaginary)), axis=-1)


def _as_real(tensor: Tensor) -> Tensor:
    return replace(tensor, type_name=tensor.dtype.name.upper(), data=None) if tensor.is_complex else tensor


def _on_part(op: Op, index: int) -> list[str]:
    """The results of the operator's usual rule, given one part of each complex operand."""
    inputs = [tensor and _as_real(tensor) for tensor in op.operator.inputs]
    for position, tensor in enumerate(inputs):
        if tensor and op.input(position).is_complex:
            op.scope.values[tensor] = part(op, op.stored(position), index)
    operator = replace(op.operator, inputs=inputs, outputs=list(map(_as_real, op.operator.outputs)))
    result = RULES[op.name](replace(op, operator=operator))
    return [result] if isinstance(result, str) else result


def _on_each_part(op: Op) -> list[str]:
    if not op.output.is_complex:
        return _on_part(op, 0)
    return [_joined(op, *parts) for parts in zip(_on_part(op, 0), _on_part(op, 1), strict=True)]


def _cast(op: Op) -> list[str]:
    """A real number has no imaginary part, and a cast to one drops it."""
    if op.input(0).is_complex:
        return _on_each_part(op)
    (real,) = _on_part(op, 0)
    return [op.node("Pad", op.node("Unsqueeze", real, ints(-1)), ints(0, 1), None, ints(-1))]


def _multiply(op: Op) -> str:
    (a, b), (c, d) = ([part(op, op.stored(position), index) for index in (0, 1)] for position in (0, 1))
    real = op.node("Sub", op.node("Mul", a, c), op.node("Mul", b, d))
    return _joined(op, real, op.node("Add", op.node("Mul", a, d), op.node("Mul", b, c)))
