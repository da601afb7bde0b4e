"""Makes small .mnn models with MNN's converter, and holds Strida against MNN on them."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import _tools  # MNN's converter itself; the command-line wrapper in MNN.tools uploads usage logs
import numpy as np
import onnx
import onnxruntime
import pytest
from MNN import expr, nn

import strida
from strida.formats import mnn
from strida.formats.files import ModelFile
from strida.formats.onnx import writer as onnx_writer

SEEDS = range(int(os.environ.get("STRIDA_MNN_SEEDS", "1")))  # for each family of random cases


def apart(function, *arguments):
    """MNN can corrupt its own heap, so each use of it gets a process of its own."""
    if sys.platform == "win32":
        pytest.skip("the converter runs in a forked child")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _run_converter(arguments):
    _tools.mnnconvert(["mnnconvert", *arguments])


def convert(source, *flags):
    target = source.with_suffix(".mnn")
    arguments = ["-f", source.suffix[1:].upper(), "--modelFile", str(source), "--MNNModel", str(target), *flags]
    apart(_run_converter, arguments)
    assert target.exists(), "MNN cannot convert the model"
    return target


def with_quantised_tensors(source, grids):
    """A fully quantised copy of a model with 8-bit weights. `grids` gives quantInfo by a name's first letter."""
    text = source.with_name("quantised.json")
    apart(_run_converter, ["-f", "MNN", "--modelFile", str(source), "--JsonFile", str(text)])
    net = json.loads(text.read_text())
    net["extraTensorDescribe"] = [
        {"index": index, "quantInfo": {"type": "DT_INT8", **grids[name[0]]}}
        for index, name in enumerate(net["tensorName"])
    ]
    text.write_text(json.dumps(net))
    return convert(text)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int32)


class Dice:
    """Seeded choices, as the plain Python values that JSON takes."""

    def __init__(self, seed):
        self._generator = np.random.default_rng(seed)

    def between(self, least, most):
        return int(self._generator.integers(least, most + 1))

    def several(self, count, least, most):
        return [self.between(least, most) for _ in range(count)]

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def flip(self):
        return self.pick(False, True)

    def shuffled(self, numbers):
        return self._generator.permutation(numbers).tolist()

    def normal(self, *shape):
        return self._generator.standard_normal(shape, np.float32)

    def uniform(self, *shape):
        return self._generator.random(shape, np.float32)


def from_onnx(folder, body, feeds, weights=None, flags=(), opset=17):
    """`body` is in ONNX's text syntax. Its outputs are the tensors `y` and, if it makes one, `z`."""
    weights = {name: np.asarray(array) for name, array in (weights or {}).items()}
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main () => () {{ {body} }}')
    for name, array in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    made = {name for node in model.graph.node for name in node.output}
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in "yz" if name in made)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, folder / "model.onnx")
    return convert(folder / "model.onnx", *flags)


def op(kind, inputs, outputs, table=None, **params):
    """One operator in MNN's JSON form, with tensors given by name and separated by spaces."""
    main = {"main_type": table, "main": params} if table else {}
    return {"type": kind, "name": outputs, "inputIndexes": inputs.split(), "outputIndexes": outputs.split(), **main}


def _data_type(array):
    return "DT_FLOAT" if array.dtype.kind == "f" else f"DT_{array.dtype.name.upper()}"


def const(name, array, kind="Const"):
    content = {f"{array.dtype.name}s": array.ravel().tolist()}
    return op(kind, "", name, "Blob", dims=array.shape, dataFormat="NCHW", dataType=_data_type(array), **content)


def placeholder(name, array, layout="NCHW"):
    return op("Input", "", name, "Input", dims=array.shape, dtype=_data_type(array), dformat=layout)


def _numbered(ops):
    names = list(dict.fromkeys(name for entry in ops for name in entry["outputIndexes"]))
    ends = ("inputIndexes", "outputIndexes")
    return names, [entry | {end: [names.index(name) for name in entry[end]] for end in ends} for entry in ops]


