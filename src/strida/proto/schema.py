"""ONNX's protobuf messages, without the rest of the onnx package.

Importing the package imports ml_dtypes, which takes longer than compiling a small model. Most files need neither.
"""

from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import TYPE_CHECKING

__all__ = ["AttributeProto", "ModelProto", "TensorProto"]

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto
else:
    _package = Path(find_spec("onnx").origin).parent
    _messages = run_path(str(_package / "onnx_ml_pb2.py"))
    AttributeProto, ModelProto, TensorProto = (_messages[name] for name in __all__)
