"""Walks the operators of the main graph or of a subgraph, and hands each to its translator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from strida.errors import LimitError, ModelError, StridaError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.quantization import rounded
from strida.formats.mnn.records import Record, item
from strida.formats.mnn.registry import TRANSLATORS, Op, operator_name
from strida.formats.mnn.schema import Layout
from strida.formats.mnn.scope import GraphScope
from strida.formats.mnn.values import Value
from strida.limits import MAX_NESTING

# A subgraph is translated once for each use, so a small file could otherwise ask for exponential work.
_MOST_NESTED_OPS = 200_000
_SIZED_BY_DATA = {"NonMaxSuppressionV2", "DetectionOutput"}  # a static model lists the most that they can give


def call(g: Emitter, scope: GraphScope, name: str, arguments: Mapping[int, Value]) -> GraphScope:
    """Translates a subgraph into `g`, with its input tensors bound to `arguments`."""
    graph = scope.subgraph(name)
    if name in scope.callers:
        raise ModelError(f'the subgraph "{name}" contains itself')
    scope.model.nested_ops += 1 + len(graph.nodes)
    if len(scope.callers) >= MAX_NESTING or scope.model.nested_ops > _MOST_NESTED_OPS:
        raise LimitError(f"subgraphs may nest {MAX_NESTING} deep and expand to {_MOST_NESTED_OPS} operators")
    inner = GraphScope(scope.model, graph.tensors, graph.nodes, graph.extraTensorDescribe, (*scope.callers, name))
    inner.values |= arguments
    translate(g, inner)
    return inner


def translate(g: Emitter, scope: GraphScope) -> None:
    for record in scope.ops:
        name = operator_name(record)
        if name == "Input":  # bound by the caller
            continue
        try:
            inputs = [scope.value(index) for index in record.inputIndexes.tolist()]
            _store(g, scope, record, apply(g, scope, record, inputs))
        except StridaError as error:
            raise type(error)(f'{name} "{record.name}": {error}') from error
        except (IndexError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f'{name} "{record.name}" has invalid inputs or parameters: {error}') from error


def apply(g: Emitter, scope: GraphScope, record: Record, inputs: list[Value]) -> Sequence[Value]:
    name = operator_name(record)
    translator, table = TRANSLATORS[name]
    params = record.main if record.main.kind == table else Record(table)
    results = translator(g, Op(name, record, params, inputs, scope))
    return [results] if isinstance(results, Value) else results


def _store(g: Emitter, scope: GraphScope, record: Record, results: Sequence[Value]) -> None:
    outputs = record.outputIndexes.tolist()
    if len(outputs) > len(results):
        raise ModelError(f"it lists {len(outputs)} outputs, but makes {len(results)}")
    for index, value in zip(outputs, results, strict=False):
        item(scope.names, index, "tensor")
        description = scope.described(index)
        if scope.model.is_static and description.blob and operator_name(record) not in _SIZED_BY_DATA:
            # Static models drop reshapes, and rely on the shape that they list for each tensor.
            value = g.reshape(value, description.blob.dims.tolist())
            value = replace(value, layout=Layout(description.blob.dataFormat))
        scope.values[index] = rounded(g, value, description.quantInfo)
