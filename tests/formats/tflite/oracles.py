"""Runs a model in its format's own engine, in Strida, and as converted ONNX in onnxruntime, and compares them.

Each engine takes a list of feeds, runs them in a row in one fresh session, and gives a list of outputs for each.
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import strida
from strida import formats
from strida.formats.files import ModelFile
from strida.formats.onnx import writer as onnx_writer


def litert(data, runs, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    interpreter = Interpreter(model_content=data, num_threads=1, experimental_op_resolver_type=resolver)
    results = []
    for feeds in runs:
        inputs = list(zip(interpreter.get_input_details(), feeds, strict=True))
        if not results or any(tuple(detail["shape"]) != array.shape for detail, array in inputs):
            for detail, array in inputs:
                interpreter.resize_tensor_input(detail["index"], array.shape)
            interpreter.allocate_tensors()
        for detail, array in inputs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append([_fetch(interpreter, detail) for detail in interpreter.get_output_details()])
    return results


def _fetch(interpreter, detail):
    empty = 0 in detail["shape"]  # LiteRT refuses to hand these over
    return np.zeros(detail["shape"], detail["dtype"]) if empty else np.asarray(interpreter.get_tensor(detail["index"]))


def xnnpack(data, runs):
    """LiteRT with its default delegate, which alone has some operators."""
    return litert(data, runs, OpResolverType.AUTO)


def onert(data, runs):
    from onert import infer

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.circle"
        path.write_bytes(data)
        # onert fails on the run after a While that made no trips, so no session is used twice.
        return [list(map(np.array, infer.session(str(path), "cpu").infer(list(feeds)))) for feeds in runs]


def read(source, **options):
    return formats.read(ModelFile.open(source), **options)


def converted(source, runs, **read_options):
    """onnxruntime keeps no state, so the new values are written back into the model after each run."""
    graph, results, session = read(source, **read_options), [], None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    settings.add_session_config_entry("session.x64quantprecision", "1")  # or it saturates without VNNI
    for feeds in runs:
        if session is None or graph.state:
            session = onnxruntime.InferenceSession(onnx_writer.to_bytes(graph), settings)
        named = {info.name: array for info, array in zip(graph.inputs, feeds, strict=True)}
        values = session.run([info.name for info in graph.outputs] + list(graph.state.values()), named)
        results.append(values[: len(graph.outputs)])
        graph.initializers.update(zip(graph.state, values[len(graph.outputs) :], strict=True))
    return results


def with_sizes_opened(source, runs, device="cpu"):
    """Strida, with a name in place of every size of every input."""
    inputs = read(source).inputs
    shapes = {info.name: [f"{info.name}_{axis}" for axis in range(len(info.shape))] for info in inputs}
    return _run(strida.load(source, shapes=shapes, device=device), runs)


def native(source, runs, device="cpu"):
    return _run(strida.load(source, device=device), runs)


def on_reference(engine):
    """The engine without the compiler, which is much quicker where only the reader is in question."""
    return functools.update_wrapper(functools.partial(engine, device="reference"), engine)


def _run(model, runs):
    names = [info.name for info in model.inputs]
    return [list(model.run(dict(zip(names, feeds, strict=True))).values()) for feeds in runs]


def check(source, runs, expected, steps=0, tolerance=2e-5, engines=None):
    """Integers may be `steps` away, and floats `tolerance` times the largest expected value."""
    for engine in engines or (converted, native):
        for run, (outputs, wanted) in enumerate(zip(engine(source, runs), expected, strict=True)):
            for position, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
                where = f"{engine.__name__}, run {run}, output {position}"
                assert (got.dtype, got.shape) == (want.dtype, want.shape), where
                if want.dtype.kind == "f":
                    scale = np.abs(want, where=np.abs(want) < 1e38, out=np.zeros_like(want)).max(initial=1e-3)
                    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=where)
                else:
                    gap = np.abs(got.astype(np.int64) - want.astype(np.int64))
                    assert np.max(gap, initial=0) <= steps, f"{where}: {got} is not {want}"


def check_model(model, runs, oracle=None, **limits):
    """Checks a `ModelBuilder` against the engine of its format."""
    data = model.to_bytes()
    check(data, runs, (oracle or (onert if model.circle else litert))(data, runs), **limits)
