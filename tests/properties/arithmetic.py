"""Random elementwise steps and reductions."""

import math

import numpy as np
from onnx import helper

from tests.properties.sketch import require
from tests.properties.views import with_axis

DTYPES = [np.float32] * 6 + [np.int32, np.int64, np.float64, np.float16, np.int8, np.uint8, np.bool_]

_SMOOTH = {
    "Tanh": np.tanh,
    "Sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "Exp": np.exp,
    "Sin": np.sin,
    "Erf": lambda a: np.vectorize(math.erf, otypes=[a.dtype])(a),
}
_SIGNED = {"Neg": np.negative, "Abs": np.abs, "Relu": lambda a: np.maximum(a, 0)}
_STEPPED = {"Floor": np.floor, "Round": np.rint, "Sign": np.sign}
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
_LOGICAL = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}
_COMPARING = {"Less": np.less, "Equal": np.equal, "GreaterOrEqual": np.greater_equal}


def is_real(x):
    """float16 rounds so coarsely that it only takes part in exact steps."""
    return x.dtype in (np.float32, np.float64)


def is_number(x):
    return x.dtype != bool


def partner(s, x, dtype=None):
    """A tensor that broadcasts with `x`: one that the graph has, or a new one."""
    dtype = dtype or x.dtype

    def fits(y):
        pairs = (zip(a[::-1], b[::-1], strict=False) for a, b in zip(x.shapes, y.shapes, strict=True))
        return y.dtype == dtype and all(m == n or 1 in (m, n) for pair in pairs for m, n in pair)

    if s.chance(0.6) and any(map(fits, s.tensors)):
        return s.recent(fits)
    kept, first = s.rng.random(x.rank) < 0.6, s.between(0, x.rank)
    return s.fresh([np.where(kept, shape, 1).astype(int)[first:] for shape in x.shapes], dtype)


def one_of(s, table, inputs, exact=True):
    op = s.pick(*table)
    return s.add(op, inputs, table[op], exact)


def smooth(s):
    one_of(s, _SMOOTH, [s.recent(is_real)], exact=False)


def signed(s):
    one_of(s, _SIGNED, [s.recent(lambda x: x.dtype.kind in "if")])


def stepped(s):
    one_of(s, _STEPPED, [s.recent(lambda x: x.dtype.kind == "f" and x.exact)])


def binary(s):
    x = s.recent()
    one_of(s, _BINARY if is_number(x) else _LOGICAL, [x, partner(s, x)][:: s.pick(1, -1)])


def divide(s):
    x = s.recent(is_real)
    size = s.add("Abs", [partner(s, x)], np.abs)
    s.add("Div", [x, s.add("Add", [size, s.constant(1, x.dtype)], np.add)], np.divide, exact=False)


def compare(s):
    x = s.recent(lambda x: x.exact and is_number(x))
    require((y := partner(s, x)).exact)
    one_of(s, _COMPARING, [x, y])


def where(s):
    x = s.recent()
    s.add("Where", [partner(s, x, np.bool_), x, partner(s, x)], np.where)


def cast(s):
    x, dtype = s.recent(lambda x: x.exact), np.dtype(s.pick(*DTYPES))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        require(dtype.kind == "i" or all((value >= 0).all() for value in x.values))
        require(dtype.itemsize > 1 or all((abs(value) < 128).all() for value in x.values))
    s.add("Cast", [x], lambda a: a.astype(dtype), to=helper.np_dtype_to_tensor_dtype(dtype))


def reduce(s):
    x, axis = with_axis(s, lambda x: x.dtype.itemsize >= 4)
    axes = tuple(sorted({s.pick(axis, x.rank - 1), *(other for other in range(x.rank) if s.chance(0.2))}))
    op = s.pick("Sum", "Max", "Min", "Mean") if is_real(x) else s.pick("Sum", "Max", "Min")
    keep = s.chance(0.7)
    require(op == "Sum" or all(shape[axis] for shape in x.shapes for axis in axes))

    def reduced(a, _):
        wide = a.astype(np.float64) if is_real(x) else a
        return getattr(np, op.lower())(wide, axes, keepdims=keep).astype(a.dtype)

    total = s.add(f"Reduce{op}", [x, s.integers(axes)], reduced, op != "Mean", keepdims=keep)
    if keep and s.chance(0.6):
        one_of(s, _BINARY, [x, total])


def softmax(s):
    x, axis = with_axis(s, is_real)

    def weights(a):
        powers = np.exp(a - a.max(axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(axis, keepdims=True)

    s.add("Softmax", [x], weights, exact=False, axis=axis)


def arg_max(s):
    x, axis = with_axis(s, lambda x: x.exact and is_number(x))
    s.add("ArgMax", [x], lambda a: a.argmax(axis, keepdims=True), axis=axis)


def running_sum(s):
    x, axis = with_axis(s, lambda x: x.dtype.itemsize >= 4)
    s.add("CumSum", [x, s.integers(axis)], lambda a, _: a.cumsum(axis, a.dtype))


STEPS = [smooth, signed, stepped, binary, binary, binary, binary, divide, compare, where, cast, reduce, reduce, reduce]
STEPS += [softmax, arg_max, running_sum]
