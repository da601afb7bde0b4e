"""`strida.onnxruntime` beside the real one: the same program runs on both, and must see the same."""

import json
import os
import queue
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import strida
import strida.onnxruntime as ours
from strida import expr as E
from strida.onnxruntime import errors
from tests.support import assert_same, parse, random

X, W = random(3, 4), random(4, 2)
LAYER = parse(
    "g (float[n, 4] x, float[4, 2] w, float[2] b) => (float[n, 2] y, float[n, 2] z) { z = MatMul(x, w) y = Add(z, b) }",
    w=W,
    b=random(2),
)


def session(ort, model=LAYER, **settings):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4  # onnxruntime's run_async needs two
    for name, value in settings.items():
        getattr(options, name)(*value) if isinstance(value, tuple) else setattr(options, name, value)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def assert_equal(got, want):
    if isinstance(want, list | tuple):
        assert type(got) is type(want) and len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_equal(*pair)
    elif isinstance(want, np.ndarray):
        assert isinstance(got, np.ndarray)
        assert_same(got, want)
    else:
        assert got == want


def on_both(program):
    """Makes a test of a generator that yields what it sees."""

    def test(tmp_path):
        assert_equal(list(program(ours, tmp_path)), list(program(onnxruntime, tmp_path)))

    return test


def described(each):
    sides = each.get_inputs(), each.get_outputs(), each.get_overridable_initializers()
    return [sorted((arg.name, arg.type, arg.shape) for arg in side) for side in sides]


def public(thing):
    return {name: value for name in dir(thing) if name[0] != "_" and not callable(value := getattr(thing, name))}


@on_both
def test_descriptions(ort, _):
    text = """g (float[n, ?, 4] x, seq(int64[2]) s, optional(float16[k]) o, string t, double[7] d)
        => (float[a, b, c] y, int64[?, ?] found, int64[] count, bool has, string u, seq(double[]) parts) {
        y = Relu(x) found = NonZero(x) count = SequenceLength(s) has = OptionalHasElement(o) u = Identity(t)
        parts = SequenceConstruct(d, d) }"""
    model = onnx.load_from_string(parse(text))
    model.graph.input[-1].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.output[2].ClearField("type")
    each = session(ort, model.SerializeToString())
    yield described(each), public(each.get_modelmeta()), str(each.get_inputs()[0])
    yield each.run(None, {"x": X[None], "s": [np.int64([1, 2])], "t": np.array("é", object), "d": np.ones(2)})
    model.producer_name, model.domain, model.model_version, model.doc_string, model.graph.doc_string = *"ab", 3, *"cd"
    model.metadata_props.add(key="labels", value="cat\ndog")
    yield public(session(ort, model.SerializeToString()).get_modelmeta())
    yield each.get_providers(), each.get_provider_options(), each.end_profiling()


@on_both
def test_defaults_of_options(ort, _):
    yield [{key: int(x) if hasattr(x, "name") else x for key, x in public(kind()).items()} for kind in OPTIONS[ort]]
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"):
        yield {key: int(value) for key, value in getattr(ort, name).__members__.items()}
    yield [name for name in ours.__all__ if name != "install" and not hasattr(ort, name)], ort.__version__


OPTIONS = {ort: (ort.SessionOptions, ort.RunOptions) for ort in (ours, onnxruntime)}


@on_both
def test_running_and_feeding_initializers(ort, _):
    each, value = session(ort), ort.OrtValue.ortvalue_from_numpy(X)
    yield described(each)
    yield each.run(None, {"x": X}), each.run(["z"], {"x": X.tolist()}), each.run(["z", "y"], {"x": value})
    yield each.run([], {"x": X, "w": W * 2}), each.run(None, {"x": X, "w": -W, "b": W[0]}), each.run(None, {"x": X})
    yield [y.numpy() for y in each.run_with_ort_values(["y"], {"x": value})]
    done = queue.Queue()
    each.run_async(["y"], {"x": X}, lambda *heard: done.put(heard), "mine")
    yield done.get(timeout=60)
    each.run_async(None, {"x": X[0]}, lambda outputs, data, error: done.put((outputs, "x" in error)), None)
    yield done.get(timeout=60)


