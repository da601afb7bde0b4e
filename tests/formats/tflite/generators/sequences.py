"""Recurrent layers."""

from dataclasses import replace

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    OPEN,
    Case,
    bias,
    constant,
    f32,
    quantized,
    variable,
    weights,
)
from tests.formats.tflite.generators.draw import family, like


def lstm_operands(draw, x, batch, matrix, vector, offsets, states):
    """`matrix`, `vector` and `offsets` make the weights from their shapes, and `states` the two variables."""
    cells, coupled, peepholes, projected = draw.randint(2, 5), *(draw.random() < 0.3 for _ in range(3))
    width = draw.randint(2, 4) if projected else cells

    def per_gate(make, *shape):
        return [None if coupled and gate == 0 else make(*shape) for gate in range(4)]

    return [
        x,
        *per_gate(matrix, cells, x.shape[-1]),
        *per_gate(matrix, cells, width),
        *(per_gate(vector, cells)[:3] if peepholes else [None] * 3),
        *per_gate(offsets, cells),
        *([matrix(width, cells), draw.one(None, offsets(width))] if projected else [None] * 2),
        *(variable(like(state, [batch, size])) for state, size in zip(states, (width, cells), strict=True)),
    ]


@family
def recurrent(draw):
    (batch, features, cells), steps, time_major = draw.sizes(3), draw.one(1, 3, OPEN), draw.flag()
    x = f32(*([steps, batch] if time_major else [batch, steps]), features)
    activation = {"fusedActivationFunction": draw.one(4, 4, 1, 2, 3)}  # without one, LiteRT's LSTM reads stale memory
    clips = {"cellClip": draw.one(0, 0.7), "projClip": draw.one(0, 0.4)}
    lstm = lstm_operands(draw, x, batch, weights, weights, weights, [f32()] * 2)
    if draw.random() < 0.2 and lstm[16] is None:  # diagonal recurrent weights
        lstm[5:9] = [matrix and like(matrix, matrix.shape[:1]) for matrix in lstm[5:9]]
    norms = lstm[12:16] if draw.flag() and lstm[13].shape[0] > 2 else []
    rnn = [weights(cells, features), weights(cells, cells), weights(cells), variable(f32(batch, cells))]
    merged, rank, memory = draw.flag(), *draw.sizes(2, high=3)
    filters = [weights(cells * rank, features), weights(cells * rank, memory), draw.one(None, weights(cells))]
    sequence = {"timeMajor": time_major, **activation}
    case = draw.one(
        *[
            Case(
                "UNIDIRECTIONAL_SEQUENCE_LSTM",
                lstm + norms,
                options("UnidirectionalSequenceLSTM", **sequence, **clips),
                tolerance=1e-4,
            )
        ]
        * 3,
        Case("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *rnn], options("SequenceRNN", **sequence)),
        Case(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            [x, *rnn, *rnn, *draw.one([None] * 3, [x, rnn[0], rnn[0]], *[[x, None, None]] * time_major)],
            options("BidirectionalSequenceRNN", **sequence, mergeOutputs=merged),
            ["float32"] * (2 - merged),
        ),
        Case(
            "SVDF",
            [f32(batch, features), *filters, variable(f32(batch, cells * rank * memory))],
            options("SVDF", rank=rank, **activation),
        ),
    )
    return replace(case, open_sizes=(4, 4))  # LiteRT forgets the state when a size changes


@family
def integer_lstm(draw):
    """The inputs are large enough for the gates to saturate. One step a run keeps rounding from adding up."""
    batch, hidden = draw.randint(1, 3), quantized(scale=1 / 128, zero=draw.randint(-9, 9))
    x = draw.tensor("q int8", [batch, 1, draw.randint(2, 6)], reach=draw.one(2, 9))

    def matrix(*shape):
        return constant(quantized(*shape, scale=draw.uniform(0.004, 0.016), zero=0))

    def vector(size):
        return constant(quantized(size, scale=2**-15, zero=0, dtype="int16"))

    states = [hidden, quantized(scale=2.0 ** -draw.randint(10, 15), zero=0, dtype="int16")]
    operands = lstm_operands(draw, x, batch, matrix, vector, lambda size: bias(size, 1e-4), states)
    if operands[16]:
        operands[9:12] = [None] * 3  # with a projection, LiteRT applies peepholes to the wrong number of cells
        operands[18] = replace(operands[18], quantization=quantized(scale=1 / 16, zero=5).quantization)
    clips = {"cellClip": draw.one(0, 0.7), "projClip": draw.one(0, 0.9)}
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, **clips)
    out, gates = replace(operands[18], shape=(), role="input"), [f32()] * 4
    if draw.flag() and operands[13].shape[0] > 3:  # layer norms, whose gates have scales of their own
        operands += [offsets and vector(offsets.shape[0]) for offsets in operands[12:16]]
        operands[12:16] = [x and replace(bias(x.shape[0], 2**-25), low=-(2**24), high=2**24) for x in operands[12:16]]
        gates = [quantized(scale=draw.one(2**-13, 2**-11), zero=0, dtype="int16") for _ in gates]
    return Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, settings, out, intermediates=[*gates, hidden])
