"""Recurrent layers. Their variable tensors are state, carried on from run to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from circle_schema.v0_10.circle.ActivationFunctionType import ActivationFunctionType as Activation

from strida.formats.tflite.model import Quantization
from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.operators.control import close
from strida.formats.tflite.operators.convolution import dense
from strida.formats.tflite.operators.movement import AFTER_END
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, INT8
from strida.ir.graph import TensorInfo

# From one step of each sequence and the stored states to the next states, of which the first is also the output.
Step = Callable[[Op, list[str], list[str]], list[str]]

_ABSENT = -1  # the position of an operand that this operator cannot have
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)  # TFLite's order of gates
_HIDDEN = 4  # among an integer LSTM's intermediates, after those of the gates
_LAYER_NORM_EPSILON = 1e-8
_GATE_STEP = 2**-12  # of the 16-bit numbers in which an integer LSTM sums a gate's terms


def _project(op: Op, x: str, weights: int, bias: str | None = None) -> str:
    if op.input(weights).rank == 1 and bias is None:  # the diagonal of a matrix
        return op.node("Mul", x, op.weights(weights))
    return op.node("Gemm", x, op.weights(weights), bias, transB=1)


def _update(op: Op, position: int, value: str) -> None:
    tensor = op.input(position)
    if tensor.is_variable:
        op.scope.assign(op.scope.variable_of(tensor), value, tensor)


def _is_time_major(op: Op) -> bool:
    return op.input(0).rank == 2 or bool(op.options.TimeMajor())


def _state(op: Op, position: int) -> str:
    """Files hold the state of one sequence, even for an open batch. It is repeated; other sizes are an error."""
    axis = int(op.input(0).rank == 3 and _is_time_major(op))
    if op.input(0).rank < 2 or op.input(0).shape[axis] is not None or op.input(position).rank != 2:
        return op.stored(position)
    sizes = op.vector(op.size(op.stored(0), axis), op.input(position).default_shape[1])
    return op.reshape(op.node("Expand", op.stored(position), sizes), sizes)


def _steps_first(op: Op, x: str) -> str:
    """From the input's layout to [steps, batch, features]. The single-step operators have no axis of steps."""
    if op.input(0).rank == 2:
        return op.node("Unsqueeze", x, ints(0))
    return x if _is_time_major(op) else op.transpose(x, 1, 0, 2)


def _laid_out_like_input(op: Op, y: str) -> str:
    if op.input(0).rank == 2:
        return op.node("Squeeze", y, ints(0))
    return y if _is_time_major(op) else op.transpose(y, 1, 0, 2)


def _scan(op: Op, step: Step, sequences: list[str], states: Sequence[int], backward: bool) -> str:
    """Runs `step` along the first axis of `sequences`, updates `states`, and stacks the first of them."""
    initial, source = [_state(op, position) for position in states], op.input(0)
    if source.rank == 2 or source.shape[0 if _is_time_major(op) else 1] == 1:  # a streaming model needs no loop
        final = step(op, [op.node("Squeeze", sequence, ints(0)) for sequence in sequences], initial)
        outputs = op.node("Unsqueeze", final[0], ints(0))
    else:
        body = op.builder.subgraph("step")
        dtypes = [op.input(position).dtype for position in states]
        carried = [TensorInfo(body.names.fresh("state"), dtype) for dtype in dtypes]
        slices = [TensorInfo(body.names.fresh("step"), FLOAT32) for _ in sequences]
        body.graph.inputs = carried + slices
        results = step(replace(op, builder=body), [info.name for info in slices], [info.name for info in carried])
        *final, outputs = op.builder.multi(
            "Scan",
            len(states) + 1,
            *initial,
            *sequences,
            body=close(body, [*results, results[0]], [*dtypes, dtypes[0]]),
            num_scan_inputs=len(sequences),
            scan_input_directions=[1] * len(sequences) if backward else None,
            scan_output_directions=[1] if backward else None,
        )
    for position, value in zip(states, final, strict=True):
        _update(op, position, value)
    return outputs


def _input_terms(op: Op, source: int, weights: int, auxiliary: tuple[int, int], bias: int) -> str:
    """What the inputs add to a gate, for all steps at once. `auxiliary` is a second input and its weights."""
    terms = dense(op, source, weights, op.bias(bias, op.input(source).quantization, weights))
    if op.has(auxiliary[1]):
        terms = op.node("Add", terms, dense(op, *auxiliary, None))
    return _steps_first(op, op.reshape(terms, op.sizes(op.stored(source), 0, -1), op.size(terms, 1)))


def _both_directions(op: Op, forward: str, backward: str) -> list[str]:
    outputs = [op.node("Concat", forward, backward, axis=-1)] if op.options.MergeOutputs() else [forward, backward]
    return [_laid_out_like_input(op, y) for y in outputs]


