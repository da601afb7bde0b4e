"""Small models of every format, and damaged copies of them."""

import functools
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import strida
from tests.formats.test_mnn_oracle import from_onnx
from tests.formats.tflite.builder import ModelBuilder, options
from tests.properties.graphs import draw
from tests.support import random

_EXTREMES = [0, 1, 2, 0x7F, 0x80, 0xFF]
_MEMORY = 50_000_000


@functools.cache
def _onnx(seed):
    sketch, outputs = draw("flow", seed)
    return sketch.model(outputs)


@functools.cache
def _tflite(circle):
    model = ModelBuilder(circle)
    graph = model.main
    operands = [graph.input((1, 6, 6, 2)), graph.constant(random(3, 2, 2, 2)), graph.constant(random(3))]
    x = graph.apply("CONV_2D", operands, options("Conv2D", strideW=1, strideH=1), (1, 6, 6, 3))
    window = options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    x = graph.apply("MAX_POOL_2D", [x], window, (1, 3, 3, 3))
    x = graph.apply("PAD", [x, graph.constant([[0, 0], [1, 0], [0, 1], [0, 0]])], None, (1, 4, 4, 3))
    x = graph.apply("GATHER", [x, graph.constant([2, 0])], options("Gather", axis=1), (1, 2, 4, 3))
    x = graph.apply("RESHAPE", [x, graph.constant([8, 3])], None, (8, 3))
    graph.returns(graph.apply("SOFTMAX", [x], options("Softmax", beta=1.0), (8, 3)))
    return model.to_bytes()


@functools.cache
def _mnn():
    body = """a = Conv <pads=[1,1,1,1]> (x, w)  b = MaxPool <kernel_shape=[2,2], strides=[2,2]> (a)
              c = Transpose <perm=[0,2,3,1]> (b)  d = Concat <axis=1> (c, c)  y = Softmax(d)"""
    with tempfile.TemporaryDirectory() as folder:
        return from_onnx(Path(folder), body, {"x": random(1, 2, 6, 6)}, {"w": random(3, 2, 3, 3)}).read_bytes()


FORMATS = {
    "onnx": lambda seed: _onnx(seed % 32),
    "tflite": lambda seed: _tflite(False),
    "circle": lambda seed: _tflite(True),
    "mnn": lambda seed: _mnn(),
}


def damaged(data, rng):
    if rng.random() < 0.05:
        return data[: rng.integers(len(data))]
    data = bytearray(data)
    for place in rng.integers(len(data), size=rng.integers(1, 4)):
        data[place] = rng.choice([rng.choice(_EXTREMES), rng.integers(256), data[place] ^ 1 << rng.integers(8)])
    return bytes(data)


def check_damage(format, seed):
    """Whatever happens, it is an answer or one of Strida's own errors."""
    data = damaged(FORMATS[format](seed), np.random.default_rng(seed))
    with suppress(strida.StridaError):
        model = strida.load(data, threads=1, memory_limit=_MEMORY)
        shapes = [[size if isinstance(size, int) else 3 for size in info.shape or ()] for info in model.inputs]
        if all(np.prod(np.maximum(shape, 1), dtype=float) < _MEMORY / 8 for shape in shapes):
            feeds = {info.name: np.ones(shape, info.dtype) for info, shape in zip(model.inputs, shapes, strict=True)}
            model.run(feeds, timeout=5)
