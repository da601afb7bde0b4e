"""Reads the flatbuffer. Circle's schema extends TFLite's, so its accessors serve both but for the noted places."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from circle_schema.v0_10.circle.BuiltinOperator import BuiltinOperator

from strida.errors import ModelError
from strida.formats.files import Bytes
from strida.formats.tflite import weights
from strida.formats.tflite.model import Model, Operator, Quantization, Signature, Subgraph, Tensor
from strida.formats.tflite.schema import NoOptions, enum_names, generated, newer_vector, tables, vector, view_as
from strida.ir.dtypes import FLOAT32, Array, named

T = TypeVar("T")


_OPERATORS = enum_names("BuiltinOperator")
_OPTIONS, _NEWER_OPTIONS = enum_names("BuiltinOptions"), enum_names("BuiltinOptions2")
_CIRCLE_TYPES = enum_names("TensorType")
_TFLITE_TYPES = {number: name for number, name in _CIRCLE_TYPES.items() if number >= 0} | {
    18: "BFLOAT16",
    19: "INT2",
    20: "UINT4",
    21: "FLOAT8_E4M3FN",
    22: "FLOAT8_E5M2",
}
_PLAIN_TYPES = "BOOL BFLOAT16 FLOAT16 FLOAT32 FLOAT64 INT4 INT8 INT16 INT32 INT64 UINT4 UINT8 UINT16 UINT32 UINT64"
_DTYPE_NAMES = {name: name.lower() for name in _PLAIN_TYPES.split()} | {
    "COMPLEX64": "float32",
    "COMPLEX128": "float64",
    "GGML_Q4_0": "int4",
    "GGML_Q8_0": "int8",
    "INT2": "int4",
    "RESOURCE": "int32",
    "STRING": "object",
    "VARIANT": "float32",
}
_CALLEE_FIELDS = {
    "CALL_ONCE": ["InitSubgraphIndex"],
    "IF": ["ThenSubgraphIndex", "ElseSubgraphIndex"],
    "STABLEHLO_COMPOSITE": ["DecompositionSubgraphIndex"],
    "WHILE": ["CondSubgraphIndex", "BodySubgraphIndex"],
}
_TENSOR_SLOT_10 = 24  # its place in the vtable; a compression type in Circle, an external buffer in TFLite
_BLOCK_SHAPE_SLOT = 3


def parse(data: Bytes) -> Model:
    return _Parser(data).model()


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _item(items: Sequence[T], index: int, kind: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the model refers to {kind} {index}, but has only {len(items)}")
    return items[index]


def _operator_name(code: Any) -> str:
    # Old files have only the byte-sized field. The larger of the two would be wrong for Circle's negative codes.
    number = code.BuiltinCode() or code.DeprecatedBuiltinCode()
    if number == BuiltinOperator.CUSTOM:
        name = _text(code.CustomCode())
        return f"custom {name}" if name in _OPERATORS.values() else name
    return _OPERATORS.get(number, f"builtin operator {number}")


def _builtin_options(operator: Any) -> Any:
    name, table = _OPTIONS.get(operator.BuiltinOptionsType()), operator.BuiltinOptions()
    if table is None:
        name, table = _NEWER_OPTIONS.get(operator.BuiltinOptions2Type()), operator.BuiltinOptions2()
    if table is None or name is None or name == "NONE":
        return NoOptions()
    return view_as(name, table)


class _Parser:
    def __init__(self, data: Bytes) -> None:
        self.data, self.root = data, generated("Model").GetRootAs(data, 0)
        self.is_circle = data[4:8] == b"CIR0"
        self.buffers = tables(self.root, "Buffers")
        self.operator_names = [_operator_name(code) for code in tables(self.root, "OperatorCodes")]

    def model(self) -> Model:
        subgraphs = [self.subgraph(table) for table in tables(self.root, "Subgraphs")]
        if not subgraphs:
            raise ModelError("the model has no subgraph")
        signatures = {}
        for table in tables(self.root, "SignatureDefs"):
            tensors = _item(subgraphs, table.SubgraphIndex(), "subgraph").tensors
            inputs, outputs = (
                {_text(entry.Name()): _item(tensors, entry.TensorIndex(), "tensor") for entry in tables(table, side)}
                for side in ("Inputs", "Outputs")
            )
            signatures[_text(table.SignatureKey())] = Signature(table.SubgraphIndex(), inputs, outputs)
        return Model(subgraphs, signatures, self.metadata())

    def metadata(self) -> bytes:
        with contextlib.suppress(ModelError, ValueError, TypeError, struct.error):  # the model runs without it
            for table in tables(self.root, "Metadata"):
                if table.Name() == b"TFLITE_METADATA":
                    return self.buffer(table.Buffer()).tobytes()
        return b""

    def subgraph(self, table: Any) -> Subgraph:
        entries = tables(table, "Tensors")
        tensors = [self.tensor(entry) for entry in entries]
        if not any(tensor.has_rank for tensor in tensors):  # written before the field existed
            for tensor in tensors:
                tensor.has_rank = True
        inputs, outputs = (
            [_item(tensors, index, "tensor") for index in vector(table, side).tolist()]
            for side in ("Inputs", "Outputs")
        )
        operators = [self.operator(entry, tensors) for entry in tables(table, "Operators")]
        computed = {*inputs, *(tensor for operator in operators for tensor in operator.outputs)}
        for tensor, entry in zip(tensors, entries, strict=True):
            if tensor not in computed and not tensor.unsupported:
                raw = self.buffer(entry.Buffer())
                if raw.size or 0 in tensor.default_shape or entry.Sparsity():
                    weights.fill(tensor, raw, entry.Sparsity())
        # Last, because the scales of blocks are constant tensors themselves.
        for tensor, entry in zip(tensors, entries, strict=True):
            if (parameters := entry.Quantization()) and "int" in tensor.dtype.name and not tensor.quantization:
                tensor.quantization = self.quantization(tensor, parameters, tensors)
        return Subgraph(_text(table.Name()), tensors, inputs, outputs, operators)

    def tensor(self, table: Any) -> Tensor:
        name, sizes = _text(table.Name()), tuple(vector(table, "Shape").tolist())
        shape = tuple(None if size < 0 else size for size in vector(table, "ShapeSignature").tolist() or sizes)
        default_shape = tuple(1 if size < 0 else size for size in sizes)
        type_name = (_CIRCLE_TYPES if self.is_circle else _TFLITE_TYPES).get(table.Type(), f"type {table.Type()}")
        dtype = named(_DTYPE_NAMES.get(type_name, "uint8"))
        tensor = Tensor(name, type_name, dtype, shape, default_shape, table.HasRank(), is_variable=table.IsVariable())
        if type_name not in _DTYPE_NAMES:
            tensor.unsupported = f"{type_name} tensors"
        elif self.is_circle and table.CompressionType():
            tensor.unsupported = "compressed weights"
        elif not self.is_circle and table._tab.Offset(_TENSOR_SLOT_10):
            tensor.unsupported = "weights in external buffers"
        return tensor

    def buffer(self, index: int) -> Array:
        if index == 0 and not self.buffers:
            return np.zeros(0, np.uint8)
        table = _item(self.buffers, index, "buffer")
        return self.appended(table.Offset(), table.Size()) if table.Offset() > 1 else vector(table, "Data")

    def appended(self, offset: int, size: int) -> Array:
        """A flatbuffer ends at 2 GB, so large models keep their data after it."""
        if offset + size > len(self.data):
            raise ModelError(f"the model is truncated: it has {len(self.data)} bytes and needs {offset + size}")
        return np.frombuffer(self.data, np.uint8, size, offset)

    def quantization(self, tensor: Tensor, table: Any, tensors: list[Tensor]) -> Quantization | None:
        if table.DetailsType() == (3 if self.is_circle else 2):  # the schemas number this union differently
            return _blockwise(tensor, table.Details(), tensors)
        if table.DetailsType():
            tensor.unsupported = "a custom kind of quantisation"
            return None
        scale, offsets = vector(table, "Scale"), vector(table, "ZeroPoint")
        if not scale.any():
            return None
        zero_point = np.broadcast_to(offsets if offsets.size else 0, scale.shape).astype(tensor.dtype)
        if offsets.size and (zero_point.astype(np.int64) != offsets).any():
            raise ModelError(f'the zero point of "{tensor.name}" is outside the range of {tensor.dtype}')
        if scale.size == 1:
            return Quantization(scale.reshape(()), zero_point.reshape(()))
        axis = table.QuantizedDimension() if tensor.rank > 1 else 0  # old biases repeat the axis of their weights
        if not 0 <= axis < tensor.rank or tensor.shape[axis] != scale.size:
            raise ModelError(f'"{tensor.name}" has {scale.size} scales for axis {axis} of {list(tensor.shape)}')
        return Quantization(scale, zero_point, axis)

    def operator(self, table: Any, tensors: list[Tensor]) -> Operator:
        name = _item(self.operator_names, table.OpcodeIndex(), "operator code")
        inputs = [None if i == -1 else _item(tensors, i, "tensor") for i in vector(table, "Inputs").tolist()]
        outputs = [_item(tensors, i, "tensor") for i in vector(table, "Outputs").tolist()]
        options: Any
        if hasattr(BuiltinOperator, name):
            options = _builtin_options(table)
        elif table.LargeCustomOptionsOffset() > 1:
            options = self.appended(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()).tobytes()
        else:
            options = vector(table, "CustomOptions").tobytes()
        callees = [getattr(options, field)() for field in _CALLEE_FIELDS.get(name, [])]
        for callee in callees:
            _item(range(self.root.SubgraphsLength()), callee, "subgraph")
        intermediates = [_item(tensors, i, "tensor") for i in vector(table, "Intermediates").tolist()]
        return Operator(name, inputs, outputs, options, callees, intermediates)


def _blockwise(tensor: Tensor, details: Any, tensors: list[Tensor]) -> Quantization:
    table = view_as("BlockwiseQuantization", details)
    sizes = tensor.default_shape
    blocks = newer_vector(table, _BLOCK_SHAPE_SLOT, "<i4").tolist() or [1] * (len(sizes) - 1) + [table.BlockSize()]
    if len(blocks) != len(sizes) or min(blocks) < 1:
        raise ModelError(f'"{tensor.name}" has blocks of {blocks}, which do not fit {list(sizes)}')
    shape = [-(-size // block) for size, block in zip(sizes, blocks, strict=True)]
    scale = _item(tensors, table.Scales(), "tensor").data
    zero_point = np.zeros(shape) if table.ZeroPoints() < 0 else _item(tensors, table.ZeroPoints(), "tensor").data
    if scale is None or zero_point is None:
        raise ModelError(f'the block scales and zero points of "{tensor.name}" are not constants')
    scale, zero_point = scale.astype(FLOAT32).reshape(shape), zero_point.astype(tensor.dtype).reshape(shape)
    for axis, block in enumerate(blocks[:-1]):  # ONNX has blocks along one axis only, so the others are written out
        if block > 1:
            tensor.check_fits_in_memory()
            owners = np.arange(sizes[axis]) // block
            scale, zero_point = scale.take(owners, axis), zero_point.take(owners, axis)
    return Quantization(scale, zero_point, len(sizes) - 1, blocks[-1])
