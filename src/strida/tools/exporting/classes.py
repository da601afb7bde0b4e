"""C takes only numbers, so a classifier is exported without the last steps, which name its classes."""

from __future__ import annotations

from dataclasses import replace

from strida.api import Options, model_of
from strida.formats.onnx.labels import class_names
from strida.ir.dtypes import FLOAT32, INT64, STRING
from strida.ir.graph import ML, Node, TensorInfo
from strida.runtime.model import Model, session_of


def with_numbered_classes(model: Model) -> tuple[Model, dict[str, list[str]]]:
    """Labels become numbers, and maps become rows. Also gives the classes that each such output has lost."""
    named = {info.name for info in model.outputs if info.kind == "map sequence" or info.dtype == STRING}
    if not named:
        return model, {}
    graph, classes, nodes = session_of(model).current_graph(), {}, []
    outputs = {info.name: info for info in graph.outputs}
    read = {name for node in graph.nodes for name in node.reads()}
    for node in graph.nodes:
        if (names := _names(node)) and (output := node.outputs[0]) in named - read:
            classes[output], outputs[output] = names, TensorInfo(output, FLOAT32 if node.op == "ZipMap" else INT64)
        nodes.append(Node("Identity", node.inputs, node.outputs) if classes.keys() & node.outputs else node)
    return model_of(replace(graph, nodes=nodes, outputs=list(outputs.values())), Options(threads=1)), classes


def _names(node: Node) -> list[str] | None:
    if (node.domain, node.op) != (ML, "ZipMap"):
        return class_names(node)
    return list(map(str, node.attributes.get("classlabels_strings") or node.attributes.get("classlabels_int64s", ())))
