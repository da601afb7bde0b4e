"""Operators that work on each element by itself."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import computes, translates
from strida.formats.tflite.schema import vector
from strida.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_integer

_SAME_IN_ONNX = {
    "ABS": "Abs",
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SUB": "Sub",
    "TANH": "Tanh",
}
_ON_BOOLEANS = {"ADD": "Or", "MAXIMUM": "Or", "MINIMUM": "And", "MUL": "And"}
_CLIP_RANGES = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


def _on_integers(op: Op) -> bool:
    return is_integer(op.number(0).dtype)


@computes(*_SAME_IN_ONNX)
def same_in_onnx(op: Op) -> str:
    logical = _ON_BOOLEANS.get(op.name) if op.input(0).dtype == BOOL else None
    return op.node(logical or _SAME_IN_ONNX[op.name], *map(op.real, op.positions))


@computes(*_CLIP_RANGES)
def clip(op: Op) -> str:
    return op.node("Clip", op.real(0), *map(op.number, _CLIP_RANGES[op.name]))


@computes("LEAKY_RELU")
def leaky_relu(op: Op) -> str:
    return op.node("LeakyRelu", op.real(0), alpha=float(op.options.Alpha()))


@computes("GELU")
def gelu(op: Op) -> str:
    return op.node("Gelu", op.real(0), approximate="tanh" if op.options.Approximate() else "none")


@computes("RSQRT")
def rsqrt(op: Op) -> str:
    return op.node("Reciprocal", op.node("Sqrt", op.real(0)))


@computes("SQUARE", "SQUARED_DIFFERENCE")
def square(op: Op) -> str:
    x = op.real(0) if op.name == "SQUARE" else op.node("Sub", op.real(0), op.real(1))
    return op.node("Mul", x, x)


@computes("NOT_EQUAL")
def not_equal(op: Op) -> str:
    return op.node("Not", op.node("Equal", op.real(0), op.real(1)))


@computes("ADD_N")
def add_n(op: Op) -> str:
    return reduce(lambda total, x: op.node("Add", total, x), map(op.real, op.positions))


def _integer_floor_div(op: Op, x: Value, y: Value) -> str:
    """ONNX's integer division truncates, which is one too high where it leaves another remainder than Mod does."""
    quotient = op.node("Div", x, y)
    agree = op.node("Equal", op.node("Sub", x, op.node("Mul", quotient, y)), op.node("Mod", x, y))
    return op.node("Sub", quotient, op.node("CastLike", op.node("Not", agree), quotient))


@computes("FLOOR_DIV")
def floor_div(op: Op) -> str:
    x, y = op.real(0), op.real(1)
    return _integer_floor_div(op, x, y) if _on_integers(op) else op.node("Floor", op.node("Div", x, y))


@computes("FLOOR_MOD")
def floor_mod(op: Op) -> str:
    x, y = op.real(0), op.real(1)
    if _on_integers(op):
        return op.node("Mod", x, y)
    remainder = op.node("Mod", x, y, fmod=1)  # has the sign of x, and should have that of y
    opposed = op.node("Less", op.node("Mul", remainder, op.node("Sign", y)), op.number(0))
    return op.node("Where", opposed, op.node("Add", remainder, y), remainder)


@computes("ATAN2")
def atan2(op: Op) -> str:
    y, x, zero = op.real(0), op.real(1), op.number(0)

    def is_negative(value: str) -> str:
        return op.node("Less", op.node("Add", value, op.node("Reciprocal", value)), zero)  # true of -0.0 as well

    slope = op.node("Where", op.node("Equal", y, zero), y, op.node("Div", y, x))  # avoids 0 / 0
    angle = op.node("Atan", slope)
    half_turn = op.node("Where", is_negative(y), op.number(-math.pi), op.number(math.pi))
    return op.node("Where", is_negative(x), op.node("Add", angle, half_turn), angle)


@translates("RIGHT_SHIFT")
def right_shift(op: Op) -> str:
    """ONNX shifts only unsigned numbers. Dividing by a power of two serves both kinds."""
    bits = 8 * op.output.dtype.itemsize
    distance = op.node("Clip", op.integers(1), np.array(0, INT64), np.array(bits - 1, INT64))
    divisor = op.node("Gather", 1 << np.arange(bits, dtype=INT64), distance)
    return op.cast(_integer_floor_div(op, op.integers(0), divisor), op.output.dtype)


@translates("SELECT", "SELECT_V2")
def select(op: Op) -> str:
    condition, rank = op.stored(0), op.input(1).rank
    if op.name == "SELECT" and op.input(0).rank == 1 and rank > 1:  # a vector chooses whole rows
        condition = op.node("Unsqueeze", condition, ints(*range(1, rank)))
    return choose(op, condition, op.like_output(1), op.like_output(2))


def choose(op: Op, condition: str, if_true: Value, if_false: Value) -> str:
    """`Where` between values of the output's type. Narrow ones are widened, as onnxruntime lacks them."""
    dtype = op.output.dtype
    if dtype.itemsize >= 4 or dtype.kind not in "biu":
        return op.node("Where", condition, if_true, if_false)
    return op.cast(op.node("Where", condition, op.cast(if_true, INT32), op.cast(if_false, INT32)), dtype)


@translates("BUCKETIZE")
def bucketize(op: Op) -> str:
    x, boundaries = op.stored(0), vector(op.options, "Boundaries").astype(FLOAT32)
    if op.input(0).dtype != FLOAT32:
        x, boundaries = op.cast(x, FLOAT64), boundaries.astype(FLOAT64)
    passed = op.node("GreaterOrEqual", op.node("Unsqueeze", x, ints(-1)), boundaries)
    return op.node("ReduceSum", op.cast(passed, INT32), ints(-1), keepdims=0)