@dataclass(frozen=True)
class _Lstm:
    """Where one direction of an LSTM finds its operands. Those that every gate has lie side by side."""

    source: int
    weights: int  # 4 for the input, 4 recurrent, 3 peepholes, 4 biases, the projection and its bias
    states: tuple[int, int]  # the output and the cell
    norms: int | None = None
    auxiliary: tuple[int, int] | None = None
    backward: bool = False

    def recurrent(self, gate: int) -> int:
        return self.weights + 4 + gate

    def peephole(self, gate: int) -> int:
        return _ABSENT if gate == _CELL else self.weights + 8 + min(gate, 2)

    def bias(self, gate: int) -> int:
        return self.weights + 11 + gate

    def norm(self, gate: int) -> int:
        return _ABSENT if self.norms is None else self.norms + gate

    @property
    def projection(self) -> int:
        return self.weights + 15

    def run(self, op: Op) -> str:
        """The stored outputs of all steps."""
        if self.fits_onnx(op):
            return self.as_onnx(op)
        terms = []
        for gate in self.gates(op):
            bias = _ABSENT if op.has(self.norm(gate)) else self.bias(gate)  # it follows the normalisation
            auxiliary = (self.auxiliary[0], self.auxiliary[1] + gate) if self.auxiliary else (_ABSENT, _ABSENT)
            terms.append(_input_terms(op, self.source, self.weights + gate, auxiliary, bias))
        return _scan(op, self.step, terms, self.states, self.backward)

    def gates(self, op: Op) -> range:
        """Without weights of its own, the input gate is the complement of the forget gate."""
        return range(_INPUT if op.has(self.weights) else _FORGET, 4)

    def fits_onnx(self, op: Op) -> bool:
        """ONNX's LSTM is all float, and its clip applies to the gates where TFLite's applies to the cell."""
        extras = [self.projection, self.norm(_FORGET), self.peephole(_FORGET)]
        extras += [self.auxiliary[1] + _FORGET] if self.auxiliary else []
        quantized = any(tensor.quantization for tensor in op.operator.tensors())
        plain = op.has(self.weights) and op.activation == Activation.TANH and op.options.CellClip() <= 0
        plain = plain and all(op.input(self.recurrent(gate)).rank == 2 for gate in range(4))
        return plain and not quantized and not any(map(op.has, extras))

    def as_onnx(self, op: Op) -> str:
        def stacked(first: int) -> str:
            gates = (op.real(first + gate) for gate in (_INPUT, _OUTPUT, _FORGET, _CELL))
            return op.node("Unsqueeze", op.node("Concat", *gates, axis=0), ints(0))

        x, cells = _steps_first(op, op.real(self.source)), op.input(self.weights).default_shape[0]
        bias = op.node("Pad", stacked(self.bias(0)), ints(0, 0, 0, 4 * cells))  # ONNX has a second, recurrent bias
        operands = [x, stacked(self.weights), stacked(self.recurrent(0)), bias, None]
        before = [_state(op, position) for position in self.states]
        states = [op.reshape(state, 1, -1, cells) for state in before]
        direction = "reverse" if self.backward else "forward"
        y, *final = op.builder.multi("LSTM", 3, *operands, *states, hidden_size=cells, direction=direction)
        for position, old, new in zip(self.states, before, final, strict=True):
            _update(op, position, op.reshape(new, op.sizes(old)))
        return op.node("Squeeze", y, ints(1))

    def is_integer(self, op: Op) -> bool:
        """Whether LiteRT takes its kernel for 8-bit values with 16-bit gates."""
        return op.input(self.source).dtype == INT8 and len(op.operator.intermediates) == _HIDDEN + 1

    def intermediate(self, op: Op, index: int) -> Quantization | None:
        return op.operator.intermediates[index].quantization if self.is_integer(op) else None

    def saturated(self, op: Op, x: str, gate: int) -> str:
        """The integer kernel cuts a gate's sum to 16 bits after each of its terms."""
        own = self.intermediate(op, gate) if op.has(self.norm(gate)) else None
        return _clipped(op, x, 2**15 * (float(own.scale) if own else _GATE_STEP)) if self.is_integer(op) else x

    def step(self, op: Op, terms: list[str], states: list[str]) -> list[str]:
        of_output, of_cell = (op.input(position).quantization for position in self.states)
        hidden, cell = map(op.dequantize, states, (of_output, of_cell))
        from_inputs = dict(zip(self.gates(op), terms, strict=True))
        activation = Activation.TANH if self.is_integer(op) else op.activation

        def gate(index: int, cell: str) -> str:
            x = self.saturated(op, from_inputs[index], index)
            x = self.saturated(op, op.node("Add", x, _project(op, hidden, self.recurrent(index))), index)
            if op.has(self.peephole(index)):
                x = self.saturated(op, op.node("Add", x, op.node("Mul", cell, op.weights(self.peephole(index)))), index)
            if op.has(self.norm(index)):
                scale, bias = op.real(self.norm(index)), op.real(self.bias(index))
                x = op.node("LayerNormalization", x, scale, bias, epsilon=_LAYER_NORM_EPSILON)
            return op.activate(x, activation) if index == _CELL else op.node("Sigmoid", x)

        keep = gate(_FORGET, cell)
        admit = gate(_INPUT, cell) if _INPUT in from_inputs else op.node("Sub", op.number(1), keep)
        cell = op.node("Add", op.node("Mul", keep, cell), op.node("Mul", admit, gate(_CELL, cell)))
        cell = op.quantize(_clipped(op, cell, op.options.CellClip()), of_cell)
        rounded, of_hidden = op.dequantize(cell, of_cell), self.intermediate(op, _HIDDEN)
        output = op.node("Mul", gate(_OUTPUT, rounded), op.activate(rounded, activation))
        if not op.has(self.projection):
            return [op.quantize(output, of_hidden or of_output), cell]
        output = op.dequantize(op.quantize(output, of_hidden), of_hidden)
        output = _project(op, output, self.projection, op.bias(self.projection + 1, of_hidden, self.projection))
        if not (of_output and self.is_integer(op)):
            return [op.quantize(_clipped(op, output, op.options.ProjClip()), of_output), cell]
        # The integer kernel clips the stored values, and takes no account of their zero point.
        output, steps = op.quantize(output, of_output), np.float32(op.options.ProjClip()) / of_output.scale
        limit = int(min(float(steps), 127))
        return [op.node("Clip", output, np.array(-limit, INT8), np.array(limit, INT8)) if limit > 0 else output, cell]


