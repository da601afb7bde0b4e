"""Python's operators, with NumPy's meanings."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from strida.errors import ModelError
from strida.expr.dimensions import cast
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import apply_widened, as_expr, as_float, promote, type_of, widened
from strida.expr.recording import apply
from strida.ir.dtypes import BOOL, is_float, is_integer

Binary = Callable[[Operand, Operand], Expr]


def where(condition: Operand, x: Operand, y: Operand) -> Expr:
    """`x` where the condition is true or not 0, and `y` elsewhere."""
    x, y = promote(x, y)
    return cast(apply("Where", as_expr(condition, BOOL), widened(x), widened(y)), x.dtype)


def matmul(a: Operand, b: Operand) -> Expr:
    """`a @ b`."""
    return apply_widened("MatMul", a, b)


def negative(x: Expr) -> Expr:
    return apply("Neg", x) if is_float(x.dtype) else OPERATORS["-"](x.dtype.type(0), x)


def invert(x: Expr) -> Expr:
    if is_float(x.dtype):
        raise ModelError(f"~ takes booleans and integers, not {x.dtype}")
    return apply("Not" if x.dtype == BOOL else "BitwiseNot", x)


def _by_kind(sign: str, *, booleans: str = "", integers: str = "", floats: str = "") -> Binary:
    def function(a: Operand, b: Operand) -> Expr:
        a, b = promote(a, b)
        on_numbers = integers if is_integer(a.dtype) else floats
        op = booleans if a.dtype == BOOL else on_numbers
        if not op:
            raise ModelError(f"{sign} does not take {a.dtype}")
        return apply(op, a, b)

    return function


def _comparison(op: str) -> Binary:
    return lambda a, b: apply(op, *map(widened, promote(a, b)))


def _divide(a: Operand, b: Operand) -> Expr:
    # An integer tensor becomes float32 first, so that it can be divided by a number that its type cannot hold.
    if not any(is_float(type_of(x)) for x in (a, b)):
        a, b = as_float(a), as_float(b)
    return apply("Div", *promote(a, b))


def _remainder(a: Operand, b: Operand) -> Expr:
    """It has the sign of the divisor. ONNX's Mod offers that for integers only."""
    a, b = promote(a, b)
    if not is_float(a.dtype):
        return apply_widened("Mod", a, b)
    rest = apply("Mod", a, b, fmod=1)
    return where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Operand, b: Operand) -> Expr:
    a, b = promote(a, b)
    if is_float(a.dtype):  # flooring a / b would be off by one where the division rounds up to a whole number
        return where(b == 0, a / b, apply("Round", (a - a % b) / b))
    wide_a, wide_b = widened(a), widened(b)
    return cast(apply("Div", wide_a - wide_a % wide_b, wide_b), a.dtype)


def _shift(direction: str) -> Binary:
    """ONNX shifts only unsigned integers. A negative number is inverted around a shift to the right."""

    def function(a: Operand, b: Operand) -> Expr:
        a, b = promote(a, b)
        if not is_integer(a.dtype):
            raise ModelError(f"only integers can be shifted, not {a.dtype}")
        mask = -cast(a < 0, a.dtype) if direction == "RIGHT" and a.dtype.kind == "i" else None
        bits, amount = (cast(x, np.dtype(np.uint64)) for x in (a if mask is None else a ^ mask, b))
        shifted = cast(apply("BitShift", bits, amount, direction=direction), a.dtype)
        return shifted if mask is None else shifted ^ mask

    return function


OPERATORS: dict[str, Binary] = {
    "+": _by_kind("+", booleans="Or", integers="Add", floats="Add"),
    "-": _by_kind("-", integers="Sub", floats="Sub"),
    "*": _by_kind("*", booleans="And", integers="Mul", floats="Mul"),
    "/": _divide,
    "//": _floor_divide,
    "%": _remainder,
    "**": lambda a, b: apply_widened("Pow", a, b),
    "@": matmul,
    "&": _by_kind("&", booleans="And", integers="BitwiseAnd"),
    "|": _by_kind("|", booleans="Or", integers="BitwiseOr"),
    "^": _by_kind("^", booleans="Xor", integers="BitwiseXor"),
    "<<": _shift("LEFT"),
    ">>": _shift("RIGHT"),
    "<": _comparison("Less"),
    "<=": _comparison("LessOrEqual"),
    "==": _comparison("Equal"),
    "!=": lambda a, b: invert(OPERATORS["=="](a, b)),
}
