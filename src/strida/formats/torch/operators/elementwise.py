"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.formats.torch.emitter import Emitter, Operand, Value, is_constant, working_type
from strida.formats.torch.rules import NotCovered, Rule, translates
from strida.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float, is_half


def formula(*names: str, operands: int = 1) -> Callable[[Rule], Rule]:
    """Registers a rule whose first few arguments arrive as values of the type in which the result is computed."""

    def register(compute: Rule) -> Rule:
        @functools.wraps(compute)
        def rule(g: Emitter, *args: Any, **keywords: Any) -> Any:
            values = (g.cast(x, working_type(g.dtype)) for x in args[:operands])
            return compute(g, *values, *args[operands:], **keywords)

        return translates(*names)(rule)

    return register


def common_type(*operands: Operand) -> DType:
    """PyTorch's promotion. A number or a tensor of no axes counts only if it is of a higher kind than the others."""

    def standing(x: Operand) -> tuple[int, int, DType]:
        dtype = x.dtype if isinstance(x, Value) else np.dtype(type(x))
        weight = 0 if not isinstance(x, Value) or x.is_number else 2 if x.rank else 1
        return (
            2 if is_float(dtype) else int(dtype != BOOL),
            weight,
            FLOAT32 if dtype == FLOAT64 and not weight else dtype,
        )

    standings = [standing(x) for x in operands]
    types = {dtype for *rank, dtype in standings if tuple(rank) == max(each[:2] for each in standings)}
    return types.pop() if len(types) == 1 else np.result_type(*(FLOAT32 if is_half(x) else x for x in types))


def _node(op: str, for_booleans: str | None = None) -> Rule:
    return lambda g, *operands: g.op(for_booleans or op if operands[0].dtype == BOOL else op, *operands)


def _rounding(op: str) -> Rule:
    return lambda g, x: g.op(op, x) if is_float(x.dtype) else x


def _comparison(op: str) -> Rule:
    def compare(g: Emitter, a: Operand, b: Operand) -> Value:
        dtype = common_type(a, b)
        dtype = INT64 if dtype == BOOL and op != "Equal" else dtype
        return g.op(op, g.cast(a, dtype), g.cast(b, dtype))

    return compare


def _logical(op: str) -> Rule:
    return lambda g, *operands: g.op(op, *(g.cast(x, BOOL) for x in operands))


_SAME_NAME = (
    "Abs Neg Sqrt Exp Log Erf Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Reciprocal Sign Relu "
    "Selu Mish HardSwish"
)
for _op in _SAME_NAME.split():
    formula(_op.lower(), f"prims:{_op.lower()}")(_node(_op))
for _op in ("Floor", "Ceil"):
    formula(_op.lower(), f"prims:{_op.lower()}")(_rounding(_op))
for _op in ("And", "Or", "Xor"):
    formula(f"bitwise_{_op.lower()}", f"__{_op.lower()}__", operands=2)(_node(f"Bitwise{_op}", _op))
for _op in ("And", "Or", "Xor", "Not"):
    translates(f"logical_{_op.lower()}")(_logical(_op))
for _name, _op in {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}.items():
    translates(_name, f"prims:{_name}")(_comparison(_op))
formula("bitwise_not")(_node("BitwiseNot", "Not"))
formula("sgn")(_node("Sign"))
formula("round.default")(_rounding("Round"))
formula("mul", "multiply", "prims:mul", operands=2)(_node("Mul", "And"))
formula("maximum", "max.other", "prims:maximum", operands=2)(_node("Max", "Or"))
formula("minimum", "min.other", "prims:minimum", operands=2)(_node("Min", "And"))

