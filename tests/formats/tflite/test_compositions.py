"""Operators that no engine runs alone: each is checked in a chain, or against its definition in LiteRT's builtins."""

import numpy as np
import pytest

from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype("float32") for shape in shapes]


def check_against_definition(operator, definition, runs):
    oracles.check(operator.to_bytes(), runs, oracles.litert(definition.to_bytes(), runs))


def one_circle_operator(name, x, constants, settings, shape):
    model = ModelBuilder(circle=True)
    main = model.main
    main.returns(main.apply(name, [main.input(x.shape), *map(main.constant, constants)], settings, shape))
    return model


@pytest.mark.parametrize(("shape", "axes"), [((2, 3, 4, 5), [1, 2]), ((2, 5, 7), [2])])
def test_instance_norm(shape, axes):
    x, gamma, beta = random(shape, 5, 5)
    definition = ModelBuilder()
    main, keep = definition.main, options("Reducer", keepDims=True)
    source = main.input(shape)
    centred = main.apply("SUB", [source, main.apply("MEAN", [source, main.constant(axes)], keep)])
    variance = main.apply("MEAN", [main.apply("SQUARE", [centred]), main.constant(axes)], keep)
    y = main.apply("MUL", [centred, main.apply("RSQRT", [main.apply("ADD", [variance, main.constant(0.01)])])])
    scale, shift = (main.constant(each if len(shape) == 4 else each[:, None]) for each in (gamma, beta))
    main.returns(main.apply("RELU", [main.apply("ADD", [main.apply("MUL", [y, scale]), shift])]))
    settings = options("InstanceNorm", epsilon=0.01, fusedActivationFunction=1)
    check_against_definition(one_circle_operator("INSTANCE_NORM", x, [gamma, beta], settings, shape), definition, [[x]])


@pytest.mark.parametrize("sequences", [False, True])
def test_gru(sequences):
    steps, cells = 3, 4
    x, *constants = random((steps, 1, 2), (3 * cells, cells), 3 * cells, (3 * cells, 2), 3 * cells, (1, cells))
    definition = ModelBuilder()
    main = definition.main
    source, (recurrent, recurrent_bias, weights, bias, state) = main.input(x.shape), map(main.constant, constants)

    def gates(*operands):
        parts, product = [main.tensor() for _ in range(3)], main.apply("FULLY_CONNECTED", operands)
        main.operator("SPLIT", [main.constant(1), product], parts, options("Split", numSplits=3))
        return parts

    states = []
    for step in range(steps):
        new = gates(main.apply("GATHER", [source, main.constant(step)]), weights, bias)
        old = gates(state, recurrent, recurrent_bias)
        update, reset = (main.apply("LOGISTIC", [main.apply("ADD", [new[i], old[i]])]) for i in (0, 1))
        candidate = main.apply("TANH", [main.apply("ADD", [new[2], main.apply("MUL", [reset, old[2]])])])
        state = main.apply("ADD", [candidate, main.apply("MUL", [update, main.apply("SUB", [state, candidate])])])
        states = [*states, state] if sequences else [state]
    main.returns(main.apply("PACK", states, options("Pack", valuesCount=len(states))))
    settings = options("GRU", returnSequences=sequences)
    operator = one_circle_operator("GRU", x, constants, settings, (len(states), 1, cells))
    check_against_definition(operator, definition, [[x]])


def test_rope_on_neighbours():
    x, sine, cosine = random((1, 2, 3, 4), (3, 4), (3, 4))
    definition = ModelBuilder()
    main = definition.main
    source = main.input(x.shape)
    partners = main.apply("GATHER", [source, main.constant([1, 0, 3, 2])], options("Gather", axis=3))
    turned = main.apply("MUL", [partners, main.constant(sine * np.float32([-1, 1, -1, 1]))])
    main.returns(main.apply("ADD", [main.apply("MUL", [source, main.constant(cosine)]), turned]))
    operator = one_circle_operator("ROPE", x, [sine, cosine], options("RoPE", mode=1), x.shape)
    check_against_definition(operator, definition, [[x]])


@pytest.mark.parametrize(("shape", "lengths"), [((2, 3, 1, 12), [1, 16]), ((2, 5, 9), [4, 8])])
def test_fourier_transform(shape, lengths):
    model, result = ModelBuilder(), (*shape[:-2], lengths[0], lengths[1] // 2 + 1)
    main, flat = model.main, (2, int(np.prod(result[1:])))
    spectrum = main.apply("RFFT2D", [main.input(shape), main.constant(lengths)], None, result, "complex64")
    spectrum = main.apply("RESHAPE", [spectrum, main.constant(flat)], None, flat, "complex64")
    main.returns(*(main.apply(part, [spectrum], shape=flat) for part in ("REAL", "IMAG", "COMPLEX_ABS")))
    oracles.check_model(model, [random(shape)])


@pytest.mark.parametrize("name", ["MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"])
def test_random_numbers_have_the_same_moments(name):
    model, count, axes = ModelBuilder(), 40_000, [0, 1]
    main, settings = model.main, options("Random", seed=1, seed2=2)
    offset = main.input()
    if name == "MULTINOMIAL":
        classes = main.apply(name, [main.constant([[0.0, 1.0]]), main.constant(count)], settings, (1, count), "int32")
        x = main.apply("CAST", [classes], shape=(1, count))
    else:
        x = main.apply(name, [main.constant([1, count])], settings, (1, count))
    x = main.apply("ADD", [x, offset], shape=(1, count))
    powers = x, main.apply("SQUARE", [x], shape=(1, count))
    main.returns(*(main.apply("MEAN", [power, main.constant(axes)], options("Reducer")) for power in powers))
    # The tolerance is five standard errors. onnxruntime has no random operators at this opset.
    oracles.check_model(model, [[np.array(1, "float32")]], tolerance=0.035, engines=[oracles.native])
