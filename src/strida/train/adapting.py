"""New layers for a pretrained model: another head, or low-rank adapters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from strida.errors import InputError
from strida.ir.dtypes import FLOAT32, is_float, onnx_number
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ir.graph_builder import GraphBuilder, Names
from strida.ir.prune import pruned
from strida.ir.rename import all_names
from strida.ops.graph_types import GraphTypes
from strida.ops.lowering import GraphAnalysis
from strida.runtime.inputs import nearest
from strida.runtime.model import Model
from strida.train.subjects import AnyModel, subject_of

_LINEAR = ("MatMul", "Gemm", "MatMulNBits")


def replace_head(model: Model, classes: int | Sequence[str]) -> Model:
    """The classifier with a new last layer, for a number of classes or for their labels, which it then stores.

    The layer's weights are zeros, named "head.weight" and "head.bias". A softmax after the old one is kept.
    """
    count = classes if isinstance(classes, int) else 0 if isinstance(classes, str) else len(classes)
    if count < 1:
        raise InputError(f"classes is a number of at least 1 or a list of labels, not {classes!r}")
    subject = subject_of(model)
    old = subject.graph()
    *after, layer = _way_to_last_layer(old)
    features, result = GraphTypes(old, 1).of([layer.inputs[0], layer.outputs[0]])
    shape = features.shape or ()
    if (
        not is_float(features.dtype)
        or len(shape) < 2
        or not isinstance(depth := shape[1 if layer.op == "Conv" else -1], int)
    ):
        raise InputError(f"the last layer, {layer.label}, does not take a fixed number of floats")
    body = pruned(replace(old, outputs=[TensorInfo(layer.inputs[0])]))
    g = GraphBuilder(names=Names(all_names(body) | {old.outputs[0].name}))
    x = g.node("Cast", layer.inputs[0], to=onnx_number(FLOAT32))
    x = g.node("Flatten", g.node("GlobalAveragePool", x)) if layer.op == "Conv" else x
    y = g.node("MatMul", x, g.constant(np.zeros((depth, count), FLOAT32), name="head.weight"))
    y = g.node("Add", y, g.constant(np.zeros(count, FLOAT32), name="head.bias"))
    y = g.node("Softmax", y, axis=-1) if any(node.op == "Softmax" for node in after) else y
    leading = (result.info("").shape or ())[: 1 if layer.op == "Conv" else len(shape) - 1]
    output = TensorInfo(old.outputs[0].name, FLOAT32, (*leading, count))
    metadata = {key: value for key, value in old.metadata.items() if key != "labels"}
    metadata |= (
        {} if isinstance(classes, int) else {"labels": "\n".join(f"{n},{label}" for n, label in enumerate(classes))}
    )
    nodes = [*body.nodes, *_at_opset_of(body, g.graph.nodes), Node("Identity", [y], [output.name])]
    weights = body.initializers | g.graph.initializers
    return subject.rebuilt(replace(body, outputs=[output], nodes=nodes, initializers=weights, metadata=metadata))


def _way_to_last_layer(graph: Graph) -> list[Node]:
    """Backwards from the first output, to the product with weights that gives the scores."""
    is_constant, makers = GraphAnalysis(graph).is_constant, {name: x for x in graph.nodes for name in x.outputs}
    way, name = [], graph.outputs[0].name
    while node := makers.get(name):
        way.append(node)
        if node.op in (*_LINEAR, "Conv") and is_constant(node.inputs[1]):
            return way
        name = next((each for each in node.inputs if each and not is_constant(each)), "")
    raise InputError(f"no dense or convolutional layer on floats leads to the output {graph.outputs[0].name!r}")


def _at_opset_of(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """For nodes that mean the same in all, so that saving need not convert the rest."""
    opset = max(graph.standard_opsets(), default=0)
    return [replace(node, opset=opset) if opset >= 7 else node for node in nodes]


def add_lora(
    model: AnyModel, rank: int = 8, alpha: float = 16, layers: str | Iterable[str] = "*", seed: int = 0
) -> AnyModel:
    """The model with `alpha / rank * x A B` added to dense layers, whose own weights may be quantised.

    `layers` are patterns for the names of their nodes or weights. B starts as zeros, so results are unchanged.
    """
    if not isinstance(rank, int) or rank < 1:
        raise InputError(f"rank must be a whole number of at least 1, not {rank!r}")
    subject = subject_of(model)
    old: Graph = subject.graph()
    rng = np.random.default_rng(seed)
    sizes = _dense_layers(old, [layers] if isinstance(layers, str) else list(layers))
    g: GraphBuilder = GraphBuilder(names=Names(all_names(old)))
    nodes = []
    for place, node in enumerate(old.nodes):
        if place not in sizes:
            nodes.append(node)
            continue
        (depth, width, dtype), frozen, g.graph.nodes = sizes[place], g.names.fresh(f"{node.outputs[0]}_frozen"), []
        down = g.constant(rng.uniform(-1, 1, (depth, rank)) / depth**0.5, FLOAT32, f"{node.known_as}.lora_a")
        up = g.constant(np.zeros((rank, width), FLOAT32), name=f"{node.known_as}.lora_b")
        low = g.node("MatMul", g.node("Cast", node.inputs[0], to=onnx_number(FLOAT32)), down)
        change = g.node("MatMul", g.node("Mul", low, np.array(alpha / rank, FLOAT32)), up)
        g.graph.nodes.append(Node("Add", [frozen, g.node("Cast", change, to=dtype)], node.outputs))
        nodes += [replace(node, outputs=[frozen], name=node.known_as), *_at_opset_of(old, g.graph.nodes)]
    return subject.rebuilt(replace(old, nodes=nodes, initializers=old.initializers | g.graph.initializers))


def _dense_layers(graph: Graph, patterns: list[str]) -> dict[int, tuple[int, int, int]]:
    """By the node's place: its inputs, its outputs, and ONNX's number for their type."""
    is_constant = GraphAnalysis(graph).is_constant
    dense = {
        place: node
        for place, node in enumerate(graph.nodes)
        if node.op in _LINEAR and not node.attributes.get("transA") and not is_constant(node.inputs[0])
        if is_constant(node.inputs[1])
    }
    names = {place: (node.known_as, node.inputs[1]) for place, node in dense.items()}
    wanted: dict[int, Node] = {}
    for pattern in patterns:
        found = {
            n: dense[n] for n, pair in names.items() if pattern in pair or any(fnmatchcase(x, pattern) for x in pair)
        }
        if not found:
            raise InputError(f"no dense layer matches {pattern!r}{nearest(pattern, sum(names.values(), ()))}")
        wanted |= found
    types, sizes = GraphTypes(graph, 1), {}
    for place, node in wanted.items():
        weights, *scales = types.of(node.inputs[1 : 3 if node.op == "MatMulNBits" else 2])
        shape = (node.attributes["K"], node.attributes["N"]) if scales else weights.shape or ()
        if len(shape) == 2 and is_float(dtype := (scales[0] if scales else weights).dtype):
            depth, width = shape[::-1] if node.attributes.get("transB") else shape
            sizes[place] = int(depth), int(width), onnx_number(dtype)  # type: ignore[arg-type]
    return sizes