@on_both
def test_options_that_change_the_model(ort, folder):
    yield described(session(ort, add_free_dimension_override_by_name=("n", 3)))
    plain = onnx.load_from_string(parse("g (float[n, 4] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=W))
    plain.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    inline, doubled = plain.SerializeToString(), ort.OrtValue.ortvalue_from_numpy(W * 2)
    yield described(session(ort, inline, add_free_dimension_override_by_denotation=("DATA_BATCH", 5)))
    yield session(ort, inline, add_initializer=("w", doubled)).run(None, {"x": X})
    (folder / "w.bin").unlink(missing_ok=True)
    onnx.save(plain, folder / "m.onnx", save_as_external_data=True, size_threshold=0, location="w.bin")
    data, weights = (folder / "m.onnx").read_bytes(), (W * 3).tobytes()
    for model, settings in [
        (folder / "m.onnx", {}),
        (data, {"add_external_initializers": (["w"], [doubled])}),
        (data, {"add_external_initializers_from_files_in_memory": (["w.bin"], [weights], [len(weights)])}),
        (data, {"add_session_config_entry": ("session.model_external_initializers_file_folder_path", str(folder))}),
    ]:
        yield session(ort, model, **settings).run(None, {"x": X})
    session(ort, inline, optimized_model_filepath=str(saved := folder / f"{ort.__name__}.onnx"))
    yield session(onnxruntime, saved).run(None, {"x": X})


@on_both
def test_a_model_with_state_keeps_none(ort, _):
    total = E.parameter(1.0, name="total")
    each = session(ort, strida.build({"y": total * 2}, updates={total: total + E.input("x", ())}).to_bytes())
    yield [each.run(None, {"x": np.array(5, "float32")}) for _ in range(2)]


@on_both
def test_values_and_binding(ort, _):
    each, x, z = session(ort), X.copy(), np.zeros((3, 2), "float32")
    value = ort.OrtValue.ortvalue_from_numpy(x)
    yield value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()
    yield value.is_tensor(), value.has_value(), value.is_tensor_sequence(), value.data_ptr() == x.ctypes.data
    yield np.from_dlpack(value), ort.OrtValue.from_dlpack(x).numpy()
    yield ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, "uint16"), onnx.TensorProto.BFLOAT16).data_type()
    binding = each.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_output("y")
    for _ in range(2):
        each.run_with_iobinding(binding)
        yield z.copy(), binding.copy_outputs_to_cpu(), [y.numpy().copy() for y in binding.get_outputs()]
        value.update_inplace(X + 1)
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", y := ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
    each.run_with_iobinding(binding)
    yield y.numpy(), len(binding.get_outputs())


