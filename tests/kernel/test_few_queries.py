"""Attention for a query or two, against NumPy."""

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.kernel.test_templates import kinds
from tests.support import DEVICES, assert_same, random


def attention(q, k, v, visible):
    scores = np.where(visible, q.astype(float) @ k.astype(float).swapaxes(-1, -2) / 8, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v.astype(float)).astype(np.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("group", "queries", "size", "stored"), [(3, 1, 64, "f2"), (1, 3, 16, "f4"), (10, 1, 128, "f2")]
)
def test_keys_that_a_table_picks_from_a_pool(group, queries, size, stored, device):
    q, pool = E.input("q", (2, 2, group, queries, size)), E.input("pool", (4, 400, size), stored)
    rows, visible = E.input("rows", (2, "keys"), "int64"), E.input("visible", (2, 1, 1, queries, "keys"), "bool")
    k, v = E.split(pool[:, rows].swapaxes(0, 1).astype("float32")[:, :, None], 2, axis=1)
    y = E.softmax(E.where(visible, q @ k.swapaxes(-1, -2) / 8, -np.inf)) @ v
    model, rng = strida.build({"y": y}, device=device), np.random.default_rng(0)
    q, pool = random(*q.shape), random(*pool.shape).astype(stored)
    for keys in (2, 37, 333):
        rows, visible = rng.integers(0, 400, (2, keys)), rng.random((2, 1, 1, queries, keys)) < 0.8
        visible[0, ..., : keys // 3] = visible[0, ..., keys - keys // 4 :] = False
        visible[1, 0, 0, 0] &= keys != 37  # a query that sees nothing gives NaN
        k, v = np.split(pool[:, rows].swapaxes(0, 1)[:, :, None], 2, axis=1)
        assert_same(model(q, pool, rows, visible), attention(q, k, v, visible))
    assert device == "reference" or "few_queries" in kinds(model)


@pytest.mark.parametrize("device", DEVICES)
def test_a_finite_mask_and_a_guard_against_nan(device):
    q, k, v, bias = random(3, 1, 32), random(3, 70, 32), random(3, 70, 16), np.zeros((3, 1, 70), np.float32)
    bias[0], bias[1], bias[2, 0, 9:] = -np.inf, np.finfo("f").min, np.finfo("f").min
    inputs = [E.input(name, x.shape) for name, x in zip("qkvb", (q, k, v, bias), strict=True)]
    weights = E.softmax(inputs[0] @ inputs[1].swapaxes(1, 2) / 8 + inputs[3])
    model = strida.build({"y": E.where(E.isnan(weights), 0, weights) @ inputs[2]}, device=device)
    want = np.stack([np.zeros((1, 16), "f"), v[1].mean(0, keepdims=True), attention(q[2], k[2], v[2], bias[2] == 0)])
    assert_same(model(q, k, v, bias), want)
