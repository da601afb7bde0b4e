"""A session's ONNX file, with the changes that its options ask for."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from strida import formats
from strida.errors import ModelError
from strida.formats.files import ModelFile
from strida.formats.onnx.reader import STATE_KEY, serialized
from strida.lazy import lazy
from strida.onnxruntime import errors
from strida.onnxruntime.descriptions import NodeArg, declared_types, inferred_output_types, metadata_of
from strida.onnxruntime.options import SessionOptions
from strida.proto.schema import ModelProto, TensorProto

if TYPE_CHECKING:
    from onnx import TypeProto

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input


class Source:
    """Each change makes another file in memory, so that what is compiled from it has its own entry in the cache."""

    def __init__(self, path_or_bytes: str | os.PathLike[str] | bytes, options: SessionOptions) -> None:
        try:
            self.file = ModelFile.open(path_or_bytes)
        except ModelError as error:
            raise errors.NoSuchFile(*error.args) from error
        if self.file.path is None and (folder := options._entries.get(_FOLDER_KEY)):
            self.file.path = Path(folder, "model.onnx")
        self.file.neighbours |= options._files
        model = self._parsed()
        self.metadata = metadata_of(model)
        if any([_fix_sizes(model, options), self._replace_weights(model, options), _drop_state(model)]):
            self.file.data = serialized(model)
        graph, types = model.graph, declared_types(model.graph.input)
        weights = {tensor.name for tensor in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        listed = [NodeArg(name, types.__getitem__) for name in types]
        self.inputs = [arg for arg in listed if arg.name not in weights]
        self.defaults = [arg for arg in listed if arg.name in weights and model.ir_version >= _FIRST_IR_WITH_DEFAULTS]
        self.outputs = [NodeArg(value.name, lambda name: self._output_types[name]) for value in graph.output]

    def with_inputs(self, initializers: Collection[str], of_any_shape: Collection[str]) -> ModelFile:
        """The model in which those initializers are fed, and those inputs have no declared shape."""
        model = self._parsed()
        for value in model.graph.input:
            if value.name in of_any_shape:
                value.type.tensor_type.ClearField("shape")
        for place in reversed(range(len(model.graph.initializer))):
            if model.graph.initializer[place].name in initializers:
                del model.graph.initializer[place]
        return replace(self.file, data=serialized(model), neighbours=dict(self.file.neighbours))

    @lazy
    def _output_types(self) -> dict[str, TypeProto]:
        return inferred_output_types(self._parsed())

    def _parsed(self) -> ModelProto:
        model = ModelProto()
        try:
            model.ParseFromString(memoryview(self.file.data))
        except DecodeError:
            model.Clear()
        if not model.HasField("graph"):
            try:
                formats.read(self.file)
            except ModelError as error:  # which says what the file is instead
                raise errors.InvalidProtobuf(*error.args) from error
            raise errors.InvalidProtobuf(f"{self.file.name} is not an ONNX model; open it with strida.load")
        return model

    def _replace_weights(self, model: ModelProto, options: SessionOptions) -> bool:
        """Each new value stands in for a file of weights, as the model itself can hold only 2 GB."""
        replaced = [tensor for tensor in model.graph.initializer if tensor.name in options._initializers]
        for tensor in replaced:
            value, location = options._initializers[tensor.name], f"#{tensor.name}"
            if (value.element_type(), value.shape()) != (tensor.data_type, list(tensor.dims)):
                raise errors.InvalidArgument(f"the new {tensor.name!r} differs from the model's in type or shape")
            stub = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            stub.data_location = TensorProto.EXTERNAL
            stub.external_data.add(key="location", value=location)
            tensor.CopyFrom(stub)
            self.file.neighbours[location] = value.numpy().tobytes()
        return bool(replaced)


def _fix_sizes(model: ModelProto, options: SessionOptions) -> bool:
    changed = False
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            size = options._sizes_by_name.get(dim.dim_param, options._sizes_by_denotation.get(dim.denotation.lower()))
            if size is not None:
                if dim.HasField("dim_value") and dim.dim_value not in (size, -1):
                    raise errors.InvalidArgument(f"a size of {value.name!r} is {dim.dim_value}, and cannot be {size}")
                dim.dim_value, changed = size, True
    return changed


def _drop_state(model: ModelProto) -> bool:
    """To onnxruntime, the state of a model that Strida saved is constant, and its new values are further outputs."""
    places = [place for place, entry in enumerate(model.metadata_props) if entry.key.startswith(STATE_KEY)]
    for place in reversed(places):
        del model.metadata_props[place]
    return bool(places)