def _clipped(op: Op, x: str, limit: float) -> str:
    return op.node("Clip", x, op.number(-limit), op.number(limit)) if limit > 0 else x


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Op) -> str:
    if op.name == "LSTM" and op.options.KernelType():
        raise op.unsupported("the basic LSTM kernel")
    return _laid_out_like_input(op, _Lstm(source=0, weights=1, states=(18, 19), norms=20).run(op))


@translates("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: Op) -> list[str]:
    # An auxiliary input that has no weights of its own is the backward direction's input.
    backward_source = 39 if op.has(39) and not op.has(40 + _FORGET) else 0
    forward = _Lstm(source=0, weights=1, states=(35, 36), auxiliary=(39, 40))
    backward = _Lstm(source=backward_source, weights=18, states=(37, 38), auxiliary=(39, 44), backward=True)
    return _both_directions(op, forward.run(op), backward.run(op))


def _rnn(
    op: Op, source: int, first: int, auxiliary: tuple[int, int] = (_ABSENT, _ABSENT), backward: bool = False
) -> str:
    """From `first` on, the operands are the input weights, the recurrent weights, the bias and the state."""

    def step(op: Op, terms: list[str], states: list[str]) -> list[str]:
        return [op.activate(op.node("Add", terms[0], _project(op, states[0], first + 1)), op.activation)]

    return _scan(op, step, [_input_terms(op, source, first, auxiliary, first + 2)], [first + 3], backward)


@translates("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(op: Op) -> str:
    return _laid_out_like_input(op, _rnn(op, 0, 1))


@translates("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(op: Op) -> list[str]:
    backward_source = 9 if op.has(9) and not op.has(10) else 0
    return _both_directions(op, _rnn(op, 0, 1, (9, 10)), _rnn(op, backward_source, 5, (9, 11), backward=True))


@translates("SVDF")
def svdf(op: Op) -> str:
    """Each filter remembers its last few responses to the input, and weighs them over time."""
    (filters, memory), rank, state = op.input(2).default_shape, op.options.Rank(), op.input(4)
    newest = op.node("Unsqueeze", op.quantize(_project(op, op.real(0), 1), state.quantization), ints(2))
    older = op.slice(op.reshape(_state(op, 4), -1, filters, memory), 2, 1, AFTER_END)
    history = op.node("Concat", older, newest, axis=2)
    _update(op, 4, op.reshape(history, -1, filters * memory))
    weighted = op.node("Mul", op.dequantize(history, state.quantization), op.weights(2))
    y = op.node("ReduceSum", op.reshape(weighted, -1, filters // rank, rank * memory), ints(2), keepdims=0)
    y = op.node("Add", y, op.real(3)) if op.has(3) else y
    # LiteRT's integer kernel leaves out the activation.
    return op.quantize(y, op.output.quantization) if op.output.quantization else op.finish(y)


@translates("GRU")
def gru(op: Op) -> str:
    """Circle's operands: the input, the recurrent weights and bias, the input weights and bias, the first state."""
    cells = op.input(1).default_shape[1]
    batch = math.prod(op.input(5).default_shape) // cells
    # ONE writes [steps, 1, features] without setting the option, so the state's batch size decides first.
    time_major = op.options.TimeMajor() or op.input(0).shape[1] == batch != op.input(0).shape[0]
    x = op.real(0, () if time_major else (1, 0, 2))
    biases = (op.real(position) if op.has(position) else np.zeros(3 * cells, FLOAT32) for position in (4, 2))
    stacked = (op.real(3), op.real(1), op.node("Concat", *biases, axis=0))
    weights = (op.node("Unsqueeze", value, ints(0)) for value in stacked)
    first = op.reshape(op.real(5), 1, -1, cells)
    y, last = op.builder.multi("GRU", 2, x, *weights, None, first, hidden_size=cells, linear_before_reset=1)
    y = op.node("Squeeze", y, ints(1)) if op.options.ReturnSequences() else last
    return op.quantize(y if time_major else op.transpose(y, 1, 0, 2), op.output.quantization)
