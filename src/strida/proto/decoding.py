"""Turns ONNX's protobuf messages into the model graph."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from mmap import mmap
from typing import TYPE_CHECKING, Any

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.ir.dtypes import STRING, Array, is_narrow, of_onnx
from strida.ir.graph import Graph, Node, TensorInfo
from strida.limits import check_fits_in_memory
from strida.proto.schema import AttributeProto, TensorProto

if TYPE_CHECKING:
    import onnx

_ATTRIBUTE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
}
_LIST_FIELDS = {
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}
# Where values lie when they are not raw bytes. The other types are packed in ways that the onnx package undoes.
_VALUE_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_VALUE_FIELDS |= dict.fromkeys(["int32", "int16", "uint16", "int8", "uint8", "bool"], "int32_data")
ALIAS_MARK = " at opset "  # what follows it in a domain's name only tells two of its opsets apart


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _check_text(*names: str | bytes) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r} is not UTF-8 text; the file may be damaged")


def _no_files(location: str) -> bytes:
    raise ModelError(f"there is no file {location!r} to take weights from")


class Decoder:
    """`external` gives the content of a file of weights."""

    def __init__(self, opsets: Mapping[str, int], external: Callable[[str], bytes | mmap] = _no_files) -> None:
        self.opsets, self.external = opsets, external

    def graph(self, proto: onnx.GraphProto) -> Graph:
        initializers = {tensor.name: self.array(tensor) for tensor in proto.initializer}
        initializers |= {sparse.values.name: self.dense(sparse) for sparse in proto.sparse_initializer}
        inputs = [self.info(value.name, value.type) for value in proto.input if value.name not in initializers]
        outputs = [self.info(value.name, value.type) for value in proto.output]
        nodes = []
        for node in map(self.node, proto.node):
            if node.op == "Constant" and not node.domain and len(node.outputs) == 1 and "value" in node.attributes:
                if not isinstance(node.attributes["value"], np.ndarray):
                    raise ModelError(f"{node.label}: its value is not a tensor")
                initializers[node.outputs[0]] = node.attributes["value"]  # some exporters store all weights this way
            else:
                nodes.append(node)
        _check_text(proto.name, *initializers)
        return Graph(inputs, outputs, nodes, initializers, proto.name)

    def node(self, proto: onnx.NodeProto) -> Node:
        domain = domain_of(proto.domain)
        attributes = {attribute.name: self.attribute(attribute) for attribute in proto.attribute}
        _check_text(proto.op_type, domain, proto.name, *proto.input, *proto.output, *attributes)
        opset, domain = self.opsets.get(domain, 1), domain.partition(ALIAS_MARK)[0]
        return Node(proto.op_type, list(proto.input), list(proto.output), attributes, proto.name, domain, opset)

    def attribute(self, proto: AttributeProto) -> Any:
        if proto.type in _LIST_FIELDS:
            return [self._plain(item) for item in getattr(proto, _LIST_FIELDS[proto.type])]
        if proto.type not in _ATTRIBUTE_FIELDS:
            raise ModelError(f'the attribute "{proto.name}" has no type')
        return self._plain(getattr(proto, _ATTRIBUTE_FIELDS[proto.type]))

    def _plain(self, value: Any) -> Any:
        match type(value).__name__:
            case "bytes":
                return value.decode(errors="surrogateescape")
            case "TensorProto":
                return self.array(value)
            case "SparseTensorProto":
                return self.dense(value)
            case "GraphProto":
                return self.graph(value)
            case "TypeProto":
                return self.info("", value)
        return value

    def info(self, name: str, proto: onnx.TypeProto) -> TensorInfo:
        _check_text(name, *(dim.dim_param for dim in proto.tensor_type.shape.dim))
        match proto.WhichOneof("value"):
            case None:
                return TensorInfo(name)
            case "sequence_type":
                inner = self.info(name, proto.sequence_type.elem_type)
                return replace(inner, kind="map sequence" if inner.kind == "map" else "sequence")
            case "map_type":
                dtype = self.info(name, proto.map_type.value_type).dtype
                return TensorInfo(name, dtype, kind="map", key_dtype=of_onnx(proto.map_type.key_type))
            case "optional_type":
                inner = self.info(name, proto.optional_type.elem_type)
                return replace(inner, kind="optional sequence" if inner.kind == "sequence" else "optional tensor")
            case "tensor_type":
                tensor = proto.tensor_type
                shape = tuple(_size(dim, f"{name}_{axis}") for axis, dim in enumerate(tensor.shape.dim))
                dtype = of_onnx(tensor.elem_type) if tensor.elem_type else None
                return TensorInfo(name, dtype, shape if tensor.HasField("shape") else None)
            case other:
                raise UnsupportedError(f'"{name}" has a {other}; Strida takes tensors, sequences, maps and optionals')

    def array(self, proto: TensorProto) -> Array:
        dtype = of_onnx(proto.data_type)
        if any(size < 0 for size in proto.dims):
            raise ModelError(f'the weight "{proto.name}" has the shape {list(proto.dims)}')
        try:
            if proto.data_location != TensorProto.EXTERNAL:
                return _inline_array(proto)
            data = self._external_bytes(proto)
            if not is_narrow(dtype):
                return np.frombuffer(data, dtype).reshape(proto.dims)
            return _inline_array(TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=bytes(data)))
        except (ValueError, OverflowError) as error:
            raise ModelError(f'the weight "{proto.name}" does not hold {list(proto.dims)} values: {error}') from error

    def _external_bytes(self, proto: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in proto.external_data}
        content, needed = self.external(entries.get("location", "")), _raw_size(proto)
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or needed
        if offset < 0 or length < needed or offset + needed > len(content):
            raise ValueError(f"they take {needed} bytes, and it has {length} from {offset} in a file of {len(content)}")
        return memoryview(content)[offset : offset + needed]

    def dense(self, proto: onnx.SparseTensorProto) -> Array:
        name, shape = proto.values.name, tuple(proto.dims)
        values, indices = self.array(proto.values), self.array(proto.indices)
        check_fits_in_memory(name, shape, values.dtype)
        bounds = math.prod(shape) if indices.ndim == 1 else shape  # one flat index for each value, or one for each axis
        if len(indices) != values.size or (indices < 0).any() or (indices >= bounds).any():
            raise ModelError(f'the indices of the sparse weight "{name}" do not fit its values and {list(shape)}')
        array = np.full(shape, "", STRING) if values.dtype == STRING else np.zeros(shape, values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return array


def _raw_size(proto: TensorProto) -> int:
    """The bytes that a tensor takes in a file. Narrow types are packed, and the first digit of a name is its bits."""
    dtype = of_onnx(proto.data_type)
    bits = int(re.findall(r"\d", dtype.name)[0]) if is_narrow(dtype) else 8 * dtype.itemsize
    return (math.prod(proto.dims) * bits + 7) // 8


def _inline_array(proto: TensorProto) -> Array:
    dtype = of_onnx(proto.data_type)
    if proto.HasField("raw_data") and dtype != STRING and not is_narrow(dtype):
        return np.frombuffer(proto.raw_data, dtype).reshape(proto.dims)
    if dtype.name in _VALUE_FIELDS:
        return np.array(getattr(proto, _VALUE_FIELDS[dtype.name])).astype(dtype).reshape(proto.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(proto)


def _size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> int | str:
    """Exporters mark an open size with a name, with nothing, with "?" or with -1."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param if dim.dim_param not in ("", "?") else fallback
