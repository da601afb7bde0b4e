"""Python's arithmetic on sizes and on other numbers that are only known in the run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from strida.formats.torch.emitter import Emitter, Operand, Size, Value
from strida.formats.torch.rules import translates
from strida.ir.dtypes import BOOL, FLOAT64, INT64, DType


def floored(a: Value, b: Value) -> Value:
    """Python's `//`, in steps that the compiler can follow on symbolic sizes."""
    g = a.g
    if a.dtype.kind == "f":
        return g.op("Floor", a / b)
    toward_zero = g.where(b < 0, b + 1, b - 1)
    return (a - g.where(g.op("Xor", a < 0, b < 0), toward_zero, 0)) / b


def _node(op: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].g.op(op, *operands)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.g.op(op, x) if x.dtype.kind == "f" else x


def _bitwise(op: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.g.op(op if a.dtype == BOOL else f"Bitwise{op}", a, b)


# Each function on plain numbers, and on values of one type.
_FUNCTIONS: dict[str, tuple[Callable[..., float], Callable[..., Value]]] = {
    "_operator:add": (operator.add, _node("Add")),
    "_operator:sub": (operator.sub, _node("Sub")),
    "_operator:mul": (operator.mul, _node("Mul")),
    "_operator:truediv": (operator.truediv, _node("Div")),
    "_operator:floordiv": (operator.floordiv, floored),
    "_operator:mod": (operator.mod, lambda a, b: a - floored(a, b) * b),
    "_operator:pow": (operator.pow, _node("Pow")),
    "_operator:neg": (operator.neg, _node("Neg")),
    "_operator:pos": (operator.pos, _node("Identity")),
    "_operator:abs": (abs, _node("Abs")),
    "_operator:lshift": (operator.lshift, lambda a, b: a * a.g.op("Pow", 2, b)),
    "_operator:rshift": (operator.rshift, lambda a, b: floored(a, a.g.op("Pow", 2, b))),
    "_operator:eq": (operator.eq, _node("Equal")),
    "_operator:ne": (operator.ne, lambda a, b: a.g.op("Not", a.equals(b))),
    "_operator:lt": (operator.lt, _node("Less")),
    "_operator:le": (operator.le, _node("LessOrEqual")),
    "_operator:gt": (operator.gt, _node("Greater")),
    "_operator:ge": (operator.ge, _node("GreaterOrEqual")),
    "_operator:and_": (operator.and_, _bitwise("And")),
    "_operator:or_": (operator.or_, _bitwise("Or")),
    "torch:sym_not": (operator.not_, _node("Not")),
    "torch:sym_max": (max, _node("Max")),
    "torch:sym_min": (min, _node("Min")),
    "torch:sym_float": (float, _node("Identity")),
    "torch:sym_int": (int, _node("Identity")),
    "torch:_sym_sqrt": (math.sqrt, _node("Sqrt")),
    "torch:_sym_log2": (math.log2, lambda x: x.g.op("Log", x) / math.log(2)),
    "math:trunc": (math.trunc, _node("Identity")),
    "math:floor": (math.floor, _rounding("Floor")),
    "math:ceil": (math.ceil, _rounding("Ceil")),
    "builtins:round": (round, _rounding("Round")),
}


def computed(g: Emitter, name: str, operands: Sequence[Operand], least: DType) -> Operand:
    """In the widest of the operands' types and `least`."""
    plain, symbolic = _FUNCTIONS[name]
    if not any(isinstance(x, Value) for x in operands):
        return plain(*operands)
    types = [least, *(x.dtype if isinstance(x, Value) else type(x) for x in operands)]
    dtype = FLOAT64 if FLOAT64 in types else INT64 if INT64 in types else BOOL
    return symbolic(*(g.cast(x, dtype) for x in operands))


def _register(name: str) -> None:
    translates(name)(lambda g, *operands: computed(g, name, operands, g.dtype))


for _name in _FUNCTIONS:
    _register(_name)


@translates("torch:sym_sum")
def total(g: Emitter, *terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], list) else terms)


@translates("torch:sym_ite")
def choice(g: Emitter, condition: Operand, a: Operand, b: Operand) -> Value:
    return g.where(g.cast(condition, BOOL), a, b)


@translates("sym_size.int", "size.int")
def size(g: Emitter, x: Value, dim: int) -> Size:
    return x.size(dim)


@translates("sym_numel", "numel")
def count(g: Emitter, x: Value) -> Size:
    return x.count


@translates("item", "_local_scalar_dense", "is_nonzero", "prims:item")
def item(g: Emitter, x: Value) -> Value:
    return x.reshape([])


@translates(
    "_assert_scalar", "_assert_async", "_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size",
    "torch._C:_set_grad_enabled", "torch.amp.autocast_mode:_enter_autocast", "torch.amp.autocast_mode:_exit_autocast",
    "profiler:_record_function_enter_new", "profiler:_record_function_exit",
)  # fmt: skip
def without_effect(g: Emitter, *args: Any, **keywords: Any) -> None:
    """Hints to PyTorch's compiler, and switches of modes, whose effects show in the types of later results."""
