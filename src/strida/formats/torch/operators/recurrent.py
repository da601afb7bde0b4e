"""Recurrent layers. Each layer of a stack becomes one ONNX node, so the length of the sequence stays open."""

from __future__ import annotations

from typing import Any

from strida.formats.torch.emitter import Emitter, Value
from strida.formats.torch.rules import NotCovered, Rule, translates


def _recurrent(op: str, gates: list[int], activation: str | None = None, **attributes: Any) -> Rule:
    """`gates` has PyTorch's number for each of ONNX's gates."""

    def rule(
        g: Emitter,
        x: Value,
        initial: Value | list[Value],
        parameters: list[Value],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Value]:
        states = initial if isinstance(initial, list) else [initial]
        directions, each, hidden = 1 + bidirectional, 4 if has_biases else 2, states[0].shape[2]
        if len(parameters) != layers * directions * each:
            raise NotCovered("with projections")
        if train and dropout:
            raise NotCovered("with dropout; call eval() on the module")
        assert isinstance(hidden, int)

        def stacked(layer: int, kind: int) -> Value:
            """[directions, gates * hidden, ...]"""
            found = (parameters[(layer * directions + n) * each + kind].to(g.dtype) for n in range(directions))
            parts = ([y.slice(0, gate * hidden, (gate + 1) * hidden) for gate in gates] for y in found)
            return g.op("Concat", *(g.op("Concat", *part, axis=0).unsqueeze(0) for part in parts), axis=0)

        y, finals = x.to(g.dtype).permute([1, 0, 2] if batch_first else [0, 1, 2]), []
        for layer in range(layers):
            bias = g.op("Concat", stacked(layer, 2), stacked(layer, 3), axis=1) if has_biases else None
            first = (state.to(g.dtype).slice(0, layer * directions, (layer + 1) * directions) for state in states)
            y, *last = g.multi(
                op, 1 + len(states), y, stacked(layer, 0), stacked(layer, 1), bias, None, *first,
                hidden_size=hidden, direction="bidirectional" if bidirectional else "forward",
                activations=activation and [activation] * directions, **attributes,
            )  # fmt: skip
            y = g.op("Reshape", y.permute([0, 2, 1, 3]), [0, 0, directions * hidden])
            finals.append(last)
        joined = (g.op("Concat", *kind, axis=0) for kind in zip(*finals, strict=True))
        return [y.permute([1, 0, 2]) if batch_first else y, *joined]

    return rule


translates("lstm.input")(_recurrent("LSTM", [0, 3, 1, 2]))
translates("gru.input")(_recurrent("GRU", [1, 0, 2], linear_before_reset=1))
translates("rnn_tanh.input")(_recurrent("RNN", [0], "Tanh"))
translates("rnn_relu.input")(_recurrent("RNN", [0], "Relu"))
