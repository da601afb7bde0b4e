"""Calls that keep coming alike take a quicker way, which must change nothing that a user can see."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strida
from strida import expr as E
from strida import tuning
from strida.runtime.model import session_of
from tests.support import assert_same, parse, random

X = random(2, 3)


def settled(model, **feeds):
    for _ in range(tuning.CALLS_BEFORE_A_ROUTINE + 1):
        model.run(feeds)
    assert session_of(model).run_routine(feeds) is not None
    return model


def averaging(**options):
    x, mean, runs = E.input("x", ("n", 3)), E.parameter(np.zeros(3, "f"), name="mean"), E.parameter(0, name="runs")
    following = mean * 0.5 + x.sum(0)
    return strida.build({"y": x + mean, "mean_now": following}, {mean: following, runs: runs + 1}, **options)


def test_any_mix_of_calls_resets_and_clones_agrees_with_the_reference():
    models, rng, kept, routines = [averaging(), averaging(device="reference")], np.random.default_rng(0), [], 0
    for _ in range(1500):
        x, event = rng.random((2, 3), "f"), rng.integers(300)
        x = [x[:1], np.asfortranarray(x), x.tolist(), x[::-1]][event] if event < 4 else x
        for number, model in enumerate(models):
            if event == 4:
                model.reset_state()
            elif event == 5:
                model.state["mean"] = np.ones(3, "f")
            elif event == 6:
                models[number] = model.clone()
        kept.append([model.run({"x": x}, timeout=9 if event == 7 else None) for model in models])
        routines += isinstance(session_of(models[0]).last.run, tuple)
        assert models[0].state["runs"] == models[1].state["runs"]
    assert routines > 750
    for got, want in kept:  # only now, as later runs must leave earlier results alone
        assert list(got) == list(want)
        assert_same(got["y"], want["y"])
        assert_same(got["mean_now"], want["mean_now"])


@pytest.mark.parametrize("feeds", [{}, {"z": X}, {"x": X, "z": X}, {"x": X.view(np.int32).astype(complex)}, {"x": X.T}])
def test_bad_inputs_are_still_refused(feeds):
    model = settled(averaging(), x=X)
    before = model.state["runs"]
    with pytest.raises(strida.InputError):
        model.run(feeds)
    assert model.state["runs"] == before


def test_the_report_is_that_of_any_other_run():
    model = averaging()
    model(X), model(X)
    usual, report = model.last_run, settled(model, x=X).last_run
    assert vars(report) | {"seconds": 0} == vars(usual) | {"seconds": 0} and report.seconds > 0
    model(X[:1]), model(X)
    assert model.last_run.resize == "resized"


def test_an_input_that_decides_a_shape_is_still_read():
    model = strida.load(parse("g (float[2, 3] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"))
    settled(model, x=X, shape=(shape := np.array([3, 2])))
    shape[:] = 6, 1
    assert model(X, shape).shape == (6, 1)


def test_a_bad_index_leaves_the_state_alone():
    total = E.parameter(np.float32(0), name="total")
    model = strida.build({"y": total}, {total: total + E.const([1.0, 2.0])[E.input("i", (), "int64")]})
    before = settled(model, i=np.array(1)).state["total"]
    with pytest.raises(strida.InputError, match="range"):
        model(np.array(2))
    assert (model(np.array(0)), model.state["total"]) == (before, before + 1)


def test_a_run_that_turns_out_long_can_be_cancelled():
    (y,) = E.while_loop(lambda y: y >= 0, lambda y: y * y, E.input("x", ()))
    model = settled(strida.build({"y": y}), x=np.array(-1, "f"))
    threading.Timer(0.1, model.cancel).start()
    with pytest.raises(strida.Stopped):
        model(np.array(1, "f"))
    assert model(np.array(-2, "f")) == -2


def test_threads_lose_no_update_and_get_their_own_results():
    model, doubling = settled(averaging(), x=X), settled(strida.build({"y": E.input("x", (2, 3)) * 2}), x=X)
    before, inputs = model.state["runs"], [X + number for number in range(3000)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model, inputs))
        assert_same(list(pool.map(doubling, inputs)), np.array(inputs) * 2)
    assert model.state["runs"] == before + 3000
