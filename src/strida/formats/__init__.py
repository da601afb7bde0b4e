"""Model files become the model graph. Each reader is imported only when a file needs it."""

from strida.formats.files import ModelFile
from strida.ir.graph import Graph


def read(file: ModelFile) -> Graph:
    from strida.formats import onnx_reader

    return onnx_reader.read(file)
