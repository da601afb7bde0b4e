"""Functions of each element, named as in NumPy, and activations, named as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from strida.expr.expression import Expr, Operand
from strida.expr.promotion import apply_widened, as_expr, as_float
from strida.expr.recording import apply
from strida.ir.dtypes import is_float


def _of_floats(name: str, op: str, keeps_integers: bool = False, **attributes: float) -> Callable[[Operand], Expr]:
    def function(x: Operand) -> Expr:
        x = as_expr(x)
        return x if keeps_integers and not is_float(x.dtype) else apply(op, as_float(x), **attributes)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {name} of each element. Integers {'stay' if keeps_integers else 'become float32 first'}."
    return function


sqrt = _of_floats("sqrt", "Sqrt")
exp = _of_floats("exp", "Exp")
log = _of_floats("log", "Log")
erf = _of_floats("erf", "Erf")
sin = _of_floats("sin", "Sin")
cos = _of_floats("cos", "Cos")
tan = _of_floats("tan", "Tan")
arcsin = _of_floats("arcsin", "Asin")
arccos = _of_floats("arccos", "Acos")
arctan = _of_floats("arctan", "Atan")
sinh = _of_floats("sinh", "Sinh")
cosh = _of_floats("cosh", "Cosh")
tanh = _of_floats("tanh", "Tanh")
isnan = _of_floats("isnan", "IsNaN")
isinf = _of_floats("isinf", "IsInf")
floor = _of_floats("floor", "Floor", keeps_integers=True)
ceil = _of_floats("ceil", "Ceil", keeps_integers=True)
round = _of_floats("round", "Round", keeps_integers=True)
sigmoid = _of_floats("sigmoid", "Sigmoid")
softplus = _of_floats("softplus", "Softplus")
hardsigmoid = _of_floats("hardsigmoid", "HardSigmoid", alpha=1 / 6)
hardswish = _of_floats("hardswish", "HardSwish")


def abs(x: Operand) -> Expr:
    """The magnitude of each element."""
    return apply_widened("Abs", x)


def sign(x: Operand) -> Expr:
    """-1, 0 or 1 for each element."""
    return apply_widened("Sign", x)


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger of each pair of elements."""
    return apply_widened("Max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller of each pair of elements."""
    return apply_widened("Min", a, b)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Expr:
    """`x` kept within the bounds, which broadcast. A bound that is None does not apply."""
    x = as_expr(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def relu(x: Operand) -> Expr:
    """`maximum(x, 0)`."""
    x = as_expr(x)
    return apply("Relu", x) if is_float(x.dtype) else maximum(x, 0)


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Expr:
    """`x`, times the slope where it is negative."""
    return apply("LeakyRelu", as_float(x), alpha=float(negative_slope))


def elu(x: Operand, alpha: float = 1.0) -> Expr:
    """`x`, or `alpha * (exp(x) - 1)` where it is negative."""
    return apply("Elu", as_float(x), alpha=float(alpha))


def gelu(x: Operand, approximate: Literal["none", "tanh"] = "none") -> Expr:
    """`x` times the standard normal distribution function at `x`."""
    return apply("Gelu", as_float(x), approximate=approximate)


def silu(x: Operand) -> Expr:
    """`x * sigmoid(x)`."""
    x = as_float(x)
    return x * sigmoid(x)
