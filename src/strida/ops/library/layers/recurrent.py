"""LSTM, GRU and RNN. One product covers the inputs of all steps; only the hidden state's is left in the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from strida.errors import ModelError
from strida.ir import build, flow, guards
from strida.ir.graph import Node
from strida.ir.sizes import Size
from strida.ir.tensor import Tensor, apply
from strida.ops.library import elementwise, retired
from strida.ops.library.indexing import checked_from_front
from strida.ops.library.quantization import dynamic_quantize
from strida.ops.registry import MICROSOFT, operator

# `_Layer` reads these from the node.
_LAYER_ATTRIBUTES = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout")

Activation: TypeAlias = Callable[[Tensor], Tensor]
Cell: TypeAlias = Callable[[Tensor, list[Tensor]], list[Tensor]]  # from one step's projected input and the states

# Each function, and the parameters that it takes from the node's lists.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "sigmoid": (partial(apply, "sigmoid"), ()),
    "tanh": (partial(apply, "tanh"), ()),
    "relu": (elementwise.relu, ()),
    "softsign": (elementwise.softsign, ()),
    "softplus": (elementwise.softplus, ()),
    "leakyrelu": (elementwise.leaky_relu, ("alpha",)),
    "thresholdedrelu": (elementwise.thresholded_relu, ("alpha",)),
    "elu": (elementwise.elu, ("alpha",)),
    "hardsigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "affine": (retired.affine, ("alpha", "beta")),
    "scaledtanh": (retired.scaled_tanh, ("alpha", "beta")),
}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _Direction(NamedTuple):
    number: int
    recurrence: Tensor  # [hidden, gates * hidden]
    input_bias: Tensor
    hidden_bias: Tensor
    activations: Sequence[Activation]


class _Layer:
    """What the three operators share: shapes, directions, activations, lengths and the loop over time."""

    def __init__(self, node: Node, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, gates: int) -> None:
        self.given, self.quantizes = node.attributes, node.op == "DynamicQuantizeLSTM"
        direction = self.given.get("direction", "forward")
        if direction not in _BACKWARDS or (x.rank, r.rank) != (3, 3):
            raise ModelError(f'cannot run over {list(x.shape)} with {list(r.shape)} in the direction "{direction}"')
        self.backwards, self.batch_first = _BACKWARDS[direction], bool(self.given.get("layout"))
        self.hidden: Size = self.given.get("hidden_size", r.shape[2])
        sides, width = len(self.backwards), gates * self.hidden
        self.x = x
        self.w = _shaped("W", w, (sides, width, x.shape[2]))
        self.r = _shaped("R", r, (sides, width, self.hidden))
        self.bias = self.or_zeros("B", bias, (sides, 2 * width))

    def or_zeros(self, name: str, x: Tensor | None, shape: Sequence[Size]) -> Tensor:
        return build.full(shape, 0, self.x.dtype) if x is None else _shaped(name, x, shape)

    def gate(self, x: Tensor, number: int, count: int = 1) -> Tensor:
        return x.slice(-1, number * self.hidden, count * self.hidden)

    def product(self, x: Tensor, weights: Tensor) -> Tensor:
        return build.matmul(build.dequantize(*dynamic_quantize(x)) if self.quantizes else x, weights)

    def clipped(self, x: Tensor) -> Tensor:
        return build.clip(x, -self.given["clip"], self.given["clip"]) if "clip" in self.given else x

    def directions(self, defaults: Sequence[str]) -> list[_Direction]:
        each, width = len(defaults), self.w.shape[1]
        functions = _activations(self.given, list(defaults) * len(self.backwards))
        return [
            _Direction(
                number,
                self.r.select(0, number).transpose((1, 0)),
                self.bias.select(0, number).slice(0, 0, width),
                self.bias.select(0, number).slice(0, width, width),
                functions[number * each : (number + 1) * each],
            )
            for number in range(len(self.backwards))
        ]

    def run(
        self, cells: Sequence[tuple[Cell, Tensor]], lengths: Tensor | None, initial: Sequence[Tensor | None]
    ) -> tuple[Tensor, ...]:
        """Y and the last states, from each direction's cell and the bias that is added to its projected input."""
        x, side_axis = self.x, int(self.batch_first)
        steps, batch = x.shape[side_axis], x.shape[1 - side_axis]
        shape = [batch, self.hidden]
        shape.insert(side_axis, len(cells))
        states = [self.or_zeros("an initial state", state, shape) for state in initial]
        if lengths is not None:
            lengths = checked_from_front(_shaped("sequence_lens", lengths, [batch]), steps + 1).unsqueeze(1)
        rows, results = x.reshape((steps * batch, x.shape[2])), []
        for number, (cell, bias) in enumerate(cells):
            projected = self.product(rows, self.w.select(0, number).transpose((1, 0))) + bias
            projected = projected.reshape((*x.shape[:2], bias.size)).move_axis(side_axis, 0)
            first = [state.select(side_axis, number) for state in states]
            y, *last = _over_time(cell, projected, first, lengths, self.backwards[number])
            results.append([y.unsqueeze(2), *(state.unsqueeze(side_axis) for state in last)])
        sequences, *finals = zip(*results, strict=True)
        # In memory the directions lie side by side, which is how the next layer reads them.
        y = build.concat(sequences, 2).transpose((1, 0, 2, 3) if self.batch_first else (0, 2, 1, 3))
        return y, *(build.concat(parts, side_axis) for parts in finals)