@on_both
def test_what_onnxruntime_lets_programs_get_away_with(ort, _):
    each = session(ort, parse("g (float[4] x, float by) => (float[] y) { y = Mul(x, by) }"))
    yield [each.run(None, {"x": X[0], "by": by}) for by in (X[1, :1], np.array(X[1, 0]), X[:, :1], X[1])]
    each = session(ort, parse("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    yield each.run(None, {"x": np.array(["a", np.nan, 7, None], object)})
    value = ort.OrtValue.ortvalue_from_numpy(X.T)
    yield value.numpy().strides, value.numpy().copy(), ort.OrtValue.from_dlpack(X.copy().__dlpack__()).numpy().copy()
    with warnings.catch_warnings(action="ignore"):
        for providers, options in [("CUDAExecutionProvider", None), (["CPUExecutionProvider"], {}), ([3], None)]:
            yield ort.InferenceSession(LAYER, None, providers, options).get_providers()
    yield str(ort.SessionOptions().graph_optimization_level)


@on_both
def test_subclasses_have_onnxruntimes_attributes_and_room_for_their_own(ort, _):
    class Wrapper(ort.InferenceSession):
        def __init__(self):
            super().__init__(LAYER, providers=["CPUExecutionProvider"])
            self._model = self._device = self._source = self._output_names = self._run = self._load = "mine"

    each = Wrapper()
    yield each.run(None, {"x": X}), each._providers, each._provider_options, each._model_meta.graph_name
    yield [arg.name for arg in each._inputs_meta + each._outputs_meta], each._model_bytes == LAYER


@on_both
def test_a_classifier_of_scikit_learn(ort, _):
    x, labels = random(30, 4), ["cat", "dog", "eel"] * 10
    each = session(ort, to_onnx(LogisticRegression().fit(x, labels), x).SerializeToString())
    names, scores = each.run(None, {"X": X})
    yield described(each), names, [(type(row), list(row), np.float32([*row.values()])) for row in scores]


def run_bound(ort, **feeds):
    binding = (each := session(ort)).io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([5, 2], np.float32))
    each.run_with_iobinding(binding)


FOLD = parse("g (float[n, 4] x) => (float[5] y) { y = Reshape(x, shape) }", shape=[5])


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("NoSuchFile", lambda ort: session(ort, "missing.onnx")),
        ("InvalidProtobuf", lambda ort: session(ort, b"<html>not found</html>")),
        ("InvalidArgument", lambda ort: session(ort).run(["q"], {"x": X})),
        ("InvalidArgument", lambda ort: session(ort).run(None, {"x": X, "q": X})),
        ("InvalidArgument", lambda ort: session(ort).run(None, {"x": X.T})),
        ("InvalidArgument", lambda ort: session(ort, add_free_dimension_override_by_name=("n", 2)).run([], {"x": X})),
        ("Fail", lambda ort: session(ort, FOLD).run(None, {"x": X})),
        (RuntimeError, lambda ort: run_bound(ort, q=X)),
        (RuntimeError, lambda ort: run_bound(ort, x=X)),
        (RuntimeError, run_bound),
        (TypeError, lambda ort: session(ort).run("y", {"x": X})),
        (TypeError, lambda ort: ort.InferenceSession(LAYER, ["CPUExecutionProvider"])),
        (ValueError, lambda ort: session(ort).run(None, {})),
        (ValueError, lambda ort: session(ort).set_providers(["CPUExecutionProvider"], [{}, {}])),
        (TypeError, lambda ort: session(ort, 3)),
        (AttributeError, lambda ort: session(ort, intra_op_threads=2)),
        (RuntimeError, lambda ort: ort.RunOptions().get_run_config_entry("unset")),
    ],
)
def test_errors_have_onnxruntimes_classes(kind, call):
    for ort in (onnxruntime, ours):
        with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, kind) if isinstance(kind, str) else kind):
            call(ort)


def test_terminate_stops_a_run_from_another_thread():
    (forever,) = E.while_loop(lambda x: x > 0, lambda x: x, E.input("x", ()))
    each, options = session(ours, strida.build({"y": forever}).to_bytes()), ours.RunOptions()
    assert each.run(None, {"x": -1}, options) == [-1]
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for _ in range(2):  # it stays set
        with pytest.raises(errors.Fail, match="cancelled"):
            each.run(None, {"x": 1}, options)


def test_what_cannot_be_honoured_is_refused_and_tuning_is_not():
    for settings in [
        {"register_custom_ops_library": ("ops.so",)},
        {"add_session_config_entry": ("ep.context_enable", "1")},
        {"add_session_config_entry": ("session.disable_cpu_ep_fallback", "1")},
        {"add_initializer": ("w", ours.OrtValue.ortvalue_from_numpy(X))},
    ]:
        with pytest.raises(strida.StridaError):
            session(ours, **settings)
    each = session(ours, add_session_config_entry=("session.intra_op.allow_spinning", "0"), enable_mem_pattern=False)
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        each.set_providers([("CoreMLExecutionProvider", {"ModelFormat": "MLProgram"})])
    assert each.get_providers() == ["CPUExecutionProvider"]


