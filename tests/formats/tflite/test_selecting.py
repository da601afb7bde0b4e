"""Soft suppression against LiteRT, and MediaPipe's pooling with indices against XNNPACK and plain loops."""

import struct

import numpy as np
import pytest

import strida
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder

SAME, VALID, RELU = 1, 2, 1


def soft_suppression(settings=None):
    """The limit, the two thresholds and sigma are inputs unless they are given."""
    model = ModelBuilder()
    main = model.main
    inputs = [main.input((-1, 4)), main.input((-1,))]
    inputs += map(main.constant, settings) if settings else [main.input((), t) for t in ["int32"] + ["float32"] * 3]
    outputs = [main.tensor((-1,), "int32"), main.tensor((-1,)), main.tensor((), "int32")]
    main.operator("NON_MAX_SUPPRESSION_V5", inputs, outputs)
    main.returns(*outputs)
    return model


def candidates(count):
    rng = np.random.default_rng(count)
    return [rng.random((count, 4), np.float32), rng.random(count, np.float32)]  # corners in either order


def test_soft_suppression_with_computed_settings():
    settings = [(8, 0.5, 0.3, 0.5), (40, 1.0, 0.0, 0.1), (40, 0.3, 0.2, 0.0), (3, 0.5, 2.0, 0.5), (5, 0.0, 0.1, 1.0)]
    runs = [[*candidates(30), np.array(n, "int32"), *(np.array(x, "float32") for x in rest)] for n, *rest in settings]
    oracles.check_model(soft_suppression(), runs)


def test_soft_suppression_is_compiled_whole():
    builder = soft_suppression([6, 0.6, 0.1, 0.3])
    oracles.check_model(builder, [candidates(50), candidates(4)])
    model = strida.load(builder.to_bytes())
    assert [x.tolist() for x in model(*candidates(0))] == [[0] * 6, [0] * 6, 0]
    assert model.last_run.host_steps == 0


def pool_options(padding, strides, kernel, activation=0):
    return struct.pack("<10i", padding, *strides[::-1], *kernel[::-1], activation, 0, 0, 0, 0)


def test_unpooling_undoes_pooling():
    model, settings = ModelBuilder(), pool_options(VALID, (2, 3), (2, 3))
    main = model.main
    pooled = [main.tensor((2, 3, 2, 5)) for _ in range(2)]
    main.operator("MaxPoolingWithArgmax2D", [main.input((2, 6, 6, 5))], pooled, settings)
    main.returns(main.apply("MaxUnpooling2D", pooled, settings, (2, 6, 6, 5)))
    oracles.check_model(model, [[np.random.default_rng(0).normal(size=(2, 6, 6, 5)).astype("f")]], oracles.xnnpack)


def pooled_in_loops(x, padding, strides, kernel):
    sizes = np.array(x.shape[1:3])
    counts = -(-sizes // strides) if padding == SAME else (sizes - kernel) // strides + 1
    before = np.maximum((counts - 1) * strides + kernel - sizes, 0) // 2
    maxima, indices = (np.full((len(x), *counts, x.shape[3]), -np.inf, "f") for _ in range(2))
    for n, i, j, c in np.ndindex(maxima.shape):
        for number, tap in enumerate(np.ndindex(kernel)):
            place = np.multiply((i, j), strides) - before + tap
            if (place >= 0).all() and (place < sizes).all() and x[n, *place, c] > maxima[n, i, j, c]:
                maxima[n, i, j, c], indices[n, i, j, c] = x[n, *place, c], number + 0.1
    return maxima, indices


@pytest.mark.parametrize(
    ("padding", "strides", "kernel", "activation"),
    [(SAME, (2, 2), (2, 2), 0), (SAME, (1, 3), (4, 2), RELU), (VALID, (2, 1), (3, 2), 0)],
)
def test_pooling_with_indices(padding, strides, kernel, activation):
    model, rng = ModelBuilder(), np.random.default_rng(0)
    main = model.main
    outputs = [main.tensor((2, -1, -1, 3)) for _ in range(2)]
    settings = pool_options(padding, strides, kernel, activation)
    main.operator("MaxPoolingWithArgmax2D", [main.input((2, -1, -1, 3))], outputs, settings)
    main.returns(*outputs)
    runs = [[rng.integers(-5, 2, (2, *sizes, 3)).astype("f")] for sizes in ((5, 7), (6, 4))]  # with many ties
    expected = [pooled_in_loops(x, padding, strides, kernel) for (x,) in runs]
    oracles.check(model.to_bytes(), runs, [(y.clip(min=0) if activation else y, i) for y, i in expected])


@pytest.mark.parametrize(("strides", "kernel"), [((3, 2), (3, 2)), ((4, 3), (2, 2))])
def test_unpooling(strides, kernel):
    model, rng, shape = ModelBuilder(), np.random.default_rng(0), (2, 4, 3, 2)
    main = model.main
    inputs = [main.input((2, -1, -1, 2)) for _ in range(2)]
    main.returns(main.apply("MaxUnpooling2D", inputs, pool_options(SAME, strides, kernel), (2, -1, -1, 2)))
    x, indices = rng.normal(size=shape).astype("f"), rng.integers(np.prod(kernel), size=shape)
    sizes = np.multiply(shape[1:3], kernel)
    before = np.maximum((np.array(shape[1:3]) - 1) * strides + kernel - sizes, 0) // 2
    expected = np.zeros((2, *sizes, 2), "f")
    for n, i, j, c in np.ndindex(shape):
        place = np.multiply((i, j), strides) - before + divmod(indices[n, i, j, c], kernel[1])
        if (place >= 0).all() and (place < sizes).all():
            expected[n, *place, c] = x[n, i, j, c]
    oracles.check(model.to_bytes(), [[x, (indices + 0.1).astype("f")]], [[expected]])
