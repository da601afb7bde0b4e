"""Turns a whole .mnn file into the model graph: its inputs, outputs, state and names."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from strida.errors import InputError, ModelError, UnsupportedError
from strida.formats.files import ModelFile
from strida.formats.mnn import (  # noqa: F401
    control,
    convolution,
    detection,
    elementwise,
    indexing,
    layers,
    movement,
    pooling,
    raster,
    recurrent,
    regions,
    resampling,
    tensor_arrays,
)
from strida.formats.mnn.emitter import Emitter, declared
from strida.formats.mnn.quantization import dequantized_input, with_grid
from strida.formats.mnn.records import Record, item
from strida.formats.mnn.registry import TRANSLATORS, operator_name
from strida.formats.mnn.schema import Layout
from strida.formats.mnn.scope import GraphScope, Model
from strida.formats.mnn.translation import translate
from strida.formats.mnn.values import TensorArray, Value
from strida.formats.mnn.weights import runtime_dtype
from strida.ir.graph import SIZE_HINTS_KEY, Graph, TensorInfo
from strida.ir.graph_builder import GraphBuilder, Names
from strida.ir.prune import pruned

# MNN's names. Importing the modules above has filled the table.
SUPPORTED_OPERATORS = frozenset(TRANSLATORS) | {"Input"}

_STATIC_USAGE = 2
_MOST_PICTURE_CHANNELS = 4


def read(file: ModelFile, shapes: Mapping[str, Sequence[int | str]]) -> Graph:
    net = Record.root("Net", file.data)
    _check_operators(file, net)
    model = Model(file, {graph.name: graph for graph in net.subgraphs}, net.usage == _STATIC_USAGE)
    scope = GraphScope(model, net.tensorName, net.oplists, net.extraTensorDescribe)
    g = Emitter(GraphBuilder(names=Names(scope.names)))
    graph = g.builder.graph
    graph.metadata = _metadata(net)
    sources = _declare_inputs(g, scope, shapes)
    translate(g, scope)

    outputs = _output_indices(net, scope)
    # An input or a parameter keeps its name even if an operator later writes to its tensor.
    naming = _Naming(g, scope)
    for index, value in (sources | scope.trainable).items():
        naming.give(index, value)
    names = {index: naming.give(index, scope.value(index)) for index in dict.fromkeys([*outputs, *scope.values])}
    graph.outputs = [_info(names[index], scope.value(index)) for index in outputs]
    graph.state = {naming.give(index, value): names[index] for index, value in scope.trainable.items()}
    graph.state = {name: new for name, new in graph.state.items() if name != new}
    naming.apply()
    graph.inputs, graph.outputs = ([with_grid(graph, info) for info in end] for end in (graph.inputs, graph.outputs))
    return pruned(graph, names.values())  # drops what constant folding has left unread


def _check_operators(file: ModelFile, net: Record) -> None:
    ops = net.oplists + [op for graph in net.subgraphs for op in graph.nodes]
    ops += [command.op for op in ops if op.main.kind == "LoopParam" for command in op.main.commands]
    if missing := sorted({operator_name(op) for op in ops} - SUPPORTED_OPERATORS):
        raise UnsupportedError(f"{file.name} needs MNN operators that Strida lacks: {', '.join(missing)}")


def _metadata(net: Record) -> dict[str, str]:
    nested = net.extraInfo.buffer.tobytes()
    return {entry.key: entry.s for entry in Record.root("Extra", nested).attr} if nested else {}


def _declare_inputs(g: Emitter, scope: GraphScope, shapes: Mapping[str, Sequence[int | str]]) -> dict[int, Value]:
    inputs, hints = {}, dict[str, int]()
    for op in scope.ops:
        if operator_name(op) != "Input":
            continue
        if op.main.kind != "Input" or len(op.outputIndexes) != 1:
            raise ModelError(f'the input "{op.name}" has no type, or no tensor')
        index, layout, dims = int(op.outputIndexes[0]), Layout(op.main.dformat), op.main.dims.tolist()
        name = item(scope.names, index, "tensor")
        opened = set() if scope.model.is_static else _resizable_axes(dims, layout)
        shape = tuple(f"{name}_{axis}" if size <= 0 or axis in opened else size for axis, size in enumerate(dims))
        # The caller reports a wrong name or rank. An input without sizes may be a scalar, or of unknown rank.
        if name in shapes and len(dims) in (0, len(shapes[name])):
            shape = tuple(shapes[name])
            if scope.model.is_static and list(shape) != dims:
                raise InputError(f'"{name}" is fixed at {dims}, as the model was converted with --saveStaticModel')
        hints |= {new: old for new, old in zip(shape, dims, strict=False) if isinstance(new, str) and old > 0}
        value = inputs[index] = Value(g.builder.names.fresh("input"), runtime_dtype(op.main.dtype), shape, layout)
        g.builder.graph.inputs.append(_info(value.name, value))
        scope.values[index] = dequantized_input(g, value, scope.described(index).quantInfo)
    if hints:
        g.builder.graph.metadata[SIZE_HINTS_KEY] = json.dumps(hints)
    return inputs


def _resizable_axes(dims: list[int], layout: Layout) -> set[int]:
    """MNN takes an input's sizes as hints, and writes an open batch as 1. These are the ones that people change."""
    channel_axis = 3 if layout == Layout.NHWC else 1
    if len(dims) == 4 and 0 < dims[channel_axis] <= _MOST_PICTURE_CHANNELS:
        return {0, 1, 2, 3} - {channel_axis}
    return {0} if dims[:1] == [1] else set()