def subgraph(name, ops, outputs):
    names, nodes = _numbered(ops)
    inputs = [node["outputIndexes"][0] for node in nodes if node["type"] == "Input"]
    return {"name": name, "tensors": names, "nodes": nodes, "inputs": inputs, "outputs": [*map(names.index, outputs)]}


def from_ops(folder, ops, feeds, layout="NCHW", edit=None, **fields):
    """Writes the operators as they are, for what MNN's ONNX importer never emits."""
    names, nodes = _numbered([placeholder(name, array, layout) for name, array in feeds.items()] + ops)
    net = {"oplists": nodes, "tensorName": names, "outputName": [name for name in "yz" if name in names], **fields}
    if edit:
        edit(net)
    (folder / "model.json").write_text(json.dumps(net))
    return convert(folder / "model.json")


def written(ops, feeds, layout="NCHW"):
    """A random case, which is given a folder and returns the model's path and its inputs."""
    return lambda folder: (from_ops(folder, ops, feeds, layout), feeds)


def converted(body, feeds, weights=None, flags=()):
    """Like `written`, from ONNX's text syntax."""
    return lambda folder: (from_onnx(folder, body, feeds, weights, flags), feeds)


def read(path, shapes=None):
    return mnn.read(ModelFile.open(path), shapes)


def _run_mnn(path, runs):
    runtime = nn.create_runtime_manager(({"backend": 0, "numThread": 1},))
    module = nn.load_module_from_file(str(path), [], [], runtime_manager=runtime)
    info = module.get_info()

    def variable(array, layout):
        plain = expr.NHWC if layout == expr.NHWC else expr.NCHW
        made = expr.const(array, list(array.shape), plain, expr.float if array.dtype.kind == "f" else expr.int)
        return expr.convert(made, layout)

    def run(feeds):
        pairs = zip(info["inputNames"], info["inputs"], strict=True)
        results = module.forward([variable(feeds[name], declared.data_format) for name, declared in pairs])
        plain = [expr.convert(x, expr.NCHW) if x.data_format == expr.NC4HW4 else x for x in results]
        return {name: np.array(x.read()) for name, x in zip(info["outputNames"], plain, strict=True)}

    return [run(feeds) for feeds in runs]


def onnxruntime_runner(path, shapes=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # without VNNI, its 8-bit sums can saturate
    session = onnxruntime.InferenceSession(onnx_writer.to_bytes(read(path, shapes)), options)
    return lambda feeds: dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds), strict=True))


def mnn_results(path, runs):
    return apart(_run_mnn, path, runs)


def source_results(path, runs):
    """What the ONNX model gives that `path` was converted from. It is the oracle where MNN's own engine is wrong."""
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"))
    return [dict(zip([x.name for x in session.get_outputs()], session.run(None, run), strict=True)) for run in runs]


def check(path, *runs, oracle=mnn_results, shapes=None, also_converted=True):
    """Strida, and onnxruntime on the converted model, must agree with MNN, relative to each output's largest value."""
    expected = oracle(path, runs)
    model = strida.load(path, threads=1, shapes=shapes)
    for run in [model.run, *([onnxruntime_runner(path, shapes)] if also_converted else [])]:
        for feeds, want in zip(runs, expected, strict=True):
            got = run(feeds)
            for name, array in want.items():
                allowed = 1e-4 * np.abs(array).max() if array.dtype.kind == "f" else 0
                np.testing.assert_allclose(
                    got[name], array, rtol=0, atol=allowed, strict=True, equal_nan=False, err_msg=name
                )


def test_the_oracle_is_imported_without_its_usage_logger():
    code = (
        "import sys; sys.addaudithook(lambda event, _: event.startswith(('socket.', 'subprocess.')) and print(event));"
        "import MNN, _tools; print(*[name for name in sys.modules if name.startswith('MNN.tools')])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not any(word in printed for word in ("socket.", "subprocess.", "MNN.tools"))
