"""Writes the model graph as standard ONNX."""

from __future__ import annotations

import json
import os
import uuid
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto, helper

from strida import system
from strida.errors import InputError, LimitError, UnsupportedError
from strida.formats.onnx import quantization as onnx_quantization
from strida.formats.onnx.gradients import standard_gradients
from strida.formats.onnx.opsets import Upgrader
from strida.formats.onnx.reader import STATE_KEY
from strida.ir.dtypes import BOOL, INT64, STRING, Array
from strida.ir.graph import CALL_PYTHON, GRADIENT, OWN_DOMAIN, Graph, Node, TensorInfo
from strida.ir.graph_builder import Names
from strida.ir.rename import all_names, inline
from strida.proto.encoding import Encoder

INLINE_LIMIT = 2**31 - 2**26  # protobuf stops at 2 GB, and the nodes need some of that
_SMALLEST_EXTERNAL = 1024  # bytes; shape inference in other tools needs small constants inline
_ALIGNMENT = 4096  # lets readers map each weight


def to_bytes(graph: Graph) -> bytes:
    if _weight_bytes(graph) > INLINE_LIMIT:
        raise LimitError("ONNX holds at most 2 GB in one piece; use save(), which writes a separate weights file")
    data: bytes = _Writer(graph).model().SerializeToString()
    return data


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Replaces `path` in one step, so that a failure leaves whatever was there whole."""
    target = Path(path).expanduser()
    # The weights file gets a new name each time: the model that is being replaced still needs its own.
    weights = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.data")
    draft = weights.with_suffix(".tmp")
    try:
        if _weight_bytes(graph) > INLINE_LIMIT:
            with weights.open("wb") as file:
                model = _Writer(graph, file).model()
        else:
            model = _Writer(graph).model()
        draft.write_bytes(model.SerializeToString())
        system.replace(draft, target)
    except BaseException as error:
        weights.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise InputError(f"cannot write {target}: {error.strerror}") from error
        raise


def _weight_bytes(graph: Graph) -> int:
    return sum(array.nbytes for part in graph.walk() for array in part.initializers.values())


class _Writer(Encoder):
    """Writes standard operators at one opset, and large weights to `weights` if that is given."""

    def __init__(self, main: Graph, weights: BinaryIO | None = None) -> None:
        self.main, self.weights = main, weights
        self.names = Names(all_names(main))
        self.upgrader = Upgrader(main, self.names, self.node)
        self.opsets = {"": self.upgrader.opset}

    def model(self) -> onnx.ModelProto:
        main, metadata = self.main, self.main.metadata | onnx_quantization.entries(self.main)
        if main.state:
            listed = {info.name for info in main.outputs}
            extra = {new: main.initializers[name] for name, new in main.state.items() if new not in listed}
            infos = [TensorInfo(name, array.dtype, array.shape) for name, array in extra.items()]
            main = replace(main, outputs=main.outputs + infos)
            metadata |= {STATE_KEY: json.dumps(main.state), f"{STATE_KEY}.outputs": json.dumps(list(extra))}
        graph = self.graph(main)
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        # From IR version 4 on, an initializer need not be listed as an input.
        version = max(4, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="strida")
        helper.set_model_props(model, metadata)
        return model

    def graph(self, graph: Graph) -> onnx.GraphProto:
        flat = replace(graph, nodes=[], initializers=dict(graph.initializers))
        self.add_standard(graph.nodes, flat)
        return super().graph(self.upgrader.upgraded(flat))

    def add_standard(self, nodes: list[Node], into: Graph) -> None:
        for node in nodes:
            if (node.domain, node.op) == (OWN_DOMAIN, CALL_PYTHON):
                raise UnsupportedError(f"{node.label} calls a Python function, which a file cannot hold")
            if (node.domain, node.op) == (OWN_DOMAIN, GRADIENT):
                into.nodes += standard_gradients(node, into)
            else:
                into.nodes.append(self.while_as_loop(node, into) if node.domain == OWN_DOMAIN else node)

    def while_as_loop(self, node: Node, around: Graph) -> Node:
        """Loop has no condition graph, so the test is copied before the loop and to the end of its body."""
        cond, body = node.attributes["cond"], node.attributes["body"]
        before = Graph(initializers=around.initializers)
        (first,) = inline(cond, node.inputs, before, self.names)
        self.add_standard(before.nodes, around)  # the test may hold loops itself
        body = replace(body, nodes=list(body.nodes), initializers=dict(body.initializers))
        (again,) = inline(cond, [info.name for info in body.outputs], body, self.names)
        # Other engines want each output to be a tensor of its own that the body makes.
        copies = [replace(info, name=self.names.fresh(info.name)) for info in body.outputs]
        body.nodes += [Node("Identity", [old.name], [new.name]) for old, new in zip(body.outputs, copies, strict=True)]
        header = [TensorInfo(self.names.fresh("trip"), INT64, ()), TensorInfo(self.names.fresh("going"), BOOL, ())]
        body.inputs, body.outputs = header + body.inputs, [TensorInfo(again, BOOL), *copies]
        return Node("Loop", ["", first, *node.inputs], node.outputs, {"body": body}, node.name)

    def node(self, node: Node) -> onnx.NodeProto:
        if node.domain:
            self.opsets[node.domain] = max(self.opsets.get(node.domain, 0), node.opset)
        return super().node(node)

    def weight(self, name: str, array: Array) -> TensorProto:
        tensor = super().weight(name, array)
        if self.weights is None or array.dtype == STRING or array.nbytes < _SMALLEST_EXTERNAL:
            return tensor
        self.weights.write(bytes(-self.weights.tell() % _ALIGNMENT))
        place = {"location": Path(self.weights.name).name, "offset": self.weights.tell()}
        place["length"] = self.weights.write(tensor.raw_data)
        stub = TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type, data_location=TensorProto.EXTERNAL)
        for key, value in place.items():
            stub.external_data.add(key=key, value=str(value))
        return stub
