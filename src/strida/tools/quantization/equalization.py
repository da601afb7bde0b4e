"""Stretches the narrow channels of an activation, so that they get more of the codes that all its channels share.

The convolutions that make a channel multiply it by a factor and those that read it divide by the same, so the float
model computes what it did before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strida.ir.dtypes import Array
from strida.ir.graph import Node
from strida.tools.quantization.calibration import Statistics
from strida.tools.quantization.editor import Editor, is_standard

_COMMUTING = ("Relu", "Add", "MaxPool", "AveragePool", "Identity")  # pass on a positive factor for each channel
_HEADROOM = 1.5  # for inputs that drive a channel further than the samples did
_LARGEST_FACTOR = 10  # a channel that was silent in the samples may not always be
_FEWEST_POSITIONS = 2048  # in a smaller map, a channel's range depends too much on the input to be predicted


class Stream(NamedTuple):
    """Tensors whose channels can only be scaled together, and the convolutions at their ends."""

    tensors: set[str]
    makers: list[Node]
    readers: list[Node]


def find_streams(editor: Editor, layers: Sequence[Node]) -> list[Stream]:
    """The streams that nothing sees but these layers."""
    constants, readers = editor.graph.initializers, editor.readers()
    convs = {
        conv.outputs[0]: conv
        for conv in layers
        # A weight that other nodes read too would be stored twice.
        if conv.op == "Conv" and len(readers[conv.inputs[1]]) == 1
        if all(editor.weight(bias) is not None for bias in filter(None, conv.inputs[2:]))
    }
    joined = {name: {name} for name in convs}
    for node in editor.graph.nodes:
        if is_standard(node, *_COMMUTING) and not any(node.outputs[1:]) and joined.keys() >= set(node.inputs):
            tensors = {node.outputs[0]}.union(*(joined[name] for name in node.inputs))
            joined |= dict.fromkeys(tensors, tensors)
    streams = []
    for tensors in (tensors for name, tensors in joined.items() if name == min(tensors)):
        makers = [conv for name, conv in convs.items() if name in tensors]
        ends = [conv for conv in convs.values() if conv.inputs[0] in tensors]
        seen_only_here = all(node and joined.keys() & node.outputs for name in tensors for node in readers[name])
        broadcasts = len({(len(weight := constants[conv.inputs[1]]), weight.ndim) for conv in makers}) > 1
        if ends and seen_only_here and not broadcasts:
            streams.append(Stream(tensors, makers, ends))
    return streams


def equalize(editor: Editor, stream: Stream, statistics: Mapping[str, Statistics]) -> None:
    """Rescales the stream's weights, and its statistics to match."""
    measured = [statistics[name] for name in stream.tensors if name in statistics]
    if min(each.positions for each in measured) < _FEWEST_POSITIONS:
        return
    extents = [np.maximum(each.high, -each.low) for each in measured]
    shares = np.max([extent / (extent.max() or 1) for extent in extents], axis=0)
    factors = (1 / np.clip(shares * _HEADROOM, 1 / _LARGEST_FACTOR, 1)).astype(np.float32)
    for each in measured:
        each.multiply(factors)
    for conv in stream.makers:
        for position in range(1, 2 + any(conv.inputs[2:])):
            _multiply(editor, conv, position, factors)
    for conv in stream.readers:
        _multiply(editor, conv, 1, per_weight(conv, editor.graph.initializers[conv.inputs[1]], 1 / factors))


def per_weight(conv: Node, weight: Array, channels: Array) -> Array:
    """Spreads a value for each input channel over the first two axes of a convolution's weight."""
    groups = conv.attributes.get("group", 1)
    return np.repeat(channels.reshape(groups, -1), len(weight) // groups, axis=0)


def _multiply(editor: Editor, conv: Node, position: int, factors: Array) -> None:
    """The factors line up with the constant's first axes."""
    name = conv.inputs[position]
    conv.inputs[position] = editor.constant(editor.graph, name, (editor.graph.initializers[name].T * factors.T).T)
