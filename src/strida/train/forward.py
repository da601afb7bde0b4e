"""The forward pass of training: the model as a function of its batch and of the weights that change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from strida import expr as E
from strida.errors import InputError, StridaError
from strida.expr import Expr
from strida.expr.splicing import splice
from strida.ir.graph import Graph, TensorInfo
from strida.ir.graph_builder import GraphBuilder, Names
from strida.ir.prune import pruned
from strida.ir.rename import all_names

BATCH = "batch"  # the name of a size that the model fixes at 1 and training opens
_AFTER_SCORES = ("Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze")


def with_logits(graph: Graph, activation: str | None) -> Graph:
    """With the first output alone, from before the activation if it ends with that. Their logarithm would lose it."""
    makers, name = {name: node for node in graph.nodes for name in node.outputs}, graph.outputs[0].name
    while (node := makers.get(name)) and node.op in _AFTER_SCORES:
        name = node.inputs[0]
    is_behind = node is not None and node.op == activation
    return replace(graph, outputs=[TensorInfo(node.inputs[0])] if node and is_behind else graph.outputs[:1])


def with_batch_statistics(graph: Graph) -> tuple[Graph, list[str]]:
    """Batch norms use those of the batch. The new running ones, whose names it also gives, follow the outputs."""
    names, nodes, running = Names(all_names(graph)), [], dict[str, str]()
    for node in graph.nodes:
        if node.op == "BatchNormalization":
            if not set(node.inputs[3:]) <= graph.initializers.keys() - running.keys():
                raise InputError(f"{node.label} has no statistics of its own to update")
            running |= (new := {name: names.fresh(f"{name}_new") for name in node.inputs[3:]})
            node = replace(node, outputs=[node.outputs[0], *new.values()])
        nodes.append(node)
    if not running:
        raise InputError("update_statistics needs batch norms, but the model has none; exporters often fold them away")
    return replace(graph, nodes=nodes, outputs=[*graph.outputs, *map(TensorInfo, running.values())]), list(running)


def with_norms_folded(graph: Graph) -> Graph:
    """A batch norm that keeps its statistics scales the convolution's weights, whose result then need not be stored."""
    g, uses = GraphBuilder(names=Names(all_names(graph))), Counter(x for node in graph.nodes for x in node.reads())
    uses.update(info.name for info in graph.outputs)
    convolutions = {node.outputs[0]: node for node in graph.nodes if node.op == "Conv" and uses[node.outputs[0]] == 1}
    for node in graph.nodes:
        conv = convolutions.get(node.inputs[0]) if node.op == "BatchNormalization" else None
        arrays = [graph.initializers.get(name) for name in (conv.inputs[1], *node.inputs[1:])] if conv else []
        is_plain = (
            len(node.outputs) == 1 and not node.attributes.get("training_mode") and node.attributes.get("spatial", 1)
        )
        if not conv or not is_plain or any(x is None or x.dtype != np.float32 for x in arrays):
            g.graph.nodes.append(node)
            continue
        (image, weights, *bias), (_, scale, shift, mean, variance) = filter(None, conv.inputs), node.inputs
        epsilon = np.array(node.attributes.get("epsilon", 1e-5), np.float32)
        factor = g.node("Div", scale, g.node("Sqrt", g.node("Add", variance, epsilon)))
        column = g.node("Unsqueeze", factor, np.arange(1, graph.initializers[weights].ndim))
        shift = g.node("Sub", shift, g.node("Mul", g.node("Sub", mean, *bias) if bias else mean, factor))
        g.graph.nodes.append(replace(conv, inputs=[image, g.node("Mul", weights, column), shift], outputs=node.outputs))
    return replace(graph, nodes=g.graph.nodes, initializers=graph.initializers | g.graph.initializers)


def fixed_batch(inputs: Collection[TensorInfo]) -> int | None:
    """The size that all the inputs declare for their first axis, if they do."""
    sizes = {info.shape[0] if info.shape else None for info in inputs}
    return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None


def call(graph: Graph, batch: Mapping[str, Expr], weights: Mapping[str, Expr]) -> list[Expr]:
    """The graph's outputs. `weights` take the place of constants, and any other state stays as it is."""
    kept = {name: array for name, array in graph.initializers.items() if name not in batch and name not in weights}
    graph = pruned(replace(graph, initializers=kept, state={}))
    needed = graph.read()
    batch, weights = ({name: x for name, x in given.items() if name in needed} for given in (batch, weights))

    def outputs(rows: Mapping[str, Expr]) -> list[Expr]:
        arguments = {**rows, **weights}
        return splice(replace(graph, inputs=[TensorInfo(name, x.dtype) for name, x in arguments.items()]), arguments)

    if fixed_batch(graph.inputs) != 1:
        return outputs(batch)
    count = next(iter(batch.values())).shape[0]
    singles = outputs({name: x[:1] for name, x in batch.items()})
    try:
        together = outputs(batch)
        if [y.shape for y in together] == [(count, *y.shape[1:]) if y.shape[:1] == (1,) else y.shape for y in singles]:
            return together
    except StridaError:
        pass

    def next_row(row: Expr, *results: Expr) -> list[Expr]:
        found = outputs({name: x[row][None] for name, x in batch.items()})
        return [row + 1, *(rows.at[row].set(y[0]) for rows, y in zip(results, found, strict=True))]

    # Its batch of 1 is built into it, as by a reshape.
    empty = [E.zeros((count, *y.shape[1:]), y.dtype) for y in singles]
    return list(E.while_loop(lambda row, *_: row < count, next_row, [E.const(0), *empty])[1:])
