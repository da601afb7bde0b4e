"""Walks the operators of the main graph or of a subgraph, and hands each to its translator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from strida.errors import LimitError, ModelError, StridaError
from strida.formats.files import ModelFile
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.inference import Value
from strida.formats.mnn.quantization import rounded
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import TRANSLATORS, Op, item, operator_name
from strida.formats.mnn.schema import Layout
from strida.limits import MAX_NESTING

# A subgraph is translated once for each use, so a small file could otherwise ask for exponential work.
_MOST_NESTED_OPS = 200_000
_SIZED_BY_DATA = {"NonMaxSuppressionV2", "DetectionOutput"}  # a static model lists the most that they can give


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

    def call(self, g: Emitter, name: str, arguments: Mapping[int, Value]) -> GraphScope:
        """Translates a subgraph into `g`, with its input tensors bound to `arguments`."""
        graph = self.subgraph(name)
        if name in self.callers:
            raise ModelError(f'the subgraph "{name}" contains itself')
        self.model.nested_ops += 1 + len(graph.nodes)
        if len(self.callers) >= MAX_NESTING or self.model.nested_ops > _MOST_NESTED_OPS:
            raise LimitError(f"subgraphs may nest {MAX_NESTING} deep and expand to {_MOST_NESTED_OPS} operators")
        inner = GraphScope(self.model, graph.tensors, graph.nodes, graph.extraTensorDescribe, (*self.callers, name))
        inner.values |= arguments
        inner.translate(g)
        return inner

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

    def translate(self, g: Emitter) -> None:
        for record in self.ops:
            name = operator_name(record)
            if name == "Input":  # bound by the caller
                continue
            try:
                inputs = [self.value(index) for index in record.inputIndexes.tolist()]
                self._store(g, record, self.apply(g, record, inputs))
            except StridaError as error:
                raise type(error)(f'{name} "{record.name}": {error}') from error
            except (IndexError, ValueError, ZeroDivisionError) as error:
                raise ModelError(f'{name} "{record.name}" has invalid inputs or parameters: {error}') from error

    def apply(self, g: Emitter, record: Record, inputs: list[Value]) -> Sequence[Value]:
        name = operator_name(record)
        translator, table = TRANSLATORS[name]
        params = record.main if record.main.kind == table else Record(table)
        results = translator(g, Op(name, record, params, inputs, self))
        return [results] if isinstance(results, Value) else results

    def _store(self, g: Emitter, record: Record, results: Sequence[Value]) -> None:
        outputs = record.outputIndexes.tolist()
        if len(outputs) > len(results):
            raise ModelError(f"it lists {len(outputs)} outputs, but makes {len(results)}")
        for index, value in zip(outputs, results, strict=False):
            item(self.names, index, "tensor")
            description = self.described(index)
            if self.model.is_static and description.blob and operator_name(record) not in _SIZED_BY_DATA:
                # Static models drop reshapes, and rely on the shape that they list for each tensor.
                value = g.reshape(value, description.blob.dims.tolist())
                value = replace(value, layout=Layout(description.blob.dataFormat))
            self.values[index] = rounded(g, value, description.quantInfo)
