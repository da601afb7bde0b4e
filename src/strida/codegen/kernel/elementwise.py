"""The elementwise operations in the kernel IR. `strida.reference.elementwise` says what each must give."""

from __future__ import annotations

import math
from collections.abc import Sequence

from strida.codegen.kernel import maths
from strida.codegen.kernel.ir import BOOL, F16, F32, F64, I32, I64, U8, U16, Type, Value
from strida.ir.dtypes import BOOL as BOOL_DTYPE
from strida.ir.dtypes import DType, is_half


def stored_type(dtype: DType) -> Type:
    """How an element lies in memory. Booleans are bytes; halves and narrow types are just their bits."""
    kind = dtype.kind if dtype.char in "bBhHiIlLqQfd" else "u"
    return Type(kind, 8 * dtype.itemsize)


def value_type(dtype: DType) -> Type:
    return BOOL if dtype == BOOL_DTYPE else stored_type(dtype)


def from_stored(x: Value, dtype: DType) -> Value:
    return x.ne(0) if dtype == BOOL_DTYPE else x


def to_stored(x: Value) -> Value:
    return x.cast(U8) if x.type.kind == "b" else x


def cast(x: Value, source: DType, target: DType, native_float16: bool) -> Value:
    if is_half(source) and source.char != "e":
        x = maths.from_bfloat16(x)
    elif is_half(source):
        x = x.bitcast(F16).cast(F32) if native_float16 else maths.from_float16(x)
    if is_half(target) and target.char != "e":
        return maths.to_bfloat16(x.cast(F32))
    if is_half(target):
        return x.cast(F32).cast(F16).bitcast(U16) if native_float16 else maths.to_float16(x.cast(F32))
    type = value_type(target)
    if type == BOOL:
        return x.ne(0)
    if x.type.kind == "f" and type.kind != "f" and type.bits < 64:
        x = x.cast(I64 if type == Type("u", 32) else I32)
    return x.cast(type)


def combine(op: str, a: Value, b: Value, b_is_number: bool = False) -> Value:
    """`add`, `mul`, `max` or `min`, which are also what reductions combine with."""
    k = a.builder
    if a.type.kind == "b":
        return a | b if op in ("add", "max") else a & b
    if op in ("add", "mul"):
        return k.binary(op, a, b)
    picked = k.max(b, a) if op == "max" else k.min(b, a)  # already NaN if `a` is
    return picked if a.type.kind != "f" or b_is_number else k.select(b.ne(b), b, picked)


def apply(op: str, args: Sequence[Value]) -> Value:
    x, k = args[0], args[0].builder
    match op:
        case "copy":
            return x
        case "neg":
            return -x
        case "not":
            return ~x
        case "where":
            return k.select(*args)
        case "abs":
            return k.function("fabs", x) if x.type.kind == "f" else k.select(x < 0, -x, x)
        case "add" | "mul" | "max" | "min":
            return combine(op, x, args[1])
        case "dequantize":
            return (x.cast(I32) - args[2].cast(I32)).cast(F32) * args[1]
        case "div" | "rem" if x.type.kind != "f":
            return _divide(op, x, args[1])
        case "pow":
            return k.function("pow", *args) if x.type.kind == "f" else _integer_power(*k.alike(*args))
        case "shl" | "shr":
            within = args[1].cast(Type("u", x.type.bits)) < x.type.bits
            beyond = x >> x.type.bits - 1 if op == "shr" and x.type.kind == "i" else 0
            return k.select(within, k.binary(op, x, args[1]), beyond)
    return k.binary(op, *args) if len(args) == 2 else _float_function(op, x)


def _float_function(name: str, x: Value) -> Value:
    k = x.builder
    if x.type.wide(1) == F32 and name in maths.FUNCTIONS:
        return maths.FUNCTIONS[name](x)
    if name == "sigmoid":
        return 1 / (k.function("exp", -x) + 1)
    if name == "gelu":
        assert x.type.wide(1) == F64
        return x * 0.5 * k.function("erfc", x * -math.sqrt(0.5))
    return k.function("rint" if name == "round" else name, x)


def _divide(op: str, a: Value, b: Value) -> Value:
    """Processors trap on a divisor of 0, and on the most negative number over -1."""
    k = a.builder
    negates = b.eq(-1) if a.type.kind == "i" else b.eq(0)
    result = k.binary(op, a, k.select(b.eq(0) | negates, 1, b))
    return result if op == "rem" else k.select(b.eq(0), 0, k.select(negates, -a, result))


def _integer_power(base: Value, exponent: Value) -> Value:
    k = base.builder
    result, square, rest = k.variable(1, base.type), k.variable(base), k.variable(exponent)
    for _ in k.range(0, base.type.bits - 1):
        result.store(k.select((rest.load() & 1).ne(0), result.load() * square.load(), result.load()))
        square.store(square.load() * square.load())
        rest.store(rest.load() >> 1)
    return k.select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result.load())
