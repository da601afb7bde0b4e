"""The tensors of the main graph or of a subgraph, while it is translated."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from strida.errors import ModelError
from strida.formats.files import ModelFile
from strida.formats.mnn.records import Record, item
from strida.formats.mnn.values import Value


@dataclass
class Model:
    """What all the graphs of one file share."""

    file: ModelFile
    subgraphs: dict[str, Record]
    is_static: bool
    nested_ops: int = 0


class GraphScope:
    """The tensors of one graph of the file, by index."""

    def __init__(
        self,
        model: Model,
        names: list[str],
        ops: list[Record],
        descriptions: list[Record],
        callers: tuple[str, ...] = (),
    ) -> None:
        self.model, self.names, self.ops, self.callers = model, names, ops, callers
        self.values: dict[int, Value] = {}
        self.trainable: dict[int, Value] = {}
        self.writers = Counter(index for op in ops for index in op.outputIndexes.tolist())
        self._descriptions = {entry.index: entry for entry in descriptions}

    def subgraph(self, name: str) -> Record:
        if name not in self.model.subgraphs:
            raise ModelError(f'there is no subgraph "{name}"')
        return self.model.subgraphs[name]

    def described(self, index: int) -> Record:
        return self._descriptions.get(index) or Record("TensorDescribe")

    def value(self, index: int) -> Value:
        name = item(self.names, index, "tensor")
        if index not in self.values:
            raise ModelError(f'the tensor "{name}" is read before anything writes it')
        return self.values[index]

    def named(self, name: str) -> Value:
        if name not in self.names:
            raise ModelError(f'there is no tensor "{name}"')
        return self.value(self.names.index(name))