def _shaped(name: str, x: Tensor, shape: Sequence[Size]) -> Tensor:
    if x.rank != len(shape) or not all(map(guards.equal, x.shape, shape)):
        raise ModelError(f"{name} has the shape {list(x.shape)}, not {list(shape)}")
    return x.broadcast(shape)


def _activations(given: dict[str, Any], defaults: Sequence[str]) -> list[Activation]:
    names = given.get("activations") or defaults
    if len(names) < len(defaults) or any(name.lower() not in _ACTIVATIONS for name in names):
        raise ModelError(f"needs {len(defaults)} activations among {', '.join(_ACTIVATIONS)}, not {list(names)}")
    unused = {key: list(given.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    chosen = (_ACTIVATIONS[name.lower()] for name in names)
    return [partial(function, **{key: unused[key].pop(0) for key in keys if unused[key]}) for function, keys in chosen]


def _over_time(
    cell: Cell, inputs: Tensor, first: list[Tensor], lengths: Tensor | None, backwards: bool
) -> list[Tensor]:
    """The hidden state of every step, then the last states. A row stands still at the steps past its length."""
    steps = inputs.shape[0]

    def trip(counter: Size, states: list[Tensor]) -> flow.Trip:
        time = steps - 1 - counter if backwards else counter
        updated = cell(inputs.select(0, time), states)
        if lengths is None:
            return flow.Trip(updated, updated[:1])
        active = lengths > time
        kept = [build.where(active, new, old) for new, old in zip(updated, states, strict=True)]
        return flow.Trip(kept, [build.where(active, updated[0], 0)])

    if guards.equal(steps, 1):  # streaming models: without a loop, the step fuses with what is around it
        only = trip(0, first)
        last, y = list(only.carried), only.stacked[0].unsqueeze(0)
    else:
        last, (y,) = flow.loop(trip, first, steps)
    if lengths is not None:
        last = [build.where(lengths > 0, state, 0) for state in last]
    return [y.flip(0) if backwards else y, *last]


@operator("RNN", widen=True, ignored=_LAYER_ATTRIBUTES)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    node: Node,
) -> tuple[Tensor, ...]:
    layer = _Layer(node, x, w, r, bias, gates=1)

    def cell(side: _Direction, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [side.activations[0](layer.clipped(build.matmul(states[0], side.recurrence) + projected))]

    cells = [(partial(cell, side), side.input_bias + side.hidden_bias) for side in layer.directions(["tanh"])]
    return layer.run(cells, lengths, [initial_h])


@operator("GRU", widen=True, ignored=_LAYER_ATTRIBUTES)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    node: Node,
) -> tuple[Tensor, ...]:
    layer = _Layer(node, x, w, r, bias, gates=3)
    gate = layer.gate

    def cell(side: _Direction, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden,), (squash, propose) = states, side.activations
        count = 3 if linear_before_reset else 2  # otherwise the third product has to wait for the reset gate
        recalled = build.matmul(hidden, gate(side.recurrence, 0, count)) + gate(side.hidden_bias, 0, count)
        update, reset = (squash(layer.clipped(gate(projected, i) + gate(recalled, i))) for i in range(2))
        if linear_before_reset:
            memory = reset * gate(recalled, 2)
        else:
            memory = build.matmul(reset * hidden, gate(side.recurrence, 2)) + gate(side.hidden_bias, 2)
        return [(1 - update) * propose(layer.clipped(gate(projected, 2) + memory)) + update * hidden]

    cells = [(partial(cell, side), side.input_bias) for side in layer.directions(["sigmoid", "tanh"])]
    return layer.run(cells, lengths, [initial_h])


@operator("LSTM", widen=True, ignored=_LAYER_ATTRIBUTES)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    node: Node,
) -> tuple[Tensor, ...]:
    layer = _Layer(node, x, w, r, bias, gates=4)
    if peepholes is not None:
        _shaped("P", peepholes, (len(layer.backwards), 3 * layer.hidden))

    def cell(side: _Direction, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden, memory), (squash, propose, reveal) = states, side.activations
        sums = layer.product(hidden, side.recurrence) + projected  # the input, output and forget gates, then the cell

        def opening(number: int, seen: Tensor) -> Tensor:
            level = layer.gate(sums, number)
            if peepholes is not None:
                level = level + layer.gate(peepholes.select(0, side.number), number) * seen
            return squash(layer.clipped(level))

        admit = opening(0, memory)
        keep = 1 - admit if input_forget else opening(2, memory)
        memory = keep * memory + admit * propose(layer.clipped(layer.gate(sums, 3)))
        return [opening(1, memory) * reveal(memory), memory]

    sides = layer.directions(["sigmoid", "tanh", "tanh"])
    cells = [(partial(cell, side), side.input_bias + side.hidden_bias) for side in sides]
    return layer.run(cells, lengths, [initial_h, initial_c])


@operator("DynamicQuantizeLSTM", domain=MICROSOFT, widen=True, ignored=_LAYER_ATTRIBUTES)
def quantized_lstm(
    x: Tensor, w: Tensor, r: Tensor, *rest: Any, input_forget: int = 0, node: Node
) -> tuple[Tensor, ...]:
    *optional, w_scale, w_zero, r_scale, r_zero = rest

    def real(codes: Tensor, *parameters: Tensor) -> Tensor:
        scale, zero = (each.reshape((codes.shape[0], 1, each.size // codes.shape[0])) for each in parameters)
        return build.dequantize(codes, scale, zero).transpose((0, 2, 1))

    return lstm(x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *optional, input_forget=input_forget, node=node)
