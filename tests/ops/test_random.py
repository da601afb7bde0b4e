"""No two engines draw the same numbers, so these tests check distributions and independence."""

import numpy as np
import pytest

import strida
from tests.support import DEVICES, parse, single

pytestmark = pytest.mark.parametrize("device", DEVICES)


def draw(device, op, *inputs, **attributes):
    model, feeds = single(op, *inputs, open_sizes=True, seed=3.0, **attributes)
    return strida.load(model, device=device)(**feeds)


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (10, np.float16), (11, np.float64)])
def test_distributions(device, code, dtype):
    flat = draw(device, "RandomUniform", shape=[100, 200], low=2.0, high=4.0, dtype=code)
    assert (flat.dtype, flat.shape) == (dtype, (100, 200))
    assert np.histogram(flat.astype(float), 4, (2, 4))[0] == pytest.approx([5000] * 4, abs=250)
    bell = draw(device, "RandomNormalLike", np.zeros(20_000, dtype), mean=1.0, scale=2.0)
    assert bell.dtype == dtype
    assert np.quantile(bell.astype(float), [0.1587, 0.5, 0.9772]) == pytest.approx([-1, 1, 5], abs=0.15)


def test_bernoulli(device):
    chances = np.tile(np.float32([0, 0.25, 1]), (10_000, 1))
    never, sometimes, always = draw(device, "Bernoulli", chances, dtype=9).mean(0)
    assert (never, sometimes, always) == (0, pytest.approx(0.25, abs=0.02), 1)


def test_multinomial(device):
    logits = np.float32([[-np.inf, 100, 100 + np.log(3), -np.inf], [0, -np.inf, -np.inf, 0]])
    classes = draw(device, "Multinomial", logits, sample_size=10_000)
    shares = np.array([np.bincount(row, minlength=4) for row in classes]) / 10_000
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75, 0], [0.5, 0, 0, 0.5]], rtol=0.08)


@pytest.mark.parametrize("shape", [(), (1,), (0, 3)])
def test_small_shapes(device, shape):
    for op in ("RandomUniformLike", "RandomNormalLike"):
        assert draw(device, op, np.zeros(shape, np.int32), dtype=1).shape == shape


def test_runs_nodes_and_trips_differ_unless_seeded(device):
    text = """g () => (float[4] a, float[4] b, float[4] seeded, float[3, 4] trips) {
        a = RandomUniform <shape = [4]> ()
        b = RandomUniform <shape = [4]> ()
        seeded = RandomUniform <shape = [4], seed = 1.0> ()
        trips = Loop (count, "") <body = body (int64 i, bool go) => (bool on, float[4] row) {
            on = Identity (go)
            row = RandomUniform <shape = [4]> ()
        }>
    }"""
    model = strida.load(parse(text, count=np.int64(3)), device=device)
    first, second = model.run({}), model.run({})
    assert model.last_run.host_steps == 0
    np.testing.assert_array_equal(first.pop("seeded"), second.pop("seeded"))
    rows = np.vstack([*first.values(), *second.values()])
    assert len(np.unique(rows, axis=0)) == len(rows)
