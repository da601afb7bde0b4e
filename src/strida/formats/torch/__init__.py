"""PyTorch's ATen graphs become the model graph. Only `exported`, `fx` and `decomposition` import PyTorch."""

from collections.abc import Mapping, Sequence

from strida.formats.files import ModelFile
from strida.formats.torch.archive import Archive
from strida.formats.torch.interface import graph_of
from strida.ir.graph import Graph


def read(file: ModelFile, shapes: Mapping[str, Sequence[int | str]] | None = None) -> Graph:
    return graph_of(Archive(file).program(), shapes)
