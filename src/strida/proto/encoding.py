"""Turns the model graph into ONNX's protobuf messages."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from strida.ir.dtypes import Array
from strida.ir.graph import Graph, Node, TensorInfo


class Encoder:
    """Keeps every node as it is."""

    def graph(self, graph: Graph) -> onnx.GraphProto:
        return helper.make_graph(
            [self.node(node) for node in graph.nodes],
            graph.name or "graph",
            [helper.make_value_info(info.name, type_proto(info)) for info in graph.inputs],
            [helper.make_value_info(info.name, type_proto(info)) for info in graph.outputs],
            [self.weight(name, array) for name, array in graph.initializers.items()],
        )

    def node(self, node: Node) -> onnx.NodeProto:
        proto = helper.make_node(node.op, node.inputs, node.outputs, node.name, domain=node.domain)
        for key, value in node.attributes.items():
            if isinstance(value, list | tuple):
                kind = None if value else onnx.AttributeProto.INTS
                proto.attribute.append(helper.make_attribute(key, [self.attribute(v) for v in value], attr_type=kind))
            else:
                proto.attribute.append(helper.make_attribute(key, self.attribute(value)))
        return proto

    def attribute(self, value: Any) -> Any:
        match value:
            case Graph():
                return self.graph(value)
            case TensorInfo():
                return type_proto(value)
            case np.ndarray():
                return numpy_helper.from_array(value)
            case str():
                return value.encode(errors="surrogateescape")
        return value

    def weight(self, name: str, array: Array) -> TensorProto:
        return numpy_helper.from_array(array, name)


def type_proto(info: TensorInfo) -> onnx.TypeProto:
    if info.dtype is None:
        return onnx.TypeProto()
    proto = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(info.dtype), info.shape)
    if info.key_dtype is not None:
        proto = helper.make_map_type_proto(helper.np_dtype_to_tensor_dtype(info.key_dtype), proto)
    if info.kind.endswith("sequence"):
        proto = helper.make_sequence_type_proto(proto)
    return helper.make_optional_type_proto(proto) if info.kind.startswith("optional") else proto
