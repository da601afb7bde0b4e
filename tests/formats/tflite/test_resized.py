"""Files whose sizes are fixed and then opened with `shapes`, against LiteRT with its inputs resized."""

import numpy as np
import pytest

import strida
from tests.formats.tflite import oracles, test_arithmetic, test_layers, test_movement, test_sequences
from tests.formats.tflite.builder import ModelBuilder, options
from tests.formats.tflite.cases import each, f32, variable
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


@pytest.mark.parametrize("clip", [0, 0.5])  # ONNX's own LSTM, and a loop
def test_the_state_of_one_sequence_serves_a_batch(clip):
    def lstm(batch):
        model, rng = ModelBuilder(), np.random.default_rng(0)
        operands = [f32(batch, 5, 3), *test_sequences.lstm_weights(), *[variable(f32(batch, 4))] * 2]
        inputs = [x.add_to(model.main, rng) if x else -1 for x in operands]
        settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=clip)
        model.main.returns(model.main.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, settings, (batch, 5, 4)))
        return model.to_bytes()

    x = np.random.default_rng(1).normal(size=(3, 5, 3)).astype("float32")
    oracles.check(lstm(1), [[x], [x]], oracles.litert(lstm(3), [[x], [x]]), engines=[oracles.with_sizes_opened])
    with pytest.raises(strida.StridaError, match=r"cannot reshape"):  # the state has three rows by then
        oracles.with_sizes_opened(lstm(1), [[x], [x[:1]]], device="reference")
