"""`E.op`, and the functions that sort and pick."""

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.expr_support import check_built, check_function
from tests.support import random

TIES = random(3, 7, dtype="int8")


def test_sorting_is_stable_in_both_directions():
    def ours(x):
        return E.sort(x, 0), E.argsort(x), E.argsort(x, descending=True), E.sort(x, None), *E.top_k(x, 2, 0, False)

    def numpys(x):
        up, down, rows = (np.argsort(y, axis, kind="stable") for y, axis in [(x, -1), (-x, -1), (x, 0)])
        return np.sort(x, 0), up, down, np.sort(x, None), np.sort(x, 0)[:2], rows[:2]

    check_function(ours, numpys, TIES)


def test_take_along_axis_broadcasts_both_ways():
    indices = random(1, 2, 5, dtype="int32") % 4 - 2
    check_function(E.take_along_axis, lambda x, i: np.take_along_axis(x, i, -1), random(3, 1, 4), indices)


def test_operators_by_name():
    x, data = E.input("x", ("n", 4)), random(3, 4)
    values, places = E.op("TopK", x, [2], axis=-1, largest=True)
    left, right = E.op("Split", x, [1, 3], axis=1)
    _, mean = E.op("LayerNormalization", x, [1, 1, 1, 1], epsilon=1, outputs=2)
    results = {
        "values": (values, -np.sort(-data)[:, :2]),
        "places": (places, np.argsort(-data)[:, :2]),
        "right": (right - left, data[:, 1:] - data[:, :1]),
        "mean": (mean, data.mean(-1, keepdims=True)),
        "clipped": (E.op("Clip", x, None, 0), np.minimum(data, 0)),
        "reshaped": (E.op("Reshape", x, [x.shape[0] * 2, 2]), data.reshape(6, 2)),
        "cast": (E.op("Cast", x, to=np.int32), data.astype("int32")),
        "function": (E.op("Mish", x), data * np.tanh(np.log1p(np.exp(data)))),
        "foreign": (E.op("com.microsoft::QuickGelu", x, alpha=1.0), data / (1 + np.exp(-data))),
        "filled": (E.op("ConstantOfShape", [x.shape[0]], value=[2.0]), np.full(3, 2, "float32")),
    }
    assert results["reshaped"][0].shape == ("2*n", 2) and results["foreign"][0].shape == ("n", 4)
    check_built({name: y for name, (y, _) in results.items()}, ({"x": data}, [want for _, want in results.values()]))


def test_an_operator_of_a_later_opset_raises_the_saved_one():
    data = random(5)
    x = E.input("x", (5,))
    check_built({"y": E.op("Swish", x) + 1}, ({"x": data}, [data / (1 + np.exp(-data)) + 1]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: E.op("Frobnicate", x), strida.UnsupportedError, "Frobnicate"),
        (lambda x: E.op("Add", x, E.const(1)), strida.ModelError, "Add: invalid"),
        (lambda x: E.op("Relu", x, slope=1), strida.ModelError, "slope"),
        (lambda x: E.op("Relu", x, outputs=2), strida.ModelError, "Relu"),
        (lambda x: E.op("Loop", x), strida.UnsupportedError, "while_loop"),
        (lambda x: E.op("SequenceConstruct", x), strida.UnsupportedError, "expressions are tensors"),
        (lambda x: E.op("Softmax", x, axis=x), strida.ModelError, "before the run"),
        (lambda x: E.top_k(x, 5), strida.ModelError, "cannot pick 5"),
        (lambda x: E.take_along_axis(x, [0]), strida.ModelError, "2 axes"),
    ],
)
def test_misuse_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(E.input("x", (2, 4)))
