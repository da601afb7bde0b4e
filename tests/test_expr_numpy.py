"""Expressions against NumPy: each case is one function that is given either module."""

import functools
import operator

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.expr_support import check_built, check_function
from tests.support import random

X = random(3, 4, 5)
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
BITWISE = [operator.and_, operator.or_, operator.xor]


def like_numpy(function, *arrays):
    check_function(functools.partial(function, E), functools.partial(function, np), *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32", "int8", "uint8"])
def test_operators(dtype):
    a, b = np.array([[7, -7, 3], [0, 5, -2]]).astype(dtype), np.array([2, 3, -2]).astype(dtype)
    binary = ARITHMETIC + COMPARISONS + ([operator.truediv] if "float" in dtype else BITWISE)

    def function(m, x, y):
        results = [op(*pair) for op in binary for pair in [(x, y), (x, 3), (5, y), (a, y)]]
        results += [-x, +x, abs(x), x**2, 2 ** (abs(y) % 4), x @ y, a @ y, m.maximum(x, y), m.minimum(x, 1), m.sign(x)]
        return results + ([] if "float" in dtype else [~x, x << 2, x >> (abs(y) % 4)])

    like_numpy(function, a, b)


def test_booleans():
    def function(m, a, b):
        results = [op(a, b) for op in [*BITWISE, *COMPARISONS, operator.add, operator.mul]]
        return [*results, ~a, a + 1, a.sum(), a.max(0), a.argmax(1), m.where(a, b, False), m.where(b, 1, 2)]

    like_numpy(function, X[0] > 0, X[1, 0] > 0)


@pytest.mark.parametrize(
    ("a", "b", "product", "quotient"),
    [
        ("float16", 2.5, "float16", "float16"),
        ("uint8", 2, "uint8", "float32"),
        ("uint8", 0.5, "float32", "float32"),
        ("int64", np.float16([1]), "float16", "float16"),
        ("uint8", np.int8([1]), "int16", "float32"),
        ("float32", np.float64([1]), "float64", "float64"),
        ("float32", np.sqrt(2.0), "float32", "float32"),
        ("float16", [1.5], "float16", "float16"),
        ("bfloat16", np.float16([1]), "float32", "float32"),
    ],
)
def test_promotion(a, b, product, quotient):
    x = E.input("x", (2,), a)
    assert [y.dtype.name for y in (x * b, b * x, x / b)] == [product, product, quotient]


def test_numbers_keep_their_precision():
    assert (E.const(1.0, "float64") * 0.1).numpy() == 0.1
    assert (E.const([7, -7]) / 2).numpy().tolist() == [3.5, -3.5]
    assert (E.const(np.uint8(200)) / 400).numpy() == 0.5
    assert (E.const(1.0, "float64") // 0.1).numpy() == 1.0 // 0.1


def test_elementwise_functions():
    names = "abs sqrt exp log sin cos tan arcsin arccos arctan sinh cosh tanh isnan isinf floor ceil round"
    x = np.float32([0.1, 0.5, 0.9])
    like_numpy(lambda m, x: [getattr(m, name)(x) for name in names.split()], x)
    like_numpy(lambda m, x: [m.clip(x, -0.5, x[0]), x.clip(max=0), (x * 9).astype("int32"), m.where(x > 0, x, -1)], X)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, -1, (0, 2), ()])
def test_reductions(axis, keepdims):
    def function(m, x):
        results = [getattr(x, name)(axis, keepdims=keepdims) for name in ("sum", "mean", "max", "min", "prod")]
        results += [test(x > edge, axis, keepdims=keepdims) for test in (m.any, m.all) for edge in (-1, 1)]
        if isinstance(axis, tuple):
            return results
        return [*results, x.argmax(axis, keepdims=keepdims), m.argmin(x, axis, keepdims=keepdims), x.cumsum(axis)]

    like_numpy(function, X)


def test_reductions_of_nothing():
    like_numpy(lambda m, x: [x.sum(0), x.prod(), (x > 0).any(0), (x > 0).all()], random(0, 3))


def test_basic_indexing():
    s = np.s_
    keys = [
        1,
        -1,
        s[1:],
        s[:9],
        s[::-1],
        s[:, -3:-1],
        s[..., 4:0:-2],
        s[None, 0, ..., None, -2],
        s[2:1],
        s[0, 1, 2],
        (),
    ]
    like_numpy(lambda m, x: [x[key] for key in keys], X)
    assert E.const(X)[-9::-1].shape == (0, 4, 5)