_UNARY: dict[str, Callable[[Emitter, Value], Value]] = {
    "rsqrt": lambda g, x: 1 / g.op("Sqrt", x),
    "square": lambda g, x: x * x,
    "exp2": lambda g, x: g.op("Pow", g.cast(2, x.dtype), x),
    "log2": lambda g, x: g.op("Log", x) / math.log(2),
    "log10": lambda g, x: g.op("Log", x) / math.log(10),
    "erfc": lambda g, x: 1 - g.op("Erf", x),
    "frac": lambda g, x: x - truncated(g, x),
    "silu": lambda g, x: x * g.op("Sigmoid", x),
    "relu6": lambda g, x: clamp(g, x, 0, 6),
    "hardsigmoid": lambda g, x: g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "log_sigmoid": lambda g, x: -g.op("Softplus", -x),
}
for _name, _function in _UNARY.items():
    formula(_name)(_function)


@formula("log1p")
def log1p(g: Emitter, x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x. ONNX's Log1p is too new for the version that models are saved in."""
    rounded = x + 1
    corrected = g.op("Log", rounded) * g.where(x > 1, 1, x / (rounded - 1))
    return g.where(rounded.equals(1), x, corrected)


@formula("expm1")
def expm1(g: Emitter, x: Value) -> Value:
    grown = g.op("Exp", x)
    return g.where(g.op("Abs", x) < 1, g.op("Tanh", x / 2) * (grown + 1), grown - 1)


@formula("trunc", "fix")
def truncated(g: Emitter, x: Value) -> Value:
    return g.where(x < 0, g.op("Ceil", x), g.op("Floor", x)) if is_float(x.dtype) else x


@formula("add", "prims:add", operands=2)
def add(g: Emitter, a: Value, b: Value, alpha: Operand = 1) -> Value:
    return g.op("Or", a, b) if a.dtype == BOOL else a + b * alpha


@formula("sub", "subtract", "prims:sub", operands=2)
def subtract(g: Emitter, a: Value, b: Value, alpha: Operand = 1) -> Value:
    return a - b * alpha


@formula("rsub", operands=2)
def subtract_from(g: Emitter, a: Value, b: Value, alpha: Operand = 1) -> Value:
    return b - a * alpha


@formula("div", "divide", "true_divide", "prims:div", operands=2)
def divide(g: Emitter, a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        exact = (a - remainder(g, a, b)) / b
        return g.where(b.equals(0), a / b, g.op("Round", exact)) if is_float(a.dtype) else exact
    return truncated(g, a / b) if rounding_mode else a / b


@translates("floor_divide")
def floor_divide(g: Emitter, a: Operand, b: Operand) -> Any:
    return divide(g, a, b, "floor")


@formula("fmod", operands=2)
def fmod(g: Emitter, a: Value, b: Value) -> Value:
    return g.op("Mod", a, b, fmod=1)


@formula("remainder", operands=2)
def remainder(g: Emitter, a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        return g.op("Mod", a, b)
    rest = g.op("Mod", a, b, fmod=1)  # the only kind that ONNX has for floats
    return g.where(g.op("Sign", rest) * g.op("Sign", b) < 0, rest + b, rest)


formula("pow", "prims:pow", operands=2)(_node("Pow"))


@formula("bitwise_left_shift", "__lshift__", operands=2)
def shift_left(g: Emitter, x: Value, amount: Value) -> Value:
    return x.to(INT64) * g.op("Pow", 2, amount.to(INT64))


@formula("bitwise_right_shift", "__rshift__", operands=2)
def shift_right(g: Emitter, x: Value, amount: Value) -> Value:
    """ONNX shifts unsigned integers only. The complement of a negative number has no sign to extend."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")

    def shifted(y: Value) -> Value:
        return g.op("BitShift", y.to(unsigned), amount.to(unsigned), direction="RIGHT").to(x.dtype)

    return shifted(x) if x.dtype == unsigned else g.where(x < 0, -1 - shifted(-1 - x), shifted(x))


@formula("atan2", "arctan2", operands=2)
def atan2(g: Emitter, y: Value, x: Value) -> Value:
    angle = g.op("Atan", g.where(y.equals(0), y, y / x))
    is_below = g.op("Or", y < 0, 1 / y < 0)  # the second finds -0
    return g.where(g.op("Or", x < 0, 1 / x < 0), g.where(is_below, angle - math.pi, angle + math.pi), angle)


@translates("ne", "not_equal", "prims:ne")
def not_equal(g: Emitter, a: Operand, b: Operand) -> Value:
    return g.op("Not", _comparison("Equal")(g, a, b))


@translates("isnan")
def is_nan(g: Emitter, x: Value) -> Value:
    return g.op("IsNaN", x if is_float(x.dtype) else x.to(FLOAT32))


@translates("isinf")
def is_infinite(g: Emitter, x: Value) -> Value:
    return g.op("IsInf", x if is_float(x.dtype) else x.to(FLOAT32))


@translates("isfinite")
def is_finite(g: Emitter, x: Value) -> Value:
    return g.op("Not", g.op("Or", is_nan(g, x), is_infinite(g, x)))


@translates("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther", "prims:where")
def where(g: Emitter, condition: Value, a: Operand, b: Operand) -> Value:
    return g.where(condition.to(BOOL), g.cast(a, g.dtype), g.cast(b, g.dtype))


@translates("masked_fill")
def masked_fill(g: Emitter, x: Value, mask: Value, value: Operand) -> Value:
    return where(g, mask, value, x)


@formula("clamp", "clip", "clamp_min")
def clamp(g: Emitter, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if not isinstance(min, Value) and not isinstance(max, Value):
        return g.op("Clip", x, *(None if bound is None else g.cast(bound, x.dtype) for bound in (min, max)))
    x = x if min is None else g.op("Max", x, g.cast(min, x.dtype))
    return x if max is None else g.op("Min", x, g.cast(max, x.dtype))


@translates("clamp_max")
def clamp_max(g: Emitter, x: Value, max: Operand) -> Any:
    return clamp(g, x, None, max)


@translates("hardtanh")
def hardtanh(g: Emitter, x: Value, low: Operand = -1, high: Operand = 1) -> Any:
    return clamp(g, x, low, high)


@formula("leaky_relu")
def leaky_relu(g: Emitter, x: Value, slope: Operand = 0.01) -> Value:
    return g.where(x < 0, x * slope, x) if isinstance(slope, Value) else g.op("LeakyRelu", x, alpha=float(slope))


@formula("prelu", operands=2)
def prelu(g: Emitter, x: Value, slopes: Value) -> Value:
    return g.op("PRelu", x, slopes.reshape([-1, *[1] * (x.rank - 2)] if x.rank else []))


@formula("elu")
def elu(g: Emitter, x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    if isinstance(alpha, Value) or not is_constant(input_scale, 1):
        raise NotCovered
    return g.op("Elu", x, alpha=float(alpha)) * scale


@formula("gelu")
def gelu(g: Emitter, x: Value, approximate: str = "none") -> Value:
    return g.op("Gelu", x, approximate=approximate)


@formula("softplus")
def softplus(g: Emitter, x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    smooth = g.op("Softplus", x * beta) / beta
    # Beyond the usual threshold, the two sides agree in every digit of a float32.
    return smooth if is_constant(threshold, 20) and x.dtype == FLOAT32 else g.where(x * beta > threshold, x, smooth)


@formula("threshold")
def threshold(g: Emitter, x: Value, limit: Operand, value: Operand) -> Value:
    return g.where(g.op("LessOrEqual", x, g.cast(limit, x.dtype)), value, x)


@formula("glu")
def gated_linear_unit(g: Emitter, x: Value, dim: int = -1) -> Value:
    content, gate = g.multi("Split", 2, x, axis=dim, num_outputs=2)
    return content * g.op("Sigmoid", gate)


@formula("addcmul", operands=3)
def add_product(g: Emitter, x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + a * b * value


@formula("lerp", operands=3)
def lerp(g: Emitter, start: Value, end: Value, weight: Value) -> Value:
    return start + (end - start) * weight
