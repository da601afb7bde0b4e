"""Operators that work on each element by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.schema import DATA_TYPES
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import along_channels, runtime_dtype, stored
from strida.ir.dtypes import BOOL, FLOAT32, INT32, is_float


def _silu(g: Emitter, x: Value) -> Value:
    return g.node("Mul", x, g.node("Sigmoid", x))


def _square(g: Emitter, x: Value) -> Value:
    return g.node("Mul", x, x)


def _floor_divide(g: Emitter, a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return g.node("Floor", g.node("Div", a, b))
    return g.node("Div", g.node("Sub", a, g.node("Mod", a, b)), b)


def _floor_modulo(g: Emitter, a: Value, b: Value) -> Value:
    """For integers MNN has the two remainders the other way round: this one takes the dividend's sign."""
    if is_float(a.dtype):
        return g.node("Sub", a, g.node("Mul", _floor_divide(g, a, b), b))
    return g.node("Mod", a, b, fmod=1)


def _atan2(g: Emitter, y: Value, x: Value) -> Value:
    half_turn = g.node("Where", g.node("Less", y, 0), np.array(-np.pi, FLOAT32), np.array(np.pi, FLOAT32))
    # Dividing a zero by 1 keeps the origin from giving NaN.
    angle = g.node("Atan", g.node("Div", y, g.node("Where", g.node("Equal", y, 0), np.array(1, FLOAT32), x)))
    return g.node("Where", g.node("Less", x, 0), g.node("Add", angle, half_turn), angle)


def _power_of_two(g: Emitter, exponent: Value) -> Value:
    """ONNX shifts only unsigned numbers, so shifts are written as products and quotients."""
    return g.cast(g.node("Pow", np.array(2, FLOAT32), g.cast(exponent, FLOAT32)), exponent.dtype)


def _round(g: Emitter, x: Value) -> Value:
    """Halves go away from zero, where ONNX takes them to the even neighbour."""
    nearest = g.node("Round", x)
    is_half = g.node("Equal", g.node("Abs", g.node("Sub", x, nearest)), 0.5)
    return g.node("Where", is_half, g.node("Add", x, g.node("Mul", g.node("Sign", x), 0.5)), nearest)


# Each is the name of an ONNX operator, or a function that builds the result.
_BINARY: dict[str, str | Callable[[Emitter, Value, Value], Value]] = {
    "ADD": "Add",
    "SUB": "Sub",
    "MUL": "Mul",
    "DIV": "Div",
    "REALDIV": "Div",
    "POW": "Pow",
    "MINIMUM": "Min",
    "MAXIMUM": "Max",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "EQUAL": "Equal",
    "BITWISE_AND": "BitwiseAnd",
    "BITWISE_OR": "BitwiseOr",
    "BITWISE_XOR": "BitwiseXor",
    "FLOORDIV": _floor_divide,
    "FLOORMOD": _floor_modulo,
    "ATAN2": _atan2,
    "MOD": lambda g, a, b: g.node("Mod", a, b, fmod=1 if is_float(a.dtype) else None),
    "NOTEQUAL": lambda g, a, b: g.node("Not", g.node("Equal", a, b)),
    "SquaredDifference": lambda g, a, b: _square(g, g.node("Sub", a, b)),
    "LOGICALOR": lambda g, a, b: g.node("Or", g.cast(a, BOOL), g.cast(b, BOOL)),
    "LOGICALXOR": lambda g, a, b: g.node("Not", g.node("Equal", a, b)),
    "LEFTSHIFT": lambda g, a, b: g.node("Mul", a, _power_of_two(g, b)),
    "RIGHTSHIFT": lambda g, a, b: _floor_divide(g, a, _power_of_two(g, b)),
    "MUL_SILU": lambda g, a, b: g.node("Mul", a, _silu(g, b)),
}

_SAME_IN_ONNX = "Abs Neg Floor Ceil Sqrt Exp Log Sin Cos Tan Asin Acos Atan Reciprocal Sinh Cosh Asinh Acosh Atanh"
_UNARY: dict[str, str | Callable[[Emitter, Value], Value]] = {
    **{name.upper(): name for name in f"{_SAME_IN_ONNX} Sign Erf Sigmoid Tanh HardSwish".split()},
    "BNLL": "Softplus",
    "GELU_STANDARD": "Gelu",
    "SQUARE": _square,
    "SILU": _silu,
    "ROUND": _round,
    "RSQRT": lambda g, x: g.node("Reciprocal", g.node("Sqrt", x)),
    "LOG1P": lambda g, x: g.node("Log", g.node("Add", x, 1)),
    "EXPM1": lambda g, x: g.node("Sub", g.node("Exp", x), 1),
    "ERFC": lambda g, x: g.node("Add", g.node("Neg", g.node("Erf", x)), 1),
    "GELU": lambda g, x: g.node("Gelu", x, approximate="tanh"),
}


