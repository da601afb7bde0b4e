"""Recurrent layers and box suppression, against LiteRT. Each case runs twice, so state is checked too."""

from flatbuffers import flexbuffers

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    Case,
    bias,
    constant,
    each,
    f32,
    fed,
    int8_weights,
    positive,
    quantized,
    variable,
    weights,
)

BATCH, STEPS, FEATURES, CELLS = 2, 5, 3, 4
TANH = {"fusedActivationFunction": 4}
BATCH_MAJOR, TIME_MAJOR = f32(BATCH, STEPS, FEATURES), f32(STEPS, BATCH, FEATURES)


def lstm_weights(coupled=False, peepholes=False, projection=None, matrix=weights):
    def per_gate(operand):
        return [None if coupled else operand, operand, operand, operand]

    return [
        *per_gate(matrix(CELLS, FEATURES)),
        *per_gate(matrix(CELLS, projection or CELLS)),
        *per_gate(weights(CELLS) if peepholes else None)[:3],
        *per_gate(weights(CELLS)),
        *([matrix(projection, CELLS), weights(projection)] if projection else [None, None]),
    ]


def lstm_operands(x, norms=False, **kind):
    states = [variable(f32(BATCH, kind.get("projection") or CELLS)), variable(f32(BATCH, CELLS))]
    return [x, *lstm_weights(**kind), *states, *[weights(CELLS) if norms else None] * 4]


def sequence_lstm(operands, tolerance=2e-5, **fields):
    settings = options("UnidirectionalSequenceLSTM", **TANH | fields)
    return Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, settings, tolerance=tolerance)


def bidirectional_lstm(x, auxiliary, auxiliary_weights, **fields):
    operands = [x, *lstm_weights() * 2, *[variable(f32(BATCH, CELLS))] * 4, auxiliary, *[auxiliary_weights] * 8]
    settings = options("BidirectionalSequenceLSTM", **TANH | fields)
    return Case("BIDIRECTIONAL_SEQUENCE_LSTM", operands, settings, ["float32"] * (2 - settings.mergeOutputs))


def integer_lstm():
    hidden = quantized(BATCH, CELLS, scale=1 / 128, zero=-4)
    operands = [
        quantized(BATCH, STEPS, FEATURES, scale=0.02),
        *[int8_weights(CELLS, FEATURES)] * 4,
        *[int8_weights(CELLS, CELLS)] * 4,
        *[None] * 3,
        *[bias(CELLS, 0.02 * 0.008)] * 4,
        *[None] * 2,
        variable(hidden),
        variable(quantized(BATCH, CELLS, scale=2**-11, zero=0, dtype="int16")),
        *[None] * 4,
    ]
    settings = options("UnidirectionalSequenceLSTM", **TANH, cellClip=10.0)
    return Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, settings, hidden, intermediates=[f32()] * 4 + [hidden])


RNN = [weights(CELLS, FEATURES), weights(CELLS, CELLS), weights(CELLS), variable(f32(BATCH, CELLS))]

RECURRENT = [
    sequence_lstm(lstm_operands(BATCH_MAJOR)),
    sequence_lstm(lstm_operands(TIME_MAJOR), timeMajor=True, cellClip=0.4),
    sequence_lstm(lstm_operands(f32(BATCH, 1, FEATURES)), cellClip=0.4),
    sequence_lstm(lstm_operands(BATCH_MAJOR, coupled=True, peepholes=True), fusedActivationFunction=1),
    sequence_lstm(lstm_operands(BATCH_MAJOR, norms=True, peepholes=True, projection=3), projClip=0.5),
    sequence_lstm(lstm_operands(BATCH_MAJOR, matrix=int8_weights), tolerance=0.02),  # LiteRT rounds the activations
    integer_lstm(),
    *(Case("LSTM", lstm_operands(f32(BATCH, FEATURES)), options("LSTM", **TANH, cellClip=clip)) for clip in (0, 0.3)),
    bidirectional_lstm(TIME_MAJOR, None, None),
    bidirectional_lstm(BATCH_MAJOR, None, None, timeMajor=False, cellClip=0.5),
    bidirectional_lstm(TIME_MAJOR, TIME_MAJOR, None, mergeOutputs=True),
    bidirectional_lstm(TIME_MAJOR, TIME_MAJOR, weights(CELLS, FEATURES)),
    Case("RNN", [f32(BATCH, FEATURES), *RNN], options("RNN", **TANH)),
    Case("UNIDIRECTIONAL_SEQUENCE_RNN", [BATCH_MAJOR, *RNN], options("SequenceRNN", fusedActivationFunction=1)),
    Case(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [TIME_MAJOR, *RNN, *RNN, None, None, None],
        options("BidirectionalSequenceRNN", **TANH, timeMajor=True, mergeOutputs=True),
    ),
    Case(
        "SVDF",
        [f32(BATCH, FEATURES), weights(6, FEATURES), weights(6, 4), weights(3), variable(f32(BATCH, 24))],
        options("SVDF", rank=2, fusedActivationFunction=1),
    ),
    Case(
        "SVDF",
        [
            quantized(BATCH, FEATURES),
            int8_weights(6, FEATURES),
            constant(quantized(6, 4, scale=2e-5, zero=0, dtype="int16")),
            bias(3, 2e-5 * 1e-3),
            variable(quantized(BATCH, 24, scale=1e-3, zero=0, dtype="int16")),
        ],
        options("SVDF", rank=2, fusedActivationFunction=1),
    ),
]


def detection(**fields):
    scales = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    limits = {"max_detections": 6, "max_classes_per_detection": 1, "nms_score_threshold": 0.3, "nms_iou_threshold": 0.3}
    operands = [f32(1, 40, 4), f32(1, 40, 4, low=0, high=1), constant(f32(40, 4, low=0.2, high=0.9))]
    settings = flexbuffers.Dumps({"num_classes": 3} | scales | limits | fields)
    return Case("TFLite_Detection_PostProcess", operands, settings, ["float32"] * 4)


BOXES = fed([[0, 0, 2, 2], [0, 0, 2, 1], [3, 3, 5, 5], [5, 5, 3, 3.2], [7, 0, 8, 1], [1, 1, 3, 3]], "float32")

SUPPRESSING = [
    Case("NON_MAX_SUPPRESSION_V4", [BOXES, positive(6), 5, 0.5, 0.6], out=["int32", "int32"]),
    Case("NON_MAX_SUPPRESSION_V5", [BOXES, positive(6), fed(6), 0.1, 0.6, 0.0], out=["int32", "float32", "int32"]),
    detection(),
    detection(max_classes_per_detection=2),
    detection(use_regular_nms=True, detections_per_class=3),
    detection(use_regular_nms=True, nms_score_threshold=0.98),
]

CASES = RECURRENT + SUPPRESSING


@each(CASES)
def test_operator(case):
    case.check()
