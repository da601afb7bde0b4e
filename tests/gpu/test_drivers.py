"""What drivers and their bindings may do: refuse, run out, and be interrupted."""

import gc
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.devices.gpu import TooManyThreads
from strida.runtime.model import session_of
from tests.gpu.support import agree, kinds, steps
from tests.support import assert_same, parse, random, single


def only(gpu, *languages):
    if gpu.target.language not in languages:
        pytest.skip(f"it concerns only {' and '.join(languages)}")


def scaling(gpu, factor):
    """Each factor makes a kernel that the process has not compiled before."""
    return strida.build({"y": E.input("x", ("n",)) * factor}, device=gpu.name)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_is_not_lost_in_a_destructor_of_wgpu(gpu, ctrl_c):
    only(gpu, "wgsl")
    model, x = scaling(gpu, 2), random(9)
    model(x)
    kind = type(gpu.device.create_command_encoder())
    with (
        mock.patch.object(kind, "__del__", lambda _: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        model(x)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(model(x), 2 * x)


def test_at_exit_other_threads_are_waited_for_and_then_kept_out(gpu):
    only(gpu, "wgsl", "opencl")
    model, x = scaling(gpu, 2), random(9)
    with mock.patch.object(gpu, "exiting_thread", None), ThreadPoolExecutor(1) as pool:
        with gpu.lock:
            (exiting := threading.Thread(target=gpu.shut_out_other_threads)).start()
            exiting.join(0.05)
            assert exiting.is_alive()
        exiting.join()
        gpu.shut_out_other_threads()
        assert isinstance(pool.submit(model, x).exception(), SystemExit)
        assert_same(model(x), 2 * x)


def test_wgpu_keeps_nothing_of_a_model_that_is_gone(gpu):
    only(gpu, "wgsl")
    from wgpu.backends.wgpu_native._helpers import generate_report

    def use():
        model = scaling(gpu, 2)
        for x in [random(size) for size in range(2, 6)] * 3:
            assert_same(model(x), 2 * x)
        del model
        gc.collect()
        return [generate_report()["hub"][kind]["kept"] for kind in ("commandBuffers", "bindGroups")]

    assert use() == use()


def test_a_kernel_that_gets_fewer_threads_than_the_device_has(gpu):
    only(gpu, "opencl")
    x, data = E.input("x", (300, 70)), random(300, 70)
    results = {"sums": E.sum(x * 3.25, 0), "turned": x.T + 3.25}
    with mock.patch.object(gpu, "compile", side_effect=TooManyThreads("few")), pytest.raises(strida.DeviceError):
        strida.build(results, device=gpu.name)(data)
    with mock.patch.object(gpu, "_most_threads_for", return_value=128):
        sums, turned = strida.build(results, device=gpu.name)(data)
    assert_same(sums, (data * 3.25).sum(0), atol=1e-3)
    assert_same(turned, data.T + 3.25)


_ATTENTION = """g (float[2, 37, 20] q, float[2, 20, 70] k, float[2, 70, 24] v) => (float[] y) {
    s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
_TEMPLATES = {
    "matmul": lambda: single("MatMul", random(17, 300), random(300, 45)),
    "conv": lambda: single("Conv", random(1, 8, 9, 9), random(24, 8, 3, 3), constants=[1], pads=[1] * 4),
    "attention": lambda: (parse(_ATTENTION), {"q": random(2, 37, 20), "k": random(2, 20, 70), "v": random(2, 70, 24)}),
    "pool": lambda: single("MaxPool", random(1, 8, 40, 41), kernel_shape=[3, 3]),
    "rows": lambda: single("Softmax", random(3, 2001)),
    "columns": lambda: single("Softmax", random(2, 300, 24), axis=1),
    "transpose": lambda: single("Transpose", random(45, 71)),
    "scan": lambda: single("CumSum", random(2, 40_003), np.int64(1), constants=[1]),
    "sort": lambda: single("TopK", random(2, 700), np.array([30]), constants=[1], outputs=2),
    "update": lambda: single("ScatterElements", random(9), np.arange(999) % 7, random(999), reduction="add"),
}


@pytest.mark.parametrize("kind", _TEMPLATES)
def test_every_template_makes_do_with_64_threads(gpu, kind):
    only(gpu, "opencl")
    with mock.patch.object(gpu, "_most_threads_for", return_value=64):
        model = agree(gpu, *_TEMPLATES[kind]())
    assert kind in kinds(model)
    sizes = [re.search(r"group_size\((\d+)", step.source) for step in steps(model)]
    assert max(int(size[1]) for size in sizes) <= 64


def test_a_cached_binary_that_the_driver_refuses_is_replaced(gpu):
    only(gpu, "opencl")
    binaries = mock.Mock(**{"get.return_value": b"from another driver" * 9})
    model, x = scaling(gpu, 4.75), random(9)
    session_of(model).compiled.backend.binaries[gpu] = binaries
    assert_same(model(x), 4.75 * x)
    assert binaries.put.called


def test_the_pool_makes_room_when_opencl_runs_out(gpu):
    only(gpu, "opencl")
    import pyopencl as cl

    gpu.take(1)
    failure = cl.RuntimeError(cl._cl._ErrorRecord(routine="migrate", code=cl.status_code.OUT_OF_RESOURCES, msg=""))
    with mock.patch.object(gpu, "allocator", side_effect=[failure, gpu.allocator(3 << 20)]):
        gpu.idle.pop(3 << 20, None)
        block = gpu.take(3 << 20)
    assert block.size == 3 << 20 and not any(gpu.idle.values())
