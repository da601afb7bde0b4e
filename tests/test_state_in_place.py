"""State is updated where it lies, and a run that ends badly leaves it as it was."""

import threading

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.tools import profile
from tests.support import DEVICES, assert_same, random

on_every_device = pytest.mark.parametrize("device", DEVICES)
compiled_only = pytest.mark.parametrize("device", [device for device in DEVICES if device != "reference"])
TABLE = random(4096, 16)


def tabled(update, device, result=lambda table, new, i: table[i]):
    table, i, rows = E.parameter(TABLE, name="table"), E.input("i", ("n",), "int64"), E.input("rows", ("n", 16))
    new = update(table, i, rows)
    return strida.build({"y": result(table, new, i)}, {table: new}, device=device)


def added(table, i, rows):
    np.add.at(table, i, rows)


def twice(table, i, rows):
    table[i] = rows
    np.add.at(table, (i[::-1], 3), rows[:, 0])


UPDATES = {
    "set": (lambda table, i, rows: table.at[i].set(rows), lambda table, i, rows: table.__setitem__(i, rows)),
    "add": (lambda table, i, rows: table.at[i].add(rows), added),
    "twice": (lambda table, i, rows: table.at[i].set(rows).at[i[::-1], 3].add(rows[:, 0]), twice),
}


@on_every_device
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("reads_new", [False, True])
def test_updates_follow_numpy(device, name, reads_new):
    update, in_numpy = UPDATES[name]
    model, table = tabled(update, device, lambda old, new, i: (new if reads_new else old)[i]), TABLE.copy()
    for seed, i in enumerate(map(np.array, [[5, 9], [9, 9, -1], [0], [4095, 5, 7]])):
        rows, old = random(len(i), 16, seed=seed), table[i]
        in_numpy(table, i, rows)
        assert_same(model(i, rows), table[i] if reads_new else old)
        assert_same(model.state["table"], table)
    model.reset_state()
    assert_same(model.state["table"], TABLE, 0, 0)


@compiled_only
@pytest.mark.parametrize("name", UPDATES)
def test_only_the_rows_are_moved(device, name):
    model, feeds = tabled(UPDATES[name][0], device), {"i": np.array([1, 2]), "rows": random(2, 16)}
    model.run(feeds)
    assert model.last_run.memory_bytes < TABLE.nbytes / 10
    assert sum(step.bytes_moved for step in profile(model, feeds, runs=1).steps) < TABLE.nbytes / 10


@on_every_device
def test_nothing_that_the_caller_holds_is_overwritten(device):
    model, given = tabled(UPDATES["set"][0], device, lambda old, new, i: new), TABLE + 1
    model.state["table"] = given
    first = model([0], random(1, 16))
    read, twin, kept = model.state["table"], model.clone(), first.copy()
    model([0, 1], random(2, 16))
    assert_same(given, TABLE + 1, 0, 0)
    for held in (first, read, twin.state["table"]):
        assert_same(held, kept, 0, 0)


@on_every_device
@pytest.mark.parametrize("name", UPDATES)
def test_a_bad_index_after_the_update_undoes_it(device, name):
    model = tabled(UPDATES[name][0], device, lambda old, new, i: new[new[i, 0].astype("int64")])
    with pytest.raises(strida.InputError, match="out of range"):
        model([3, 3, 8], np.full((3, 16), 1e6, "float32"))
    assert_same(model.state["table"], TABLE, 0, 0)


@on_every_device
def test_a_bad_index_in_the_update_changes_nothing(device):
    model = tabled(UPDATES["add"][0], device)
    with pytest.raises(strida.InputError, match="4096"):
        model([3, 4096], random(2, 16))
    assert_same(model.state["table"], TABLE, 0, 0)


@on_every_device
@pytest.mark.parametrize("name", UPDATES)
def test_a_run_that_is_stopped_after_the_update_undoes_it(device, name):
    def endless(old, new, i):
        return E.while_loop(lambda x: x > 100, lambda x: (x * 1,), (new[i].sum(),))[0]

    model, stop = tabled(UPDATES[name][0], device, endless), threading.Event()
    model([3, 8], np.zeros((2, 16), "float32"))
    before = model.state["table"]
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(strida.Stopped):
        model.run({"i": [3, 8], "rows": np.full((2, 16), 1e3, "float32")}, timeout=30, stop=stop)
    assert_same(model.state["table"], before, 0, 0)


@compiled_only
def test_a_key_value_cache_takes_one_position(device):
    cache, want = E.parameter(np.zeros((2, 4, 512, 8), "float32"), name="cache"), np.zeros((2, 4, 512, 8), "float32")
    position, key = E.input("position", (), "int64"), E.input("key", (2, 4, 8))
    new = cache.at[:, :, position].set(key)
    model = strida.build({"y": new[:, :, : position + 1].sum(2)}, {cache: new}, device=device)
    for step in range(5):
        want[:, :, step] = random(2, 4, 8, seed=step)
        assert_same(model(step, want[:, :, step]), want.sum(2))
        assert model.last_run.memory_bytes < want.nbytes / 4 and not model.last_run.host_steps
    assert model.last_run.resize != "replanned"
