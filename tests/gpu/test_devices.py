"""Choosing a device, dividing a model between devices, and how a GPU's memory and failures are handled."""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.devices.gpu import OutOfMemory
from strida.runtime import devices
from tests.gpu.support import agree, steps
from tests.support import assert_same, parse, random, single

LAYERS = parse(
    """g (float[n, 16] x) => (float[n, 16] y) {
        [first] a = MatMul(x, w) [middle] b = Softmax(a) [last] c = MatMul(b, w) y = Add(c, a) }""",
    w=random(16, 16),
)


def places(model):
    return {origin: step.device for step in steps(model) for origin in step.origins}


def python(script, **environment):
    finished = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("pin", ["Softmax", "middle"])
def test_operators_and_nodes_can_be_pinned(gpu, pin):
    calls = {"x": random(9, 16)}, {"x": random(20, 16)}
    found = places(agree(gpu, LAYERS, *calls, placement={pin: "cpu"}))
    assert found.pop('Softmax "middle"') == "cpu"
    assert set(found.values()) == {gpu.name}


def test_a_model_on_the_cpu_can_send_nodes_to_a_gpu(gpu):
    model = agree(
        SimpleNamespace(name="cpu"), LAYERS, {"x": random(9, 16)}, placement={"MatMul": gpu.name, "last": "cpu"}
    )
    assert [origin for origin, device in places(model).items() if device != "cpu"] == ['MatMul "first"']


@pytest.mark.parametrize("pinned", [("Exp", "Add"), ("Tanh",)])
def test_a_tensor_that_skips_the_other_device(gpu, pinned):
    data = parse("g (float[n] x) => (float[n] y) { a = Exp(x) b = Tanh(a) y = Add(a, b) }")
    agree(gpu, data, {"x": random(9)}, {"x": random(300)}, placement=dict.fromkeys(pinned, "cpu"))


def test_an_operator_that_onnx_defines_as_a_function_is_pinned_whole(gpu):
    data, feeds = single("NegativeLogLikelihoodLoss", random(3, 5), np.array([0, 4, 2]))
    assert set(places(agree(gpu, data, feeds, placement={"NegativeLogLikelihoodLoss": "cpu"})).values()) == {"cpu"}


def test_wrong_pins_are_named():
    with pytest.raises(strida.InputError, match="nearest are 'Softmax'"):
        strida.load(LAYERS, placement={"Sofmax": "cpu"})
    with pytest.raises(strida.InputError, match="takes no placement"):
        strida.load(LAYERS, device="reference", placement={"Softmax": "cpu"})
    with pytest.raises(strida.InputError, match="one of cpu"):
        strida.load(LAYERS, placement={"Softmax": "gpu"})


@pytest.mark.parametrize(
    ("kind", "lacking", "step"), [("double", "has_float64", 2.0**-40), ("int64", "has_int64", 2**40)]
)
def test_what_a_device_lacks_runs_on_the_cpu_and_is_not_narrowed(gpu, kind, lacking, step):
    number = {"double": 11, "int64": 7}[kind]
    data = parse(
        f"""g (float[n] x, int32 start) => (float[n] y, {kind}[n] wide) <int64 trips = {{2}}, bool yes = {{1}}> {{
            a = Floor(x) b = Cast<to={number}>(a)
            wide = Loop(trips, yes, b) <body = l (int64 i, bool go, {kind}[n] v) => (bool on, {kind}[n] u) {{
                on = Identity(go) u = Add(v, step) }}>
            back = Sub(wide, b) c = Cast<to=1>(back) y = Mul(c, a) }}""",
        step=np.array(step),
    )
    with mock.patch.object(gpu, "target", replace(gpu.target, **{lacking: False})):
        model, x = strida.load(data, device=gpu.name), np.float32([1.5, -3, 7])
        y, wide = model(x, 0)
    assert_same(wide, np.floor(x).astype(wide.dtype) + 2 * step, 0, 0)
    assert_same(y, np.floor(x) * np.float32(2 * step), 0, 0)
    found = places(model)
    assert (found['Floor "a"'], found['Add "u"'], found['Mul "y"']) == (gpu.name, "cpu", gpu.name)


