"""The scale and zero point of a graph's inputs and outputs, for which ONNX has no field."""

from __future__ import annotations

import json
from dataclasses import replace

from strida.ir.graph import Graph, Node, TensorInfo

KEY = "strida.quantization"  # the metadata entry that holds them, as a JSON object from name to [scale, zero point]


def entries(graph: Graph) -> dict[str, str]:
    """The metadata that `restore` reads."""
    ends = graph.inputs + graph.outputs
    stated = {info.name: [info.scale, info.zero_point or 0] for info in ends if info.scale is not None}
    return {KEY: json.dumps(stated)} if stated else {}


def restore(graph: Graph) -> None:
    """Takes them out of the metadata. Other tensors get those of the conversions next to them, if these agree."""
    found: dict[str, set[tuple[float, int] | None]] = {info.name: set() for info in graph.inputs + graph.outputs}
    for node in graph.nodes:
        integers = {"DequantizeLinear": node.inputs, "QuantizeLinear": node.outputs}.get(node.op)
        if integers and integers[0] in found:
            found[integers[0]].add(_parameters(node, graph))
    for name, (scale, zero_point) in json.loads(graph.metadata.pop(KEY, "{}")).items():
        found[name] = {(float(scale), int(zero_point))}

    def described(info: TensorInfo) -> TensorInfo:
        match list(found[info.name]):
            case [(scale, zero_point)]:
                return replace(info, scale=scale, zero_point=zero_point)
        return info

    graph.inputs, graph.outputs = list(map(described, graph.inputs)), list(map(described, graph.outputs))


def _parameters(node: Node, graph: Graph) -> tuple[float, int] | None:
    constants = [graph.initializers.get(name) for name in node.inputs[1:3] if name]
    numbers = [array.item() for array in constants if array is not None and array.size == 1]
    if not numbers or len(numbers) != len(constants):
        return None
    return float(numbers[0]), int(numbers[1]) if numbers[1:] else 0