def test_profiling_seeds_and_own_operators(tmp_path, monkeypatch):
    monkeypatch.setattr("strida.runtime.segment._seeds", None)  # puts the unseeded source back afterwards
    noise = parse("g (float[3, 4] x) => (float[3, 4] y) { y = RandomUniformLike(x) }")
    each, draws = session(ours, noise, enable_profiling=True, profile_file_prefix=str(tmp_path / "p")), []
    for seed in (1, 2, 1):
        ours.set_seed(seed)
        draws.append(each.run(None, {"x": X})[0].tolist())
    assert draws[0] == draws[2] != draws[1]
    events = json.loads(Path(each.end_profiling()).read_text())
    assert [event["args"]["op_name"] for event in events] == ["RandomUniformLike"] * 3
    each = ours.InferenceSession(noise, operators={"RandomUniformLike": lambda x: -x})
    assert_same(each.run(None, {"x": X})[0], -X)


def test_cuda_keeps_bound_tensors_on_the_gpu():
    if "CUDAExecutionProvider" not in ours.get_available_providers():
        pytest.skip("CUDA is not available")
    each, peer = ours.InferenceSession(LAYER, providers=["CUDAExecutionProvider"]), session(onnxruntime)
    assert_equal(each.run(None, {"x": X}), peer.run(None, {"x": X}))
    x = ours.OrtValue.ortvalue_from_numpy(X, "cuda")
    y = ours.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, "cuda")
    binding = each.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape(), y.data_ptr())
    for device, value in [("cuda", X + 1), ("cpu", -X)]:
        x.update_inplace(value)
        binding.bind_output("z", device)
        each.run_with_iobinding(binding)
        assert [output.device_name() for output in binding.get_outputs()] == ["cuda", device]
        assert_equal([y.numpy(), binding.copy_outputs_to_cpu()[1]], peer.run(None, {"x": value}))
    assert_equal(each.run(None, {"x": ours.OrtValue.from_dlpack(x.__dlpack__())}), peer.run(None, {"x": -X}))
    with pytest.raises(errors.NotImplemented, match="CUDA_VISIBLE_DEVICES"):
        each.set_providers([("CUDAExecutionProvider", {"device_id": 1})])


PROGRAM = """
import importlib.metadata, importlib.util, sys
import strida.onnxruntime
strida.onnxruntime.install()
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
assert importlib.metadata.version("onnxruntime")
import onnxruntime
from onnxruntime import capi
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi._pybind_state import get_available_providers
assert onnxruntime is strida.onnxruntime and capi is sys.modules["onnxruntime.capi"]
try:
    onnxruntime.InferenceSession("m.onnx").run(["q"], {})
except InvalidArgument as error:
    assert isinstance(error, strida.InputError)
if "absent" in sys.argv:
    from onnxruntime.transformers.io_binding_helper import TypeHelper
    assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64"
    assert not importlib.util.find_spec("onnxruntime.quantization")
else:
    from onnxruntime import quantization
    assert quantization.quant_utils.InferenceSession is strida.onnxruntime.InferenceSession
assert not [name for name, x in sys.modules.items() if "onnxruntime_pybind11" in (getattr(x, "__file__", "") or "")]
"""


@pytest.mark.parametrize("real", ["absent", "present"])
def test_install(real, tmp_path, symbolic_links):
    (tmp_path / "m.onnx").write_bytes(LAYER)
    packages, paths = Path(onnxruntime.__file__).parent.parent, [str(Path(strida.__file__).parent.parent), *sys.path]
    if real == "absent":
        (copy := tmp_path / "packages").mkdir()
        for entry in packages.iterdir():
            if not entry.name.startswith("onnxruntime"):
                (copy / entry.name).symlink_to(entry)
        paths = [str(copy) if Path(path) == packages else path for path in paths]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-S", "-c", PROGRAM, real], cwd=tmp_path, env=environment, check=True)
