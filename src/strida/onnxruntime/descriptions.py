"""A model's inputs, outputs and metadata, in onnxruntime's terms."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from strida.lazy import lazy
from strida.proto.schema import ModelProto, TensorProto

if TYPE_CHECKING:
    from onnx import TypeProto

_NO_VERSION = 2**63 - 1
_LARGEST_SHAPE_TENSOR = 1024  # bytes; inference reads the content of no larger weight


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: ModelProto) -> ModelMetadata:
    graph, version = model.graph, model.model_version if model.HasField("model_version") else _NO_VERSION
    entries = {entry.key: entry.value for entry in model.metadata_props}
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, entries
    )


class NodeArg:
    """An input or output. Its type is found when first asked for, since that of an output takes an inference."""

    def __init__(self, name: str, find_type: Callable[[str], TypeProto]) -> None:
        self.name, self._find_type = name, find_type

    @lazy
    def type(self) -> str:
        """Such as "tensor(float)" or "seq(map(int64,tensor(float)))"."""
        return _type_name(self._find_type(self.name))

    @property
    def shape(self) -> list[int | str | None]:
        """An open size is its name, or None. It is empty for all but a tensor of known rank."""
        proto = self._find_type(self.name)
        proto = proto.optional_type.elem_type if proto.HasField("optional_type") else proto
        dims = proto.tensor_type.shape.dim
        return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims]

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def _element_name(number: int) -> str:
    return str(TensorProto.DataType.Name(number)).lower()


def tensor_type(number: int) -> str:
    return f"tensor({_element_name(number)})"


def _type_name(proto: TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(proto.map_type.key_type)},{_type_name(proto.map_type.value_type)})"
    return tensor_type(proto.tensor_type.elem_type)


def declared_types(values: Any) -> dict[str, TypeProto]:
    """Copies, as a part of a message would keep all the model's weights alive."""
    return {value.name: type(value.type).FromString(value.type.SerializeToString()) for value in values}


def inferred_output_types(model: ModelProto) -> dict[str, TypeProto]:
    """What the model declares, completed by ONNX's inference, as onnxruntime does it. It spoils `model`."""
    from onnx import shape_inference

    graph = model.graph
    declared = [dim for value in (*graph.input, *graph.output) for dim in value.type.tensor_type.shape.dim]
    for dim in declared:
        if dim.dim_value < 0:
            dim.ClearField("dim_value")
    names = {dim.dim_param for dim in declared}
    for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
        if tensor.ByteSize() > _LARGEST_SHAPE_TENSOR:
            tensor.ClearField("raw_data")
    types = declared_types(shape_inference.infer_shapes(model.SerializeToString()).graph.output)
    for proto in types.values():
        for dim in proto.tensor_type.shape.dim:
            if re.fullmatch(r"unk__\d+", dim.dim_param) and dim.dim_param not in names:  # the inference made it up
                dim.ClearField("dim_param")
    return types
