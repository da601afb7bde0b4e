"""Reads ONNX files into the model graph."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.message import DecodeError, EncodeError

from strida.errors import LimitError, ModelError
from strida.formats.files import ModelFile
from strida.formats.onnx import quantization as onnx_quantization
from strida.formats.onnx.gradients import read_gradients
from strida.formats.onnx.labels import number_classes
from strida.ir.graph import Graph
from strida.limits import MAX_NESTING
from strida.proto.decoding import Decoder, opsets_of
from strida.proto.schema import ModelProto

# The metadata entry that holds state bindings, as a JSON object from initializer to new value.
STATE_KEY = "strida.state"


def serialized(model: Any) -> bytes:
    """A ModelProto as its file would have it, so that the two share their entry in the cache."""
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise LimitError("a ModelProto holds at most 2 GB; save it with external data, and load the file") from error


def read(file: ModelFile) -> Graph:
    model = ModelProto()
    try:
        model.ParseFromString(memoryview(file.data))
    except DecodeError as error:
        if "depth" in str(error).lower():  # protobuf's own limit, which 32 levels of subgraphs just about reach
            raise LimitError(f"subgraphs may be nested at most {MAX_NESTING} deep") from error
        raise ModelError(f"{file.name} is not a whole ONNX model; it may be truncated or damaged") from error
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{file.name} is not a whole ONNX model: it lacks a graph or an opset")
    if not all(0 <= entry.version < 2**31 for owner in (model, *model.functions) for entry in owner.opset_import):
        raise ModelError(f"{file.name} is damaged: it names an opset that cannot exist")
    if model.functions:
        from strida.formats.onnx.functions import inlined

        model = inlined(model)
    graph = Decoder(opsets_of(model), file.neighbour).graph(model.graph)
    graph.metadata = {entry.key: entry.value for entry in model.metadata_props}
    graph.state = dict(json.loads(graph.metadata.pop(STATE_KEY, "{}")))
    # The writer lists new state values as outputs, so that other engines can carry the state themselves.
    extra = json.loads(graph.metadata.pop(f"{STATE_KEY}.outputs", "[]"))
    graph.outputs = [info for info in graph.outputs if info.name not in extra]
    onnx_quantization.restore(graph)
    number_classes(graph)
    read_gradients(graph)
    return graph
