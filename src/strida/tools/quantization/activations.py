"""Full int8: layers read 8-bit activations and weights, each through a DequantizeLinear."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.ir.dtypes import FLOAT32, Array
from strida.ir.graph import Node
from strida.tools.quantization.calibration import Grid, Statistics, calibrate
from strida.tools.quantization.editor import Editor, is_standard
from strida.tools.quantization.equalization import equalize, find_streams, per_weight
from strida.tools.quantization.weights import add_int8, channel_scales, int8_codes, layer_axes

_CLAMPS = ("Relu", "Clip")
_COMBINING = ("Add", "Concat", "AveragePool", "GlobalAveragePool")
_SELECTING = ("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity")  # make no new values
_LARGEST_BIAS = 2**30  # leaves half of an int32 accumulator for the products


class _Layer(NamedTuple):
    node: Node
    axis: int  # of the weight's output channels
    bias: tuple[Node, int] | None  # the input that takes it: the layer's own, or that of an Add after a MatMul


def quantize_activations(editor: Editor, samples: Sequence[Mapping[str, Any]]) -> int:
    """Returns the number of layers that now compute in integers."""
    readers = editor.readers()
    included = [node for node in editor.graph.nodes if id(node) not in editor.excluded]
    layers = [layer for node in included if (layer := _as_layer(editor, node, readers))]
    if not layers:
        return 0
    nodes = _integer_nodes(editor, layers)
    names = list(dict.fromkeys(name for node in nodes for name in _activations(node)))
    streams = find_streams(editor, [layer.node for layer in layers])
    channel_axes = {layer.node.inputs[0]: _input_axis(layer.node) for layer in layers}
    channel_axes |= {name: 1 for stream in streams for name in stream.tensors}
    statistics = calibrate(editor, {name: channel_axes.get(name) for name in names}, samples)
    for stream in streams:
        equalize(editor, stream, statistics)
    grids = {name: each.grid() for name, each in statistics.items()}
    for node in nodes:
        if node.op in _SELECTING and node.outputs[0] in grids:
            grids[node.outputs[0]] = grids[node.inputs[0]]
    _quantize_layers(editor, layers, grids, statistics)

    makers = {name: node for node in editor.graph.nodes for name in node.outputs}
    rounded = {
        name: _add_pair(editor, name, _unclamped(editor, name, makers, grids[name]), grids[name]) for name in names
    }
    for node in nodes:
        node.inputs[: len(_activations(node))] = [rounded[name] for name in _activations(node)]
    return len(layers)


def _as_layer(editor: Editor, node: Node, readers: Mapping[str, list[Node | None]]) -> _Layer | None:
    if not is_standard(node, "Conv", "MatMul", "Gemm") or node.inputs[0] in editor.graph.initializers:
        return None
    weight, scaled = editor.weight(node.inputs[1]), any(node.attributes.get(key, 1) != 1 for key in ("alpha", "beta"))
    if weight is None or scaled or not weight.size or not np.isfinite(weight).all():
        return None
    if (axes := layer_axes(node, 1, weight.ndim)) is None:
        return None
    places = [(node, 2)] if any(node.inputs[2:]) else []
    if node.op == "MatMul" and len(after := readers[node.outputs[0]]) == 1 and (add := after[0]) is not None:
        places = [(add, 0), (add, 1)] if is_standard(add, "Add") else []
    for owner, position in places:
        bias = editor.weight(owner.inputs[position])
        if bias is not None and bias.shape == (weight.shape[axes[0]],) and np.isfinite(bias).all():
            return _Layer(node, axes[0], (owner, position))
    return _Layer(node, axes[0], None)


def _input_axis(layer: Node) -> int:
    """The axis of its activation that a layer sums over."""
    if layer.op == "Conv":
        return 1
    return 0 if layer.attributes.get("transA") else -1


def _activations(node: Node) -> list[str]:
    """The inputs that an integer node reads as 8-bit codes. They come first."""
    return node.inputs[:] if node.op in ("Add", "Concat") else node.inputs[:1]


def _integer_nodes(editor: Editor, layers: Sequence[_Layer]) -> list[Node]:
    """The layers, and the sums, pools and reshapes that lie wholly between layers, in the graph's order.

    Rounding anywhere else would cost accuracy and gain nothing, as the next node needs floats anyway.
    """
    layer_outputs = {layer.node.outputs[0] for layer in layers}
    from_layers = layer_outputs | {layer.bias[0].outputs[0] for layer in layers if layer.bias}
    links = []
    for node in editor.graph.nodes:
        passes = is_standard(node, *_CLAMPS, *_COMBINING, *_SELECTING) and not any(node.outputs[1:])
        if passes and from_layers.issuperset(_activations(node)):
            from_layers.add(node.outputs[0])
            links.append(node)
    wanted, chosen = {layer.node.inputs[0] for layer in layers}, set(layer_outputs)
    for node in reversed(links):
        if node.outputs[0] in wanted:
            wanted.update(_activations(node))
            if node.op not in _CLAMPS:
                chosen.add(node.outputs[0])
    return [node for node in editor.graph.nodes if not chosen.isdisjoint(node.outputs)]


def _quantize_layers(
    editor: Editor, layers: Sequence[_Layer], grids: Mapping[str, Grid], statistics: Mapping[str, Statistics]
) -> None:
    graph = editor.graph
    made: dict[tuple[str, int, bytes], str] = {}  # so that layers which shared a weight still do
    for node, axis, bias in layers:
        weight = graph.initializers[node.inputs[1]]
        scales, input_scale = channel_scales(weight, axis), np.float32(grids[node.inputs[0]].scale)
        # The product of the two scales must be a normal float, even in a channel of zeros.
        scales = np.maximum(scales, np.float32(1e-30) / input_scale)
        if bias:
            owner, position = bias
            values = graph.initializers[owner.inputs[position]]
            # A channel whose weights are next to nothing would need a bias beyond int32.
            scales = np.maximum(scales, np.abs(values) / input_scale / _LARGEST_BIAS)
            values = values - _mean_error(node, weight, axis, scales, statistics[node.inputs[0]])
            codes = np.rint(values / (scales * input_scale)).astype(np.int32)
            name = editor.names.fresh(f"{owner.inputs[position]}_int32")
            owner.inputs[position] = editor.add(graph, "DequantizeLinear", [codes, scales * input_scale], name, axis=0)
        if (key := (node.inputs[1], axis, scales.tobytes())) not in made:
            made[key] = editor.names.fresh(f"{node.inputs[1]}_int8")
            add_int8(editor, graph, made[key], weight, axis, scales)
        node.inputs[1] = made[key]


def _mean_error(layer: Node, weight: Array, axis: int, scales: Array, source: Statistics) -> Array:
    """What rounding its weight adds to each of a layer's output channels on average, padding aside."""
    if source.axis != _input_axis(layer) or (layer.op == "MatMul" and weight.ndim > 2):
        return np.zeros_like(scales)
    errors = np.moveaxis(int8_codes(weight, axis, scales), axis, -1) * scales - np.moveaxis(weight, axis, -1)
    if layer.op != "Conv":
        return np.asarray(source.mean() @ errors)
    windows = errors.reshape(weight.shape[1], -1, len(weight)).sum(1)
    return np.asarray((per_weight(layer, weight, source.mean()).T * windows).sum(0))


