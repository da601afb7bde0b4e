"""Recurrent layers that the converter kept whole. By default it writes them as loops."""

from __future__ import annotations

from strida.errors import UnsupportedError
from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.registry import Op, translates
from strida.formats.mnn.values import Value


@translates("LSTM", "RNN", params="LSTM")
def lstm(g: Emitter, op: Op) -> list[Value]:
    """The inputs are ONNX's, except that the two halves of the bias are already summed."""
    if len(op.inputs) < 4:
        raise UnsupportedError("Caffe's form, with weights among its parameters, is not supported")
    x, weights, recurrence, bias, *initial = op.inputs
    directions, hidden = weights.fixed_size(0), op.params.outputCount
    gates, results = (4, 3) if op.name == "LSTM" else (1, 2)
    bias = g.node("Pad", g.reshape(bias, [directions, gates * hidden]), [0, 0, 0, gates * hidden])
    direction = "bidirectional" if directions == 2 else "forward"
    return g.multi(
        op.name, results, x, weights, recurrence, bias, None, *initial, hidden_size=hidden, direction=direction
    )


@translates("RNNSequenceGRU", params="RNNParam")
def gru(g: Emitter, op: Op) -> list[Value]:
    """Each direction has five inputs: the gates' matrix and bias, the candidate's, and the recurrent bias."""
    params, hidden = op.params, op.params.numUnits
    directions = 2 if params.isBidirectionalRNN else 1
    matrices, biases = [], []
    for direction in range(directions):
        gates, gate_bias, candidate, candidate_bias, recurrent_bias = op.inputs[1 + 5 * direction : 6 + 5 * direction]
        matrix = g.transpose(g.node("Concat", gates, candidate, axis=1), [1, 0])
        matrices.append(g.node("Unsqueeze", matrix, [0]))
        rows = [g.reshape(x, [1, -1]) for x in (gate_bias, candidate_bias, recurrent_bias)]
        biases.append(g.node("Concat", *rows, axis=1))
    both = g.join(*matrices)  # along its last axis, the weights for the input and then those for the state
    sequence, last = g.multi(
        "GRU",
        2,
        op.x,
        g.node("Slice", both, [0], [-hidden], [2]),
        g.node("Slice", both, [-hidden], [END], [2]),
        g.join(*biases),
        None,
        op.optional(1 + 5 * directions),
        hidden_size=hidden,
        direction="bidirectional" if directions == 2 else "forward",
        linear_before_reset=params.linearBeforeReset,
    )
    return [sequence, last] if params.keepAllOutputs else [g.node("Unsqueeze", last, [0]), last]
