import numpy as np
import pytest

from strida import InputError, ModelError
from tests.ops.tables import answers, case, check_case, check_one_plan, check_refused, table
from tests.support import assert_same, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 5


def weights(op, sides):
    width = GATES[op] * HIDDEN
    return [random(sides, width, 4) / 2, random(sides, width, HIDDEN) / 2, random(sides, 2 * width)]


def operands(op, steps=4, lengths=None, sides=1):
    states = [random(sides, 3, HIDDEN, seed=seed) for seed in range(2 if op == "LSTM" else 1)]
    return [random(steps, 3, 4), *weights(op, sides), None if lengths is None else np.int32(lengths), *states]


def layer(op, steps=4, lengths=None, extra=(), direction="forward", **options):
    inputs = operands(op, steps, lengths, 2 if direction == "bidirectional" else 1)
    outputs = 3 if op == "LSTM" else 2
    return case(op, *inputs, *extra, hidden_size=HIDDEN, direction=direction, outputs=outputs, **options)


@table(
    *(layer(op, lengths=[4, 1, 2], direction="bidirectional") for op in GATES),
    *(layer(op, lengths=[0, 3, 2], direction="reverse", clip=0.7) for op in GATES),
    *(layer(op, steps=1, opset=7) for op in GATES),
    layer("GRU", linear_before_reset=1, direction="bidirectional"),
    layer("LSTM", extra=[random(1, 3 * HIDDEN)]),
    layer("LSTM", input_forget=1),
    layer(
        "LSTM",
        activations=["HardSigmoid", "Softsign", "ScaledTanh"],
        activation_alpha=[0.3, 2.0],
        activation_beta=[0.4, 0.5],
    ),
    layer("RNN", direction="bidirectional", activations=["Relu", "Softplus"]),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("op", GATES)
def test_the_length_stays_open(op):
    sequences = [random(steps, 2, 4) for steps in (3, 1, 5, 8)]
    check_one_plan(op, sequences, *weights(op, 2), hidden_size=HIDDEN, direction="bidirectional")


def test_the_batch_may_come_first():
    x, *shared, initial = operands("GRU", lengths=[4, 1, 2], sides=2)
    options = {"hidden_size": HIDDEN, "direction": "bidirectional", "outputs": 2}
    want, want_last = answers("GRU", x, *shared, initial, **options)[0]
    for y, last in answers("GRU", x.swapaxes(0, 1), *shared, initial.swapaxes(0, 1), layout=1, **options):
        assert_same(y, want.transpose(2, 0, 1, 3))
        assert_same(last, want_last.swapaxes(0, 1))


def test_no_steps_leave_the_state_as_it_was():
    inputs = operands("RNN", steps=0)
    for y, last in answers("RNN", *inputs, hidden_size=HIDDEN, outputs=2):
        assert y.shape == (0, 1, 3, HIDDEN)
        assert_same(last, inputs[-1])


@table(layer("LSTM", lengths=[5, 1, 1]), layer("GRU", lengths=[-1, 1, 1]))
def test_indices_out_of_range_fail_the_run(op, inputs, options):
    check_refused(InputError, op, inputs, options)


@table(layer("RNN", direction="sideways"), layer("RNN", activations=["Gelu"]), layer("LSTM", extra=[random(1, 4)]))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
