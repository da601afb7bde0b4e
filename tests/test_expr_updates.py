"""`x.at[key]` against NumPy's assignment and `np.add.at`."""

import numpy as np
import onnx
import pytest

import strida
from strida import expr as E
from tests.expr_support import check_built, check_function
from tests.support import random

X = random(3, 4, 5)


def assigned(x, key, value):
    y = x.copy()
    y[key] = value
    return y


def added(x, key, value):
    y = x.copy()
    np.add.at(y, key, value)
    return y


def random_key(rng, shape):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-3, 7))

    def entry(size):
        return [
            slice(None),
            slice(bound(), bound(), [None, 2, -1, -2][rng.integers(4)]),
            int(rng.integers(-size, size)),
            rng.integers(-size, size, [(2,), (3, 1), (1,)][rng.integers(3)]),
            rng.permutation(size) < 2,
        ][rng.integers(5)]

    first, last = sorted(rng.integers(len(shape) + 1, size=2))
    key = [*map(entry, shape[:last])]
    if rng.random() < 0.4:
        key = [*key[:first], ..., *map(entry, shape[last:])]
    for _ in range(rng.integers(3)):
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(6))
def test_random_keys(seed):
    rng = np.random.default_rng(seed)
    x, outputs, wanted = E.input("x", [None] * 3 if seed % 2 else X.shape), {}, []
    for case in range(8):
        key = random_key(rng, X.shape)
        shape = X[key].shape
        value = random(*[size if rng.random() < 0.8 else 1 for size in shape[rng.integers(2) :]])
        outputs |= {f"set{case}": x.at[key].set(value), f"add{case}": x.at[key].add(value)}
        wanted += [assigned(X, key, value), added(X, key, np.broadcast_to(value, shape))]
    check_built(outputs, ({"x": X}, wanted))


def test_keys_that_depend_on_the_run():
    def keys(x, i, j):
        s = np.s_
        return [
            i,
            s[:, :, i],
            s[:, i : j[0]],
            s[i::-1],
            s[:, j],
            s[i, :, j],
            x > 0,
            x[:, 0, 0] > 9,
            s[: x.shape[1] - 2],
        ]

    check_function(
        lambda x, i, j: [y for key in keys(x, i, j) for y in (x.at[key].set(7), x.at[key].add(i))],
        lambda x, i, j: [y for key in keys(x, i, j) for y in (assigned(x, key, 7), added(x, key, i))],
        *(X, np.int32(-2), np.int64([3, 0, 3])),
    )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float64"])
def test_values_take_the_type_of_the_tensor(dtype):
    x, key, value = np.array([0, 1, 1, 0], dtype), [0, 1, 0], np.float32([[2.5, 1, 1]])
    check_function(
        lambda x, v: [x.at[key].set(v), x.at[key].add(v), x.at[...].set(1), x[0].at[None].add(1)],
        lambda x, v: [assigned(x, key, v), added(x, key, v[0].astype(dtype)), np.ones_like(x), np.ones((), dtype)],
        *(x, value),
    )


def test_state_is_scattered_into_directly():
    cache, position = E.parameter(np.zeros((2, 3, 500, 4), "float32"), name="cache"), E.input("position", (), "int64")
    model = strida.build({"next": position + 1}, updates={cache: cache.at[:, :, position].set(E.input("k", (2, 3, 4)))})
    graph = onnx.load_from_string(model.to_bytes()).graph
    assert [node.op_type for node in graph.node if "cache" in node.input] == ["ScatterND"]
    model(-1, X[:2, :3, :4])
    assert np.array_equal(model.state["cache"], assigned(cache.numpy(), np.s_[:, :, -1], X[:2, :3, :4]))


def test_mistakes_are_named():
    x = E.input("x", (3, 4))
    with pytest.raises(strida.ModelError, match=r"the values \[3\] to the selection \[4\]"):
        x.at[0].set([1, 2, 3])
    with pytest.raises(strida.ModelError, match="index 3 is out of range"):
        x.at[3].add(1)
