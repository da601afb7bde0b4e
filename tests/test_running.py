"""How a model behaves in a running program: stopping, threads, reports, and what it takes as input."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.support import DEVICES, assert_same, parse, random, single

on_every_device = pytest.mark.parametrize("device", DEVICES)
WEIGHTS = random(64, 64) / 8
THROUGH_A_SEQUENCE = parse(
    "g (int64[2] x) => (int64[2] y) { s = SequenceConstruct(x) y = ConcatFromSequence<axis=0>(s) }"
)


def network(**options):
    return strida.build({"y": E.softmax(E.input("x", ("batch", "length", 64)) @ WEIGHTS)}, **options)


def counter(on_host=False, **options):
    """Counts its runs. It loops for ever if the step is 0."""
    step, runs = E.input("step", (), "int64"), E.parameter(np.array(0), name="runs")

    def body(total, items):
        return total + step, strida.load(THROUGH_A_SEQUENCE)(items) if on_host else items

    total, items = E.while_loop(lambda total, _: total < 5, body, (0, E.zeros(2, "int64")))
    return strida.build({"total": total, "items": items}, updates={runs: runs + 1}, **options)


def stop_by_timeout(model):
    with pytest.raises(strida.Stopped, match="timeout"):
        model.run({"step": 0}, timeout=0.05)


def stop_by_cancelling(model):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.run, {"step": 0}, timeout=60)
        while not running.done():
            time.sleep(0.05)
            model.cancel()
    with pytest.raises(strida.Stopped, match="cancelled"):
        running.result()


def stop_by_interrupting(model):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, (signal.SIGINT,)).start()
            model.run({"step": 0}, timeout=60)
    finally:
        signal.signal(signal.SIGINT, before)


@on_every_device
@pytest.mark.parametrize("on_host", [False, True], ids=["native", "on the host"])
def test_an_endless_loop_can_be_stopped(device, on_host):
    model = counter(on_host, device=device)
    model(1)
    assert bool(model.last_run.host_steps) == on_host
    for runs, stop in enumerate([stop_by_timeout, stop_by_cancelling, stop_by_interrupting], 1):
        stop(model)
        assert model.state["runs"] == runs
        assert model(2)[0] == 6


def test_many_threads_get_the_single_threaded_answers():
    inputs = [random(batch, length, 64) for batch in (1, 3) for length in (1, 5, 40, 200)]
    wanted = list(map(network(threads=1), inputs))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(network(threads=2), inputs * 100))
    for got, want in zip(answers, wanted * 100, strict=True):
        assert_same(got, want)


def test_runs_with_state_take_turns():
    model = counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(model, [1] * 200))
    assert model.state["runs"] == 200


@on_every_device
def test_an_output_that_is_also_state_is_the_callers_to_change(device):
    total = E.parameter(np.zeros(3, np.float32), name="total")
    following = (total + E.input("x", (3,))).named("following")
    model, x = strida.build({"following": following}, updates={total: following}, device=device), np.float32([1, 2, 3])
    for runs in range(1, 5):
        result = model(x)
        assert_same(result, runs * x)
        result[:] = -1
    with pytest.raises(strida.InputError, match="no input 'total'"):
        model.run({"x": x, "total": x})


def test_state_that_sets_a_size_is_read_at_every_run():
    count, x = E.parameter(np.array(2), name="count"), np.arange(9, dtype=np.float32)
    model = strida.build({"head": E.input("x", (9,))[:count]}, updates={count: count + 1})
    for _ in range(2):
        assert [len(model(x)) for _ in range(5)] == [2, 3, 4, 5, 6]
        model.reset_state()


def test_a_clone_shares_code_and_has_its_own_state():
    model = counter()
    model(1)
    twin = model.clone()
    twin(1)
    assert (twin.last_run.kernels_compiled, twin.last_run.resize) == (0, "none")
    assert (model.state["runs"], twin.state["runs"]) == (1, 2)
    twin.reset_state()
    model.state["runs"] = 7
    assert (model.state["runs"], twin.state["runs"]) == (7, 0)


def test_models_share_a_runtime():
    runtime, x = strida.Runtime(threads=2), random(2, 300, 64)
    first, second = network(runtime=runtime), network(runtime=runtime)
    assert_same(first(x), second(x))
    assert second.last_run.kernels_compiled == 0
    with pytest.raises(strida.InputError, match="runtime"):
        network(runtime=runtime, threads=3)


def test_last_run_is_of_one_run_in_one_thread():
    model = network()
    assert model.last_run is None
    reports = []
    for shape in [(2, 9), (2, 9), (4, 90), (2, 9)]:
        model(random(*shape, 64))
        reports.append(model.last_run)
    assert [report.resize for report in reports] == ["replanned", "none", "resized", "resized"]
    assert [report.kernels_compiled for report in reports[1:]] == [0, 0, 0]
    small, large = reports[3], reports[2]
    assert large.flops == 20 * small.flops >= 2 * 360 * 64 * 64
    assert large.memory_bytes > small.memory_bytes >= 18 * 64 * 4 and small.seconds > 0
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model, random(3, 3, 64)).result()
    assert model.last_run == small


@on_every_device
def test_results_belong_to_the_caller(device):
    text = "g (float[3] x) => (float[3] x, float[3] a, float[3] b, float[3] w) { a = Neg(x)  b = Identity(a) }"
    model, x = strida.load(parse(text, w=random(3, seed=1)), device=device), random(3)
    arrays = [x, *model(x), *model(x)]
    for number, array in enumerate(arrays):
        array[...] = number
    assert [array[0] for array in arrays] == list(range(9))
    assert_same(model(x)[3], random(3, seed=1))


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_odd_arrays():
    model, x = strida.build({"y": -E.input("x", (4, 6))}), random(4, 6)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)  # and read-only
    strided = [np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x[::-1].copy()[::-1]]
    for given in [
        x,
        x,
        misaligned,
        *strided,
        x.astype(">f4"),
        x.astype(np.float64),
        x.tolist(),
        Foreign(x),
        np.ma.array(x),
    ]:
        assert_same(model(given), -x)


def test_integers_are_converted_when_no_value_changes():
    for declared, given in (np.int64, np.int32), (np.int32, np.int64):
        model = strida.build({"y": -E.input("x", (2,), declared)})
        assert_same(model(given([7, -(2**31) + 1])), declared([-7, 2**31 - 1]))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"'x' is missing; expected int32 \[n\]"),
        ({"x": [1], "z": [1]}, "no input 'z'; it takes 'x'"),
        ({"x": [[1]]}, r"'x' is int64 \[1, 1\]; expected int32 \[n\]"),
        ({"x": [1.5]}, "'x' is float64"),
        ({"x": ["1"]}, "expected int32"),
        ({"x": [2**31]}, "int32 cannot hold"),
        ({"x": np.uint32([2**31])}, "int32 cannot hold"),
        ({"x": [[1], [2, 3]]}, "not an array"),
        ([1], "takes a dict"),
    ],
)
def test_a_wrong_input_is_described(feeds, message):
    with pytest.raises(strida.InputError, match=message):
        strida.build({"y": -E.input("x", ("n",), "int32")}).run(feeds)


def test_other_mistakes_are_described():
    text = "g (float[n] x, float[m] z) => (float[] y) { hidden = Add(x, z)  y = Neg(hidden) }"
    with pytest.raises(strida.InputError, match=r"Add.*'x' \[2\], 'z' \[3\]"):
        strida.load(parse(text))(random(2), random(3))
    with pytest.raises(strida.InputError, match="nearest are 'hidden'"):
        strida.load(parse(text), outputs=["hiden"])
    with pytest.raises(strida.UnsupportedError, match=r"(?s)First.*21.*Second"):
        strida.load(parse("g (float x) => (float y) { a = First(x)  y = Second(a) }"))


@on_every_device
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "ScatterElements"])
def test_an_index_out_of_range_names_the_node(op, device):
    graph, feeds = single(op, random(20), np.arange(20), *[random(20)] * (op == "ScatterElements"), name="picker")
    model = strida.load(graph, device=device)
    for place, index in [(0, 20), (19, -21), (7, 2**62), (3, -(2**63))]:
        with pytest.raises(strida.InputError, match="picker"):
            model.run(feeds | {"in1": np.where(np.arange(20) == place, index, 0)})
    assert_same(model.run(feeds)["out0"], random(20))


@on_every_device
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_division_that_would_trap(op, device):
    graph, feeds = single(op, np.int32([7, -(2**31)]), np.int32([0, -1]))
    assert strida.load(graph, device=device)(**feeds).tolist() == [0, -(2**31) if op == "Div" else 0]


@on_every_device
def test_limits(device):
    with pytest.raises(strida.LimitError, match="limit is 100,000"):
        network(device=device, memory_limit=100_000)(random(4, 200, 64))
    with pytest.raises(strida.LimitError, match="axes"):
        strida.load(single("Neg", np.zeros([1] * 33, np.float32))[0], device=device)
    for constants in ([], [1], [0, 1]):
        for sizes in ([2**25, 2**25], [2**40, 2**40]):
            graph, feeds = single("Expand", random(1), np.array(sizes), constants=constants)
            with pytest.raises(strida.LimitError):
                strida.load(graph, device=device).run(feeds)


def test_a_constant_output_counts_against_the_memory_limit():
    data = parse("g () => (float[a, b] y) { y = ConstantOfShape(shape) }", shape=np.array([4096, 4096]))
    with pytest.raises(strida.LimitError):
        strida.load(data, memory_limit=1 << 20)()


def test_options_of_the_wrong_type_are_named():
    data, feeds = single("Relu", random(3))
    with pytest.raises(strida.InputError, match="memory_limit"):
        strida.load(data, memory_limit="1GB")
    with pytest.raises(strida.InputError, match="timeout"):
        strida.load(data).run(feeds, timeout="1s")
    assert_same(strida.load(data, threads=np.int64(2))(**feeds), np.maximum(feeds["in0"], 0))
