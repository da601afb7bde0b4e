"""Brings a graph's nodes to one opset. Strida runs each node at its own, but an ONNX file has one for all."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import onnx
from onnx import defs, helper, version_converter

from strida.errors import UnsupportedError
from strida.ir.graph import OPSET, Graph, Node
from strida.ir.graph_builder import Names
from strida.proto.decoding import Decoder


class Upgrader:
    """Rewrites nodes for the newest opset that `main` uses. `write` turns a node into its protobuf message."""

    def __init__(self, main: Graph, names: Names, write: Callable[[Node], onnx.NodeProto]) -> None:
        self.names, self.write = names, write
        self.weights = {name: array for graph in main.walk() for name, array in graph.initializers.items()}
        self.opset = max(main.standard_opsets(), default=OPSET)

    def upgraded(self, graph: Graph) -> Graph:
        """A copy of `graph`. Its subgraphs are left as they are."""
        result = replace(graph, nodes=[], initializers=dict(graph.initializers))
        for opset, nodes in itertools.groupby(graph.nodes, self._outdated_opset):
            if opset is None:
                result.nodes += nodes
            else:
                self._convert(Graph(nodes=list(nodes)), opset, result)
        return result

    def _outdated_opset(self, node: Node) -> int | None:
        if node.domain or node.opset >= self.opset or node.op == "Identity" or not defs.has(node.op, node.opset):
            return None
        # Control flow has only gained types, except for the first version of Scan.
        return None if node.subgraphs() and (node.op != "Scan" or node.opset > 8) else node.opset

    def _convert(self, part: Graph, opset: int, into: Graph) -> None:
        reads, made = part.captures(), [name for node in part.nodes for name in node.outputs if name]
        inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in side] for side in (reads, made))
        graph = helper.make_graph(list(map(self.write, part.nodes)), "part", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        try:
            converted = version_converter.convert_version(model, self.opset)
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise UnsupportedError(
                f"cannot save nodes of opset {opset} beside those of {self.opset}: {error}"
            ) from error
        new = Decoder({"": self.opset}).graph(converted.graph)
        # The converter numbers the tensors that it adds from the same start each time.
        fresh = {name: self.names.fresh(name) for name in sorted(new.defined().difference(reads, made))}
        into.initializers |= {fresh.get(name, name): array for name, array in new.initializers.items()}
        for node in new.nodes:
            node.inputs, node.outputs = ([fresh.get(n, n) for n in side] for side in (node.inputs, node.outputs))
            if (node.op, opset) == ("Resize", 10):
                self._keep_rounding(node)
        into.nodes += new.nodes

    def _keep_rounding(self, resize: Node) -> None:
        """In opset 10, "nearest" rounds up along an axis that shrinks. The converter always has it round down."""
        scales = self.weights.get(resize.inputs[2])
        if resize.attributes.get("mode", "nearest") == "nearest" and scales is not None and scales.min() < 1:
            if scales.max() > 1:
                raise UnsupportedError(f"{resize.label}: no later opset rounds as opset 10 does at the scales {scales}")
            resize.attributes["nearest_mode"] = "ceil"
