"""Elementary functions on float32 vectors, and conversions of 16-bit floats.

The polynomials are minimax fits over the stated ranges. tests/kernel/test_maths.py bounds each function's error,
and checks infinities and NaN, which every function passes on as IEEE 754 says.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from strida.codegen.kernel.ir import F32, F64, I32, I64, U16, U32, Value

_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_FLOOR = -86.5  # below it exp gives 0: subnormal numbers would slow down whatever follows
_EXP_CEILING = 88.72283
WIDEST_ANGLE = 2.0**24  # up to which `sine` holds

# (exp(r) - 1) / r for |r| <= ln(2) / 2
_EXPM1 = (1.0, 0.49999994, 0.166665211, 0.041668389, 0.00836871006, 0.00138146128)
# 2^r for |r| <= 1/2
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)
# (log(1 + f) - f) / f^2 for 1 + f from sqrt(1/2) to sqrt(2)
_LOG = (-0.499999821, 0.333339334, -0.250025839, 0.199634776, -0.165517882, 0.148836836, -0.144268796, 0.089795284)
# tanh(x) / x and erf(x) / x in powers of x^2, up to 0.55 and 0.8
_TANH = (1.0, -0.333329588, 0.133209422, -0.0526841469, 0.0164587628)
_ERF = (1.12837899, -0.376115471, 0.112698495, -0.0262382682, 0.00404185196)
# sin(pi * x) / x in powers of x^2, up to 1/2
_SINE = (3.14159274, -5.16770983, 2.55006981, -0.598242044, 0.0775602609)
# atan(x) / x in powers of x^2, up to tan(pi / 8): Taylor's series
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(9))
# log2(erfc(x)) / x up to 4, and log2(erfc(x / sqrt(2))) / x up to 6
_LOG_ERFC = (-1.6279186, -0.918257594, -0.149292111, 0.0301131848, -0.00294114742, -0.00017135439, 5.08299272e-05)
_LOG_TAIL = (-1.15112674, -0.459002078, -0.0531220324, 0.00791533105, -0.000727616192, 2.95086993e-05)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.builder.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = x.builder.fma(result, x, coefficient)
    return result


def _abs(x: Value) -> Value:
    return x.builder.function("fabs", x)


def _times_power_of_two(x: Value, rounded: Value) -> Value:
    """`x * 2^n`, where `rounded` is `n + _ROUNDER` and the result is a normal number."""
    return (x.bitcast(I32) + (rounded.bitcast(I32) << 23)).bitcast(F32)


def _exp2_in_range(x: Value) -> Value:
    if x.builder.has_exponential:
        return x.builder.function("exp2", x)
    rounded = x + _ROUNDER
    return _times_power_of_two(polynomial(x - (rounded - _ROUNDER), _EXP2), rounded)


def _exp_parts(x: Value, rounder: float) -> tuple[Value, Value]:
    """(m, n + rounder), where exp(x) = m * 2^n."""
    k = x.builder
    rounded = k.fma(x, math.log2(math.e), rounder)
    n = rounded - rounder
    return polynomial(k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x)), (1.0, *_EXPM1)), rounded


def exp(x: Value) -> Value:
    k = x.builder
    if k.has_exponential:
        return k.function("exp", x)
    result = _times_power_of_two(*_exp_parts(x, _ROUNDER))
    return k.select(x <= _EXP_CEILING, k.select(x < _EXP_FLOOR, 0.0, result), x + math.inf)


def exp_of_negative(x: Value) -> Value:
    """For softmax: cheaper, as x <= 0 cannot overflow, and a result far below 1 needs fewer exact bits."""
    k = x.builder
    if k.has_exponential:
        return k.function("exp2", x * math.log2(math.e))
    rounded = k.fma(x, math.log2(math.e), _ROUNDER + 127)
    r = k.fma(x, math.log2(math.e), (_ROUNDER + 127) - rounded)
    scale = (rounded.bitcast(I32) << 23).bitcast(F32)
    return k.select(x < _EXP_FLOOR / 2, 0.0, polynomial(r, _EXP2) * scale)  # so that products stay normal too


def expm1(x: Value) -> Value:
    return x.builder.select(_abs(x) < math.log(2) / 2, x * polynomial(x, _EXPM1), exp(x) - 1)


def log(x: Value) -> Value:
    k = x.builder
    subnormal = x < 2.0**-126
    bits = k.select(subnormal, x * 2.0**23, x).bitcast(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2), so that the mantissa is centred on 1
    f = (bits - (exponent << 23)).bitcast(F32) - 1
    n = exponent.cast(F32)
    n = k.select(subnormal, n - 23, n)
    result = k.fma(n, _LN2_HIGH, k.fma(n, _LN2_LOW, k.fma(f * f, polynomial(f, _LOG), f)))
    special = k.select(x.eq(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    near_zero = x.builder.fma(x * x, polynomial(x, _LOG), x)
    return x.builder.select((x > math.sqrt(0.5) - 1) & (x < math.sqrt(2) - 1), near_zero, log(x + 1))


def sigmoid(x: Value) -> Value:
    k = x.builder
    if k.has_exponential:
        return 1 / (exp(-x) + 1)
    # Within these bounds the power of two is a normal number, or infinity where the result should be 0.
    mantissa, rounded = _exp_parts(-k.max(-89.0, k.min(30.0, x)), _ROUNDER + 127)
    return 1 / k.fma(mantissa, (rounded.bitcast(I32) << 23).bitcast(F32), 1.0)


def tanh(x: Value) -> Value:
    k, size = x.builder, _abs(x)
    far = 1 - 2 / (_exp2_in_range(k.min(size, 10.0) * (2 * math.log2(math.e))) + 1)
    return k.select(size > 0.55, k.function("copysign", far, x), x * polynomial(x * x, _TANH))


def erf(x: Value) -> Value:
    k = x.builder
    size = k.min(_abs(x), 4.0)
    far = 1 - _exp2_in_range(size * polynomial(size, _LOG_ERFC))
    return k.select(_abs(x) > 0.8, k.function("copysign", far, x), x * polynomial(x * x, _ERF))


def gelu(x: Value) -> Value:
    """As `max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2`, which needs no branch and does not cancel."""
    k = x.builder
    size = k.min(_abs(x), 6.0)
    tail = _exp2_in_range(k.fma(size, polynomial(size, _LOG_TAIL), -1.0))
    return k.fma(-size, tail, k.max(0.0, x))


def angle(y: Value, x: Value) -> Value:
    """Of the point (x, y), where neither is negative."""
    k, steep = x.builder, y > x
    slope = k.select(steep, x, y) / k.select(steep, y, x)
    far = slope > math.tan(math.pi / 8)
    rest = k.select(far, (slope - 1) / (slope + 1), slope)
    angle = k.fma(rest, polynomial(rest * rest, _ATAN), k.select(far, k.value(math.pi / 4, F32), 0.0))
    return k.select(steep, math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    return x.builder.function("copysign", angle(_abs(x), x.builder.value(1.0, x.type)), x)


def sine(x: Value, half_turns: float) -> Value:
    """Of `x` and that many half turns. Counting them in float64 leaves enough bits for the fraction."""
    turned, rounder = x.cast(F64) * (1 / math.pi), 1.5 * 2**52
    turned = turned + half_turns if half_turns else turned  # adding 0 would lose the sign of -0
    rounded = turned + rounder
    rest = (turned - (rounded - rounder)).cast(F32)
    odd = rounded.bitcast(I64).cast(I32) << 31
    return ((rest * polynomial(rest * rest, _SINE)).bitcast(I32) ^ odd).bitcast(F32)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, sigmoid, tanh, erf, gelu, atan)
}


def nearest_even(x: Value) -> Value:
    """For processors with no instruction for it. From 2^23 up, floats are whole numbers."""
    k, size = x.builder, _abs(x)
    return k.function("copysign", k.select(size < 2.0**23, size + 2.0**23 - 2.0**23, size), x)


def from_bfloat16(bits: Value) -> Value:
    return (bits.cast(U32) << 16).bitcast(F32)


def to_bfloat16(x: Value) -> Value:
    bits = x.bitcast(U32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.builder.select(x.ne(x), 0x7FC0, nearest_even).cast(U16)


def from_float16(bits: Value) -> Value:
    """For processors with no instruction for it; likewise `to_float16`."""
    k, wide = bits.builder, bits.cast(U32)
    shifted = (wide & 0x7FFF) << 13
    finite = (shifted.bitcast(F32) * 2.0**112).bitcast(U32)  # moves the exponent's bias, subnormals included
    return (k.select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite) | (wide & 0x8000) << 16).bitcast(F32)


def to_float16(x: Value) -> Value:
    k, size = x.builder, _abs(x)
    bits = size.bitcast(U32)
    subnormal = (size + 0.5).bitcast(U32) - 0x3F000000  # the sum rounds to a multiple of 2^-24
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    result = k.select(size < 2.0**-14, subnormal, k.select(size < 65520.0, normal, 0x7C00))
    return (k.select(x.ne(x), 0x7E00, result) | (x.bitcast(U32) >> 16) & 0x8000).cast(U16)