def test_advanced_indexing():
    def function(m, x, i, j):
        mask = np.array([True, False, True, True])
        return [
            *(x[i], x[:, i], x[[2, 0]], x[[]], x[i, j], x[:, i, j], x[i, :, j], x[1, :, i], x[:, 1, i], x[i, None, j]),
            *(x[:, i, ..., j], x[i[0, 0]], x[i[0, 0] :, : j[0]], x[:, mask], x[:, mask, j], x[x > 0]),
            *(x[x[..., 0] > 0], x[1, x[0, :, 0] > 0, ::2], x[x > 9]),
        ]

    like_numpy(function, X, np.int32([[1], [-1]]), np.int64([3, 0, 1]))


def test_shape_functions():
    def function(m, x):
        a, b, c = x.shape
        return [
            *(x.reshape(-1), x.reshape(6, 10), x.reshape(a, -1), m.reshape(x, (c, a * b)), x.reshape(-1, b // 2, 2)),
            *(x.T, x.transpose(1, -1, 0), x.swapaxes(0, -1), x.flatten(), x[None].squeeze(0)),
            *(m.expand_dims(x, (0, -1)), m.concat([x, X[:, :1]], 1), m.stack([x, -x], -1)),
            *(*m.split(x, 2, 1), *m.split(x, [1, 3], -1), m.tile(x, 2), m.tile(x[0, 0], (a, 2))),
            *(m.pad(x, 1), m.pad(x, (0, b), constant_values=2), m.pad(x, [(1, 0), (0, 0), (2, 1)], "reflect")),
            *(m.broadcast_to(x[0, 0], (2, a, 5)), m.zeros((a, 2), "int32"), m.full(b, 7), m.arange(1, c, 2)),
            *(x / c, x.sum(0) * (1 / a), x[: a - 1], x[:, -(b // 2) :], x[a - 1], x * c**-0.5, m.where(a > b, x, -x)),
        ]

    like_numpy(function, X)


def test_shapes_are_known_at_once():
    x, other = E.input("x", ("batch", "time", 8)), E.input("other", ("rows", 8))
    batch, time, _ = x.shape
    assert (x @ random(8, 2)).shape == ("batch", "time", 2)
    assert x.flatten(0, 1).shape == ("batch*time", 8)
    assert x.flatten().reshape(batch, time, 2, -1).shape == ("batch", "time", 2, 4)
    assert E.concat([x, x[:, -1:]], 1).shape == ("batch", "time+1", 8)
    assert (x + random(7, 1)).shape == ("batch", 7, 8)
    assert other.reshape(-1, 11 * 13).shape[1] == 143
    assert x.squeeze(0).shape == ("time", 8)
    assert x.reshape(3, 40).shape == (3, 40)
    assert (x.T @ other).ndim == 3
    for unknown in (x[:5], x[x > 0], x[0] + other):
        assert isinstance(unknown.shape[0], str)
        assert unknown.shape[0] not in ("batch", "time", "rows")


def test_sizes_follow_each_call():
    x, count = E.input("x", ("n", 2)), E.input("count", (), "int64")
    kept = x[x[:, 0] > 0]
    outputs = {"head": x[:3], "kept": kept.reshape(2, kept.shape[0]), "some": E.ones((count, 2)) + x[:1]}
    calls = []
    for n in (5, 1, 2):
        x = random(n, 2)
        wanted = [x[:3], x[x[:, 0] > 0].reshape(2, -1), np.ones((n - 1, 2), "float32") + x[:1]]
        calls.append(({"x": x, "count": np.array(n - 1)}, wanted))
    check_built(outputs, *calls)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + random(4), r"Add: cannot broadcast \[n, 3\] with \[4\]"),
        (lambda x: x + random(7, 4), "cannot broadcast"),
        (lambda x: x @ random(4, 2), "inner sizes differ"),
        (lambda x: x.reshape(2, 2), "cannot reshape"),
        (lambda x: x.reshape("n", 3), "entry of a .shape"),
        (lambda x: x.sum(2), "axis=2"),
        (lambda x: x[:, 3], "index 3 is out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[0.5], "an index holds integers"),
        (lambda x: x[:, [True, False]], "mask"),
        (lambda x: E.concat([x, random(2, 4)]), "cannot join"),
        (lambda x: E.broadcast_to(x, (2, 1)), "cannot broadcast"),
        (lambda x: E.split(x, 2, 1), "do not add up"),
        (lambda x: x & x, "does not take float32"),
        (lambda x: x.astype("uint8") + 300, "out of bounds"),
        (lambda x: 1 if x > 0 else 0, "no truth value"),
        (list, "no fixed length"),
    ],
)
def test_mistakes_are_reported_at_once(mistake, message):
    with pytest.raises(strida.ModelError, match=message):
        mistake(E.input("x", ("n", 3)))
