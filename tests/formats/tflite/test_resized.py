"""Files whose sizes are fixed and then opened with `shapes`, against LiteRT with its inputs resized."""

import numpy as np
import pytest

import strida
from tests.formats.tflite import oracles, test_arithmetic, test_layers, test_movement, test_sequences
from tests.formats.tflite.builder import ModelBuilder, options
from tests.formats.tflite.cases import each
from tests.formats.tflite.test_control import floats, running_sums

TABLES = (test_arithmetic, test_layers, test_movement, test_sequences)


@each([case for table in TABLES for case in table.CASES if case.oracle is oracles.litert])
def test_operator(case):
    case.check_reader("opened")


def test_the_tensors_between_operators_follow_the_input():
    model, rng = ModelBuilder(), np.random.default_rng(0)
    main, window = model.main, options("Conv2D", strideH=2, strideW=2, dilationHFactor=2)
    x = main.apply("RELU", [main.input((1, 8, 8, 4))], shape=(1, 8, 8, 4))
    grouped = [main.constant(rng.normal(size=shape).astype("float32")) for shape in [(6, 3, 3, 2), (6,)]]
    x = main.apply("CONV_2D", [x, *grouped], window, (1, 4, 4, 6))
    resize = options("ResizeNearestNeighbor")
    main.returns(main.apply("RESIZE_NEAREST_NEIGHBOR", [x, main.constant([8, 8])], resize, (1, 8, 8, 6)))
    runs = [[rng.normal(size=shape).astype("float32")] for shape in [(1, 8, 8, 4), (3, 13, 9, 4)]]
    oracles.check_model(model, runs, engines=[oracles.with_sizes_opened])


def test_a_tensor_list_still_stays_in_the_plan():
    data, feeds = running_sums(1).to_bytes(), floats(np.arange(18).reshape(6, 3), np.arange(24).reshape(3, 8))
    names = [info.name for info in oracles.read(data).inputs]
    model = strida.load(data, shapes={names[0]: ["rows", 3], names[1]: [3, "steps"]})
    np.testing.assert_allclose(model(*feeds), oracles.litert(data, [feeds])[0][0])
    assert model.last_run.host_steps == 0


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_size_that_is_scaled_in_floats_needs_one_plan(dtype, monkeypatch):
    model = ModelBuilder()
    main = model.main
    sizes = main.apply("SHAPE", [main.input((-1,))], options("Shape", outType=2), (1,), "int32")
    scaled = main.apply("MUL", [main.apply("CAST", [sizes], shape=(1,)), main.constant([1.5])], options("Mul"), (1,))
    main.returns(main.apply("FILL", [main.apply("CAST", [scaled], None, (1,), dtype), main.constant(1.0)], shape=(-1,)))
    loaded = strida.load(model.to_bytes())
    assert loaded(np.zeros(5, "float32")).shape == (7,)
    monkeypatch.delattr(type(loaded._compiled.executor), "plan")
    assert loaded(np.zeros(8, "float32")).shape == (12,)
