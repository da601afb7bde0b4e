"""Builds small ONNX models, and holds Strida's answers against onnxruntime's."""

import os

import numpy as np
from onnx import helper, numpy_helper, parser

import strida

DEVICES = os.environ.get("STRIDA_TEST_DEVICES", "cpu,reference").split(",")


def random(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape) if np.dtype(dtype).kind == "f" else rng.integers(0, 10, shape)
    return np.asarray(values).astype(dtype)


def parse(text, opset=21, **weights):
    """A model from a graph in ONNX's text syntax, with the given arrays as initializers."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model.SerializeToString()


def single(op, *inputs, constants=(), open_sizes=False, outputs=1, opset=21, domain="", **attributes):
    """A model of one node, and its feeds. `constants` lists the positions of the inputs that are weights."""
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    weights = [numpy_helper.from_array(arrays.pop(names[i]), names[i]) for i in constants]
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}_{axis}" for axis in range(x.ndim)] if open_sizes else x.shape,
        )
        for name, x in arrays.items()
    ]
    results = [f"out{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], op, declared, list(map(helper.make_empty_tensor_value_info, results)), weights)
    opsets = [helper.make_opsetid("", opset)] + ([helper.make_opsetid(domain, 1)] if domain else [])
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), arrays


def onnxruntime_answers(model, feeds):
    import onnxruntime  # here, so that tests which need no oracle run without it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def assert_same(got, want, rtol=1e-4, atol=1e-5):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "iubO":
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def check(model, *calls, rtol=1e-4, atol=1e-5, devices=DEVICES):
    """Runs the calls in order on every device, against onnxruntime. Returns the first device's model."""
    loaded = [strida.load(model, device=device) for device in devices]
    for feeds in calls:
        wanted = onnxruntime_answers(model, feeds)
        for each in loaded:
            for got, want in zip(each.run(feeds).values(), wanted, strict=True):
                assert_same(got, want, rtol, atol)
    return loaded[0]