@translates(*[f"BinaryOp.{name}" for name in _BINARY], params="BinaryOp")
def binary(g: Emitter, op: Op) -> Value:
    a, b = op.inputs
    widest = b if a.shape is not None and b.shape is not None and b.rank > a.rank else a
    dtype = b.dtype if is_float(b.dtype) else a.dtype
    a, b = g.cast(a, dtype), g.cast(b, dtype)
    rule = _BINARY[op.name.partition(".")[2]]
    result = g.node(rule, a, b) if isinstance(rule, str) else rule(g, a, b)
    if result.dtype == BOOL:
        result = g.cast(result, INT32)
    if op.params.activationType == 1:
        result = g.node("Relu", result)
    return replace(result, layout=widest.layout)


@translates(*[f"UnaryOp.{name}" for name in _UNARY])
def unary(g: Emitter, op: Op) -> Value:
    rule = _UNARY[op.name.partition(".")[2]]
    return g.node(rule, op.x) if isinstance(rule, str) else rule(g, op.x)


@translates("Eltwise", params="Eltwise")
def eltwise(g: Emitter, op: Op) -> Value:
    combine = choose({0: "Mul", 1: "Add", 2: "Max", 3: "Sub"}, op.params.type, "Eltwise type")
    terms = op.inputs
    if factors := op.params.coeff.tolist():
        terms = [x if factor == 1 else g.node("Mul", x, factor) for x, factor in zip(terms, factors, strict=True)]
    return reduce(lambda a, b: g.node(combine, a, b), terms[1:], terms[0])


@translates("Sigmoid", "TanH")
def squash(g: Emitter, op: Op) -> Value:
    return g.node(op.name.capitalize(), op.x)


@translates("ReLU", params="Relu")
def relu(g: Emitter, op: Op) -> Value:
    return g.node("LeakyRelu", op.x, alpha=op.params.slope) if op.params.slope else g.node("Relu", op.x)


@translates("ReLU6", params="Relu6")
def clip(g: Emitter, op: Op) -> Value:
    bounds = np.array([op.params.minValue, op.params.maxValue])
    if not is_float(op.x.dtype):
        bounds = bounds.clip(np.iinfo(op.x.dtype).min, np.iinfo(op.x.dtype).max)
    return g.node("Clip", op.x, *bounds.tolist())


@translates("ELU", params="ELU")
def elu(g: Emitter, op: Op) -> Value:
    return g.node("Elu", op.x, alpha=op.params.alpha)


@translates("Selu", params="Selu")
def selu(g: Emitter, op: Op) -> Value:
    return g.node("Selu", op.x, alpha=op.params.alpha, gamma=op.params.scale)


@translates("PReLU", params="PRelu")
def prelu(g: Emitter, op: Op) -> Value:
    if len(op.params.slope) == 1:
        return g.node("LeakyRelu", op.x, alpha=float(op.params.slope[0]))
    return g.as_image(op.x, lambda x: g.node("PRelu", x, along_channels(x, op.params.slope)))


@translates("Scale", params="Scale")
def scale(g: Emitter, op: Op) -> Value:
    factors, bias = stored(op, op.params.scaleData, op.params.biasData)

    def compute(x: Value) -> Value:
        x = g.node("Mul", x, along_channels(x, factors))
        return g.node("Add", x, along_channels(x, bias)) if len(bias) else x

    return g.as_image(op.x, compute)


@translates("Cast", params="CastParam")
def cast(g: Emitter, op: Op) -> Value:
    x = g.cast(op.x, BOOL) if DATA_TYPES.get(op.params.dstT) == "BOOL" else op.x
    return g.cast(x, runtime_dtype(op.params.dstT))


@translates("CastLike")
def cast_like(g: Emitter, op: Op) -> Value:
    return g.cast(op.x, op.inputs[1].dtype)


@translates("Select")
def select(g: Emitter, op: Op) -> Value:
    condition, a, b = op.inputs
    return replace(g.node("Where", g.cast(condition, BOOL), a, g.cast(b, a.dtype)), layout=a.layout)