def _unclamped(editor: Editor, name: str, makers: Mapping[str, Node], grid: Grid) -> str:
    """The tensor before any Relu or Clip whose work the saturation of QuantizeLinear does as well."""
    while (node := makers.get(name)) and is_standard(node, *_CLAMPS):
        bounds = [0, math.inf] if node.op == "Relu" else [-math.inf, math.inf]
        for side, key in enumerate(("min", "max")):
            bounds[side] = node.attributes.get(key, bounds[side])  # before opset 11
            if any(given := node.inputs[side + 1 : side + 2]):
                if (bound := editor.weight(given[0])) is None:
                    return name
                bounds[side] = bound.item()
        if not grid.lies_within(*bounds):
            break
        name = node.inputs[0]
    return name


def _add_pair(editor: Editor, stem: str, source: str, grid: Grid) -> str:
    """Adds a QuantizeLinear and a DequantizeLinear, and returns the name of the rounded tensor."""
    graph, fresh = editor.graph, editor.names.fresh
    scale = editor.constant(graph, f"{stem}_scale", np.array(grid.scale, FLOAT32))
    zero = editor.constant(graph, f"{stem}_zero", np.array(grid.zero, np.uint8))
    codes = editor.add(graph, "QuantizeLinear", [source, scale, zero], fresh(f"{stem}_codes"))
    return editor.add(graph, "DequantizeLinear", [codes, scale, zero], fresh(f"{stem}_rounded"))
