"""The float32 functions that WGSL lacks, leaves undefined for some arguments, or may compute to only a few digits.

They are written with its exp, sqrt and fma alone. The series are Taylor's, over ranges where they converge quickly.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from strida.kernel import maths
from strida.kernel.ir import F32, I32, U32, Value

_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(5))  # sin(x) / x in x^2, up to pi / 4
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(9))  # atan(x) / x in x^2, up to tan(pi / 8)
_HUGE = 1e9  # from here on, x^2 + 1 is x^2, which would soon overflow


def _parts_of(number: float) -> list[float]:
    """Floats that add up to it. All but the last have few bits, so that their multiples are exact."""
    parts = []
    for bits in (7, 15, 23):
        parts.append(math.floor(number * 2**bits) / 2**bits)
        number -= parts[-1]
    return [*parts, number]


def _abs(x: Value) -> Value:
    return x.builder.function("fabs", x)


def _sqrt(x: Value) -> Value:
    return x.builder.function("sqrt", x)


def copysign(size: Value, sign: Value) -> Value:
    return ((size.bitcast(U32) & 0x7FFFFFFF) | (sign.bitcast(U32) & 0x80000000)).bitcast(F32)


def _sine(x: Value, quarter_turns: int) -> Value:
    k = x.builder
    turns, rest = k.function("rint", x * (2 / math.pi)), x
    for part in _parts_of(math.pi / 2):
        rest = k.fma(turns, -part, rest)
    rest = k.max(-1.0, k.min(1.0, rest))  # the reduction loses its digits for a huge x, but the result stays bounded
    quadrant, square = turns.cast(I32) + quarter_turns, rest * rest
    size = k.select((quadrant & 1).eq(0), rest * maths.polynomial(square, _SIN), maths.polynomial(square, _COS))
    return k.select(_is_finite(x), k.select((quadrant & 2).eq(0), size, -size), math.nan)


def _is_finite(x: Value) -> Value:
    return (x.bitcast(U32) & 0x7FFFFFFF) < 0x7F800000


def _angle(y: Value, x: Value) -> Value:
    """Of the point (x, y), where neither is negative."""
    k, steep = x.builder, y > x
    slope = k.select(steep, x, y) / k.select(steep, y, x)
    far = slope > math.tan(math.pi / 8)
    rest = k.select(far, (slope - 1) / (slope + 1), slope)
    angle = k.fma(rest, maths.polynomial(rest * rest, _ATAN), k.select(far, k.value(math.pi / 4, F32), 0.0))
    return k.select(steep, math.pi / 2 - angle, angle)


def _within_one(x: Value, result: Value) -> Value:
    return x.builder.select(x.ne(x) | (_abs(x) > 1), math.nan, result)


def asin(x: Value) -> Value:
    return _within_one(x, copysign(_angle(_abs(x), _sqrt(x.builder.fma(-x, x, 1.0))), x))


def acos(x: Value) -> Value:
    angle = _angle(_sqrt(x.builder.fma(-x, x, 1.0)), _abs(x))
    return _within_one(x, x.builder.select(x < 0, math.pi - angle, angle))


def atan(x: Value) -> Value:
    return copysign(_angle(_abs(x), x.builder.value(1.0, x.type)), x)


def _half_exp(x: Value) -> Value:
    """It stays finite for as long as the result is."""
    return maths.exp(_abs(x) - math.log(2))


def sinh(x: Value) -> Value:
    grown = maths.expm1(_abs(x))
    return copysign(x.builder.select(_abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(x)), x)


def cosh(x: Value) -> Value:
    return _half_exp(x) + 0.25 / _half_exp(x)


def asinh(x: Value) -> Value:
    k, size = x.builder, _abs(x)
    usual = maths.log1p(size + x * x / (_sqrt(k.fma(x, x, 1.0)) + 1))
    return copysign(k.select(size < _HUGE, usual, maths.log(size) + math.log(2)), x)


def acosh(x: Value) -> Value:
    k, above = x.builder, x - 1
    usual = maths.log1p(above + _sqrt(above * (x + 1)))
    return k.select(x < 1, math.nan, k.select(x < _HUGE, usual, maths.log(x) + math.log(2)))


def atanh(x: Value) -> Value:
    return _within_one(x, copysign(maths.log1p(2 * _abs(x) / (1 - _abs(x))) * 0.5, x))


def power(base: Value, exponent: Value) -> Value:
    """With C's special cases. A small whole exponent is multiplied out, so that 2^3 is exactly 8."""
    k = base.builder
    base, exponent = k.alike(base, exponent)
    whole = k.function("rint", exponent).eq(exponent)
    odd = whole & k.function("rint", exponent * 0.5).ne(exponent * 0.5)
    count, square, multiplied = k.min(_abs(exponent), 32.0).cast(I32), _abs(base), k.value(1.0, base.type)
    for bit in range(5):
        multiplied, square = k.select((count & 1 << bit).ne(0), multiplied * square, multiplied), square * square
    general = k.select(_abs(base).eq(1), 1.0, maths.exp(exponent * maths.log(_abs(base))))
    size = k.select(whole & (count < 32), k.select(exponent < 0, 1 / multiplied, multiplied), general)
    undefined = ~whole & (base < 0) & _is_finite(base)
    return k.select(undefined, math.nan, k.select(odd, copysign(size, base), size))


def remainder(a: Value, b: Value) -> Value:
    """C's fmod. It is exact while the quotient is below 2^24."""
    k = a.builder
    size, divisor = k.alike(_abs(a), _abs(b))
    rest = size
    for _ in range(2):  # the second round mends a quotient that was rounded
        rest = k.fma(-k.function("floor", rest / divisor), divisor, rest)
    rest = k.select(rest < 0, rest + divisor, rest)
    return k.select(_is_finite(a), copysign(k.select(size < divisor, size, rest), a), math.nan)


def divide(a: Value, b: Value) -> Value:
    """WGSL's quotient may be off by a few bits, which would move a quantised value's rounding. One step mends it."""
    k, rough = a.builder, a / b
    mended = rough + k.fma(-rough, b, a) / b
    return k.select(_is_finite(mended) & rough.ne(0), mended, rough)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: _sine(x, 0) / _sine(x, 1),
    "pow": power,
    "rem": remainder,
    "div": divide,
} | {function.__name__: function for function in (asin, acos, atan, sinh, cosh, asinh, acosh, atanh)}
