"""Model files become the model graph. Each reader is imported only when a file needs it."""

import re
from collections.abc import Mapping, Sequence

from strida.errors import InputError, LimitError, ModelError, StridaError
from strida.formats.files import ModelFile, Recipe
from strida.ir.graph import Graph

_EXPORT = "export the model to ONNX first"
_DOWNLOAD = "download the model file itself, from the page's raw or download link"
_ZIP = rb"PK\x03\x04"
_PT2 = _ZIP + rb".{26}[^/]*/(data/(weights|constants|aotinductor)/|models/\w+\.json|archive_format)"
_EXPORT_PROGRAM = "export the module with torch.export.save, or with torch.onnx.export"
# Files that are often taken for models: how each begins, and what to tell the user.
_NOT_MODELS = {
    rb"\Z": "empty; the download or export that made it may have failed",
    rb"version https://git-lfs": "a Git LFS pointer, not the model; fetch the real file with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml)": f"an HTML or XML page; {_DOWNLOAD}",
    _ZIP + rb".{26}[^/]*/data\.pkl": f"a PyTorch checkpoint or TorchScript file; {_EXPORT_PROGRAM}",
    rb"\x80[\x02-\x05][^\0]": f"a pickle, such as a PyTorch checkpoint; {_EXPORT_PROGRAM}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which holds weights but no graph; {_EXPORT}",
    rb"GGUF": "a GGUF file, which holds a language model; open it with strida.llm.load",
    rb"\x89HDF\r\n": "an HDF5 file, such as a Keras model; convert it to TFLite or ONNX first",
    rb"\x93NUMPY": "a NumPy array, not a model",
    rb".{4}ORTM": "in onnxruntime's own .ort format; use the .onnx file that it was made from",
    rb".{4}ET\d\d": f"an ExecuTorch program; {_EXPORT}",
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]": "an archive; unpack the model from it first",
    rb'\s*\{\s*"[ -~]*":': "JSON text, such as a configuration or a server's error message, not a model",
}


def read(
    file: ModelFile, signature: str | None = None, shapes: Mapping[str, Sequence[int | str]] | None = None
) -> Graph:
    """Recognises the format by the content, whatever the file is called. `signature` names a TFLite entry point.

    `shapes` are those that the caller will declare for some inputs, so a translation must not rely on the file's.
    """
    if isinstance(file, Recipe):
        return file.build()
    try:
        return _read(file, signature, shapes)
    except (StridaError, ImportError):
        raise
    except MemoryError as error:
        raise LimitError(f"{file.name} declares more data than fits in memory; it may be damaged") from error
    except Exception as error:  # wrong offsets and sizes make struct, NumPy and zipfile raise errors of every kind
        raise ModelError(
            f"{file.name} cannot be read ({type(error).__name__}: {error}). It is truncated or damaged, or else, "
            "if other programs open it, this is a bug in Strida"
        ) from error


def _read(file: ModelFile, signature: str | None, shapes: Mapping[str, Sequence[int | str]] | None) -> Graph:
    head, is_folder = file.data[:1024], file.path is not None and file.path.is_dir()
    if head[4:8] in (b"TFL3", b"CIR0"):
        from strida.formats import tflite

        return tflite.read(file, signature, shapes)
    if re.match(_PT2, head, re.DOTALL) and signature is None:
        from strida.formats import torch

        return torch.read(file, shapes)
    for start, what in _NOT_MODELS.items():
        if not is_folder and re.match(start, head, re.DOTALL):
            raise ModelError(f"{file.name} is {what}")
    if is_folder or re.match(_ZIP, head):
        from strida.formats import nnpackage

        return nnpackage.read(file, signature, shapes)
    if signature is not None:
        raise InputError(f"{file.name} has no signatures; only TFLite and Circle models do")
    from strida.formats import mnn

    if mnn.recognises(file.data):
        return mnn.read(file, shapes)
    from strida.formats.onnx import reader as onnx_reader

    return onnx_reader.read(file)