def _output_indices(net: Record, scope: GraphScope) -> list[int]:
    if not net.outputName:
        consumed = {index for op in scope.ops for index in op.inputIndexes.tolist()}
        consumed |= set(scope.trainable) | {index for index, x in scope.values.items() if isinstance(x, TensorArray)}
        return sorted(set(scope.values) - consumed)
    indices = {scope.names[index]: index for index in scope.values}
    if missing := [name for name in net.outputName if name not in indices]:
        raise ModelError(f'nothing in {scope.model.file.name} makes its output "{missing[0]}"')
    return [indices[name] for name in dict.fromkeys(net.outputName)]


def _info(name: str, value: Value) -> TensorInfo:
    if value.shape is None:
        return declared(name, value)
    shape = tuple(f"{name}_{axis}" if size is None else size for axis, size in enumerate(value.shape))
    return declared(name, value, shape)


class _Naming:
    """Replaces generated names by those of the file, so that people can ask for any of its tensors."""

    def __init__(self, g: Emitter, scope: GraphScope) -> None:
        self._builder, self._file_names = g.builder, scope.names
        self._unused = set(scope.names) - {""}
        self._given: dict[tuple[int, str], str] = {}
        self._new: dict[str, str] = {}

    def give(self, index: int, value: Value) -> str:
        if (index, value.name) not in self._given:
            wanted = self._file_names[index]
            name = wanted if wanted in self._unused else self._builder.names.fresh(wanted)
            self._unused.discard(wanted)
            # An operator that changes nothing leaves two tensors of the file with one value.
            self._new[self._builder.node("Identity", value.name) if value.name in self._new else value.name] = name
            self._given[index, value.name] = name
        return self._given[index, value.name]

    def apply(self) -> None:
        new = self._new
        for graph in self._builder.graph.walk():
            graph.inputs = [replace(info, name=new.get(info.name, info.name)) for info in graph.inputs]
            graph.initializers = {new.get(name, name): array for name, array in graph.initializers.items()}
            for node in graph.nodes:
                node.inputs = [new.get(name, name) for name in node.inputs]
                node.outputs = [new.get(name, name) for name in node.outputs]