def test_inspect_shows_the_placement(gpu, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(LAYERS)
    command = ["inspect", str(path), "--plan", "--json", "--device", gpu.name, "--place", "Softmax=cpu"]
    plan = json.loads(python(f"import sys; from strida.cli import main; sys.argv[1:] = {command}; main()"))["plan"]
    assert [step["device"] for step in plan] == [gpu.name, "cpu", gpu.name]


def test_a_long_formula_is_cut_to_the_buffers_that_a_kernel_may_bind(gpu):
    with mock.patch.object(gpu, "target", replace(gpu.target, most_buffers=14)):
        agree(gpu, *single("Sum", *(random(8, seed=seed) for seed in range(40))))


def test_auto_never_picks_software():
    def opened(name):
        if name in ("cuda", "metal"):
            raise strida.DeviceError("absent")
        return SimpleNamespace(is_software=name in software)

    with mock.patch.object(devices, "open_gpu", opened):
        for software, best in [([], "vulkan"), (["vulkan"], "opencl"), (["vulkan", "opencl"], "cpu")]:  # noqa: B007
            assert strida.Runtime("auto").device == best


def test_a_missing_library_says_what_to_install():
    absent = "import sys; sys.modules.update(dict.fromkeys(['wgpu', 'pyopencl', 'cuda']))"
    listed = python(f"{absent}; from strida.cli import main; sys.argv[1:] = ['devices', '--json', '--all']; main()")
    described = {each["name"]: each["description"] for each in json.loads(listed)}
    assert all(f'pip install ".[{name}]"' in described[name] for name in devices.GPUS)


def test_memory_is_reused_across_sizes_and_models(gpu):
    def use():
        model = strida.load(LAYERS, device=gpu.name)
        for rows in (500, *range(2, 500, 7)):
            model(random(rows, 16))
            assert rows == 500 or (model.last_run.kernels_compiled, model.last_run.resize) == (0, "resized")

    use()
    gc.collect()
    with mock.patch.object(gpu, "allocate", wraps=gpu.allocate) as allocate:
        use()
    assert not allocate.called


def test_exhausted_memory_is_a_device_error_and_the_model_goes_on(gpu):
    model = agree(gpu, LAYERS, {"x": random(9, 16)})
    gpu.trim()
    with mock.patch.object(gpu, "allocate", side_effect=OutOfMemory("full")), pytest.raises(strida.DeviceError):
        model(random(9000, 16))
    assert_same(model(random(9000, 16)), strida.load(LAYERS, device="reference")(random(9000, 16)))


def test_a_tensor_larger_than_the_device_allows(gpu):
    with mock.patch.object(gpu, "largest_block", 1 << 16), pytest.raises(strida.DeviceError, match="allows 65,536"):
        strida.load(LAYERS, device=gpu.name)(random(9000, 16))
    data, feeds = single("Expand", np.uint8([1]), np.array([2**31]))
    with pytest.raises(strida.LimitError, match="elements"):
        strida.load(data, device=gpu.name).run(feeds)


def test_more_groups_than_one_dimension_of_a_dispatch_holds(gpu):
    x = np.arange(9_000_001, dtype=np.int32)
    assert_same(strida.build({"y": -E.input("x", x.shape, "int32")}, device=gpu.name)(x), -x)


def test_many_threads_get_the_single_threaded_answers(gpu):
    inputs, model = [random(rows, 16) for rows in (1, 5, 40, 200)], strida.load(LAYERS, device=gpu.name)
    wanted = list(map(strida.load(LAYERS, device="reference"), inputs))
    with ThreadPoolExecutor(8) as pool:
        for got, want in zip(pool.map(model, inputs * 50), wanted * 50, strict=True):
            assert_same(got, want)


def test_a_long_run_without_a_loop_can_be_stopped(gpu):
    with mock.patch.object(gpu, "target", replace(gpu.target, work_between_polls=1)):
        model = agree(gpu, LAYERS, {"x": random(10, 16)})
    with pytest.raises(strida.Stopped):
        model.run({"x": random(10, 16)}, timeout=0)


def test_a_forked_child_is_told_why_it_cannot_run(gpu):
    model = agree(gpu, LAYERS, {"x": random(9, 16)})
    with mock.patch("os.getpid", return_value=-1), pytest.raises(strida.DeviceError, match="fork"):
        model(random(9, 16))


def test_binaries_come_from_the_cache(gpu, tmp_path):
    if gpu.target.language == "wgsl":
        pytest.skip("wgpu gives no binaries")
    script = f"""
import numpy as np, strida
from strida import expr as E
from strida.runtime.devices import open_gpu
open_gpu("{gpu.name}").is_software = False  # or nothing would be kept
print(strida.build(dict(y=E.input("x", (3,)) * 7), device="{gpu.name}")(np.ones(3)))"""
    cache = {"STRIDA_CACHE": str(tmp_path), "STRIDA_CACHE_LIMIT": "100000000"}
    without_compiling = "from strida.runtime.cache import Binaries; del Binaries.put"
    assert python(script, **cache) == python(without_compiling + script, **cache) == "[7. 7. 7.]\n"
