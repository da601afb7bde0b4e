"""The part of `onnxruntime.transformers.io_binding_helper` that libraries use to read a session's types."""

from __future__ import annotations

import importlib
from typing import Any

from strida.ir.dtypes import of_onnx
from strida.proto.schema import TensorProto

__all__ = ["TypeHelper"]


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return int(TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper()))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return of_onnx(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), of_onnx(TypeHelper.ort_type_to_onnx_type(ort_type)).name)
