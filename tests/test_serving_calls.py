"""What a service needs of a model: its own output arrays, stopping one run, compiling ahead, and bounded memory."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strida
from strida import expr as E
from strida import system, tuning
from strida.devices import thread_pool
from strida.devices.thread_pool import Native, ThreadPool
from strida.executable.threads import Shared
from strida.runtime.model import session_of
from tests.support import DEVICES, assert_same, parse, random

on_every_device = pytest.mark.parametrize("device", DEVICES)
WEIGHTS = random(8, 8)


def layer(**options):
    x = E.input("x", ("batch", "length", 8))
    return strida.build({"y": x @ WEIGHTS, "positive": x[x > 0]}, **options)


@on_every_device
def test_outputs_go_into_the_arrays_of_the_caller(device):
    model, x = layer(device=device), random(2, 5, 8)
    for y in (np.empty_like(x), np.empty((8, 5, 2), "float32").T):
        out = {"y": y, "positive": np.empty((x > 0).sum(), "float32")}
        results = model.run({"x": x}, out=out)
        assert all(results[name] is out[name] for name in out)
        assert_same(y, x @ WEIGHTS)
        assert_same(out["positive"], x[x > 0])


@on_every_device
def test_an_input_may_be_the_output(device):
    x = random(2, 5, 8)
    both = x.copy()
    assert_same(layer(device=device).run({"x": both}, out={"y": both})["positive"], x[x > 0])
    assert_same(both, x @ WEIGHTS)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"z": np.empty(1)}, "no output"),
        ({"y": np.empty((2, 5, 7), "float32")}, r"the output is float32 \[2, 5, 8\]"),
        ({"y": np.empty((2, 5, 8))}, "is float64"),
        ({"y": np.broadcast_to(np.float32(0), (2, 5, 8))}, "read-only"),
        ({"y": [0]}, "expected an array"),
    ],
)
def test_an_unfit_output_array_is_refused(out, message):
    with pytest.raises(strida.InputError, match=message):
        layer().run({"x": random(2, 5, 8)}, out=out)


@on_every_device
def test_an_event_stops_one_run_alone(device):
    step = E.input("step", (), "int64")
    model = strida.build({"y": E.while_loop(lambda x: x < 5, lambda x: (x + step,), (0,))[0]}, device=device)
    model(1)
    first, second = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        stopped, other = (pool.submit(model.run, {"step": 0}, 30, stop=event) for event in (first, second))
        first.set()
        assert isinstance(stopped.exception(), strida.Stopped)
        assert model(2) == 6 and not other.done()
        second.set()
    assert isinstance(other.exception(), strida.Stopped)


def test_no_call_in_a_prepared_range_compiles():
    model = layer()
    model.prepare(batch=range(1, 4), length=range(1, 300))
    for batch, length in [(1, 1), (1, 2), (3, 1), (2, 2), (3, 3), (3, 299), (1, 299)]:
        x = random(batch, length, 8)
        assert_same(model(x)[0], x @ WEIGHTS)
        assert model.last_run.resize != "replanned" and not model.last_run.kernels_compiled


@pytest.mark.parametrize(("sizes", "message"), [({"batch": 1}, "length"), ({"batch": 1, "length": 2, "n": 1}, "'n'")])
def test_prepare_names_a_size_that_is_missing_or_unknown(sizes, message):
    with pytest.raises(strida.InputError, match=message):
        layer().prepare(**sizes)


def test_a_size_beyond_the_model_is_named_with_its_limit():
    data = parse(
        """g (float[length] x) => (float[] y) { n = Shape(x) some = Slice(table, zero, n) y = Add(x, some) }""",
        table=random(512),
        zero=[0],
    )
    with pytest.raises(strida.InputError, match="length is 600, and this model allows at most 512"):
        strida.load(data)(random(600))


@pytest.mark.parametrize(
    "growth", ["new = Concat<axis=0>(old, old)", "s = SequenceConstruct(old, old) new = ConcatFromSequence<axis=0>(s)"]
)
def test_the_memory_limit_holds_in_a_loop(growth):
    data = parse(
        f"""g (float[4] x, int64 trips) => (float[] y) {{ grown = Loop(trips, yes, x) <body = b (int64 i, bool going,
            float[] old) => (bool on, float[] new) {{ on = Identity(going) {growth} }}> y = ReduceMax(grown) }}""",
        yes=True,
    )
    model, x = strida.load(data, memory_limit=1 << 20), random(4)
    with pytest.raises(strida.LimitError, match="memory"):
        model(x, 22)
    assert model(x, 8) == x.max()


def test_working_memory_shrinks_after_one_large_call():
    x = E.input("x", ("n", 8))
    model = strida.build({"y": (x @ random(8, 1024)).cumsum(1).sum(1)})
    idle = session_of(model).workspaces.idle
    model(random(1 << 14, 8))
    assert sum(workspace.size for workspace in idle) >= 64 << 20
    for _ in range(tuning.RUNS_BEFORE_RELEASE + 1):
        model(random(4, 8))
    assert sum(workspace.size for workspace in idle) < 1 << 20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000", "pod/memory.max": "4096"}),
        (
            "3:cpu,cpuacct:/box\n2:memory:/box",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_the_quotas_of_a_container_are_respected(membership, files, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(system, "_core_quotas", system._core_quotas.__wrapped__)
    assert (system.available_cores(), system.available_memory.__wrapped__()) == (1, 4096)


def test_a_worker_that_was_falling_asleep_does_not_miss_the_next_run(monkeypatch):
    """Its first stint ends just as a run begins, which therefore does not find it among the sleepers."""
    monkeypatch.setattr(thread_pool, "_pools", {})  # so that no model takes this one
    pool, stints, began = ThreadPool(2), queue.SimpleQueue(), []

    def work(words, number):
        is_first = not began
        began.append(number)
        pool._words[Shared.RUNS] = is_first
        stints.put(number)

    pool.wake(Native(None, work, []))
    assert [stints.get(timeout=30) for _ in range(2)] == [1, 1]
