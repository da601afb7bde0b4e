"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from strida.errors import ModelError
from strida.ir import build
from strida.ir.dtypes import FLOAT64, is_float, is_integer
from strida.ir.tensor import Operand, Tensor, apply
from strida.ops.registry import operator
from strida.reference import value_of

_UNARY = {name: name.lower() for name in ("Neg", "Abs", "Not")} | {"BitwiseNot": "not"}
_FLOAT_FUNCTIONS = (
    "Sqrt Exp Expm1 Log Log1p Erf Sigmoid Floor Ceil Round Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)
_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")} | {
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _unary(op: str) -> Callable[..., Tensor]:
    return lambda x: apply(op, x)


def _float_function(op: str) -> Callable[..., Tensor]:
    return lambda x: apply(op, x if is_float(x.dtype) else x.cast(FLOAT64)).cast(x.dtype)


def _binary(op: str) -> Callable[..., Tensor]:
    return lambda a, b: apply(op, a, b)


def _variadic(op: str) -> Callable[..., Tensor]:
    return lambda *tensors: functools.reduce(lambda a, b: apply(op, a, b), tensors)


for _name, _op in _UNARY.items():
    operator(_name)(_unary(_op))
for _name in _FLOAT_FUNCTIONS.split():
    operator(_name)(_float_function(_name.lower()))
for _name, _op in _BINARY.items():
    operator(_name)(_binary(_op))
for _name, _op in {"Sum": "add", "Max": "max", "Min": "min"}.items():
    operator(_name, widen=True)(_variadic(_op))


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return build.where(condition, a, b)


@operator("Mean", widen=True)
def mean(*tensors: Tensor) -> Tensor:
    return sum(tensors[1:], tensors[0]) / len(tensors)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return build.where(x > 0, 1, build.where(x < 0, -1, x))


@operator("Mod", widen=True)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    remainder = apply("rem", a, b)
    if fmod or a.dtype.kind == "u":
        return remainder
    result = build.where(build.where(b < 0, -remainder, remainder) < 0, remainder + b, remainder)
    if is_integer(a.dtype):
        return result
    zero = apply("abs", result)  # a float's zero takes the divisor's sign too
    return build.where(result.eq(0), build.where(b < 0, -zero, zero), result)


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_constant and exponent.size == 1 and exponent.rank <= base.rank:
        x, value = base.widen(), value_of(exponent).item()
        if value in (1, 2, 3, 4):
            square = x * x
            return (x, square, square * x, square * square)[int(value) - 1].cast(base.dtype)
        if value in (0.5, -0.5) and is_float(x.dtype):
            root = apply("sqrt", x)
            return (root if value > 0 else 1 / root).cast(base.dtype)
    if is_integer(base.dtype) and is_integer(exponent.dtype):
        return apply("pow", base.cast(np.int64), exponent.cast(np.int64)).cast(base.dtype)
    working = base.widen().dtype if is_float(base.dtype) else FLOAT64
    return apply("pow", base.cast(working), exponent.cast(working)).cast(base.dtype)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return {"LEFT": x << amount, "RIGHT": x >> amount}[direction]


@operator("Clip")
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return apply("max", x, 0)


@operator("LeakyRelu", widen=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return build.where(x < 0, x * alpha, x)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return build.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build.where(x > alpha, x, 0)


@operator("Elu", widen=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build.where(x < 0, apply("expm1", x) * alpha, x)


@operator("Selu", widen=True)
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu", widen=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build.where(x > 0, x, apply("expm1", x / alpha) * alpha)


@operator("HardSigmoid", widen=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return build.clip(x * alpha + beta, 0, 1)


@operator("HardSwish", widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish", widen=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * apply("sigmoid", x * alpha)


@operator("Softplus", widen=True)
def softplus(x: Tensor) -> Tensor:
    y = apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))
    return build.with_derivative(y, x, lambda g, y: g * apply("sigmoid", x))  # which its parts lack at 0


@operator("Softsign", widen=True)
def softsign(x: Tensor) -> Tensor:
    return x / (apply("abs", x) + 1)


@operator("Mish", widen=True)
def mish(x: Tensor) -> Tensor:
    return x * apply("tanh", softplus(x))


@operator("Gelu", widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ModelError(f'approximate must be "none" or "tanh", not "{approximate}"')
    if approximate == "none":
        return apply("gelu", x)
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(y)) / 2 is sigmoid(2y)
    return x * apply("sigmoid", x * (x * x * (0.044715 * slope) + slope))


@operator("Shrink", widen=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if is_float(x.dtype) else x.cast(FLOAT64)
    return build.where(real < -lambd, real + bias, build.where(real > lambd, real - bias, 0)).cast(x.dtype)
