"""Tidies a graph before it is quantised, so that each layer has its weight and bias as plain constants."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from strida.api import model_of
from strida.ir.dtypes import FLOAT32, Array
from strida.ir.graph import Graph, Node, TensorInfo
from strida.tools.quantization.editor import Editor, is_standard

REARRANGING = ("Cast", "Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def fold_rearranged_weights(editor: Editor) -> None:
    """Evaluates the nodes that only put a weight into the form that its layer takes."""
    for graph in editor.graph.walk():
        readers: defaultdict[str, list[str]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.reads():
                readers[name].append(node.op)
        for node in [node for node in graph.nodes if is_standard(node, *REARRANGING)]:
            names = set(filter(None, node.inputs))
            if not names <= graph.initializers.keys() or not names.isdisjoint(editor.graph.state):
                continue
            constants = {name: graph.initializers[name] for name in names}
            # A weight that other nodes read too would be stored twice. Slices share it out between them.
            weights = [name for name, array in constants.items() if array.ndim > 1]
            if any(len(readers[name]) > 1 and set(readers[name]) != {"Slice"} for name in weights):
                continue
            if all(info.name != node.outputs[0] for info in graph.outputs):
                alone = Graph(outputs=[TensorInfo(node.outputs[0])], nodes=[node], initializers=constants)
                graph.initializers |= model_of(alone, {"device": "reference"}).run({})
                graph.nodes = [other for other in graph.nodes if other is not node]


def fold_into_layers(editor: Editor) -> None:
    """Folds per-channel arithmetic into the convolution before it, where it would keep activations in floats."""
    graph, readers = editor.graph, editor.readers()
    for conv in [node for node in graph.nodes if is_standard(node, "Conv")]:
        weight = editor.weight(conv.inputs[1])
        bias = editor.weight(conv.inputs[2]) if any(conv.inputs[2:]) else np.zeros((), FLOAT32)
        if weight is None or bias is None:
            continue
        while len(after := readers[conv.outputs[0]]) == 1 and (step := after[0]) is not None:
            if (affine := _as_affine(editor, step, conv.outputs[0], weight)) is None:
                break
            factor, offset = (np.broadcast_to(x, len(weight)).astype(FLOAT32) for x in affine)
            weight, bias = (weight.T * factor).T.copy(), bias * factor + offset
            conv.outputs = step.outputs[:1]
            conv.inputs[1:] = [
                editor.constant(graph, f"{conv.outputs[0]}_weight", weight),
                editor.constant(graph, f"{conv.outputs[0]}_bias", bias),
            ]
            graph.nodes = [node for node in graph.nodes if node is not step]


def _as_affine(editor: Editor, node: Node, source: str, weight: Array) -> tuple[Array, Array] | None:
    """The factor and offset for each channel, if that is all that `node` applies to `source`."""
    operands = [x for x in map(editor.weight, node.inputs) if x is not None]
    if len(operands) != len(node.inputs) - 1:
        return None
    if is_standard(node, "BatchNormalization") and node.inputs[0] == source:
        if node.attributes.get("training_mode") or any(node.outputs[1:]) or operands[0].ndim != 1:
            return None
        scale, shift, mean, variance = operands
        factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return factor, shift - mean * factor
    if is_standard(node, "Add", "Mul") and node.opset >= 7:  # earlier versions broadcast by other rules
        (operand,) = operands
        shape = (1,) * (weight.ndim - operand.ndim) + operand.shape
        if len(shape) == weight.ndim and shape[1] == operand.size and operand.size in (1, len(weight)):
            return (np.ones(()), operand.ravel()) if node.op == "Add" else (operand.ravel(), np.zeros(()))
    return None
