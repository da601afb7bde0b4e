"""Translates a graph of Dynamo's, and notes how PyTorch's arguments and results map to the model's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import get_static_address_type
from torch.fx.experimental.symbolic_shapes import statically_known_true

from strida.errors import UnsupportedError
from strida.formats.torch.aliasing import Cell
from strida.formats.torch.aten import AtenGraph, Variable
from strida.formats.torch.emitter import Value, info_of
from strida.formats.torch.translation import Translator
from strida.ir.graph import Graph
from strida.ir.prune import pruned


class Port(NamedTuple):
    """An input or output of the model. Its axes come in the order of the tensor's memory, so that none is copied."""

    name: str
    order: tuple[int, ...] | None  # PyTorch's axes, from the outermost on; None if that is how they are
    device: torch.device | None  # None for a number
    is_complex: bool  # the model has a last axis for the two parts


class Alias(NamedTuple):
    """A result that is a view of an argument or of another result. Its geometry is in formulas of the open sizes."""

    of_argument: bool
    position: int
    geometry: tuple[list[Any], list[Any], Any]  # sizes, strides, and the offset from that tensor's


@dataclass
class Signature:
    inputs: dict[int, Port] = field(default_factory=dict)  # by the argument's position
    weights: list[int] = field(default_factory=list)  # those among them that are expected to stay as they are
    updates: dict[int, Port] = field(default_factory=dict)  # the new values of arguments
    results: list[Any] = field(default_factory=list)  # ports, aliases and plain values
    symbols: dict[Any, int] = field(default_factory=dict)  # the argument that gives each open size
    uses_cuda: bool = False


def translated(aten: AtenGraph, examples: Sequence[Any]) -> tuple[Graph, Signature]:
    """The weights are still inputs of the graph."""
    g, signature = Translator(), Signature()
    variables = {position: x for position, x in enumerate(aten.inputs) if x}
    values = {n: _input(g, x, n, signature) for n, x in variables.items() if x.formula is None}
    axes = {size: (x, axis) for x in values.values() for axis, size in enumerate(x.shape)}
    numbers: dict[int, Any] = {}
    for position, x in variables.items():
        if x.formula is not None:
            signature.symbols[x.fake.node.expr] = position
            tensor, axis = axes.get(x.formula, (None, 0))
            numbers[position] = tensor.size(axis) if tensor else _input(g, x, position, signature)
    cells = [Cell((values | numbers).get(position)) for position in range(len(aten.inputs))]
    results = g.run(aten, cells)
    g.check_complete()

    for position in (n for n in values if cells[n].version):
        _check_alone(position, examples)
        signature.updates[position] = _output(g, cells[position].read(), variables[position])
    _add_results(g, aten, results, signature)
    graph = pruned(g.builder.graph)
    read = graph.read()
    graph.inputs = [info for info in graph.inputs if info.name in read]
    signature.inputs = {position: port for position, port in signature.inputs.items() if port.name in read}
    signature.weights = [
        n for n in signature.inputs if n not in signature.updates and _is_weight(examples[n], variables[n])
    ]
    tensors = [x.fake for x in (*aten.inputs, *aten.outputs) if isinstance(x, Variable) and x.formula is None]
    signature.uses_cuda = any(x.is_cuda for x in tensors)
    return graph, signature


def _is_weight(example: Any, x: Variable) -> bool:
    is_static = isinstance(example, torch.nn.Parameter) or get_static_address_type(example) is not None
    return is_static and x.shape == x.traced_shape


def _check_alone(position: int, examples: Sequence[Any]) -> None:
    changed = examples[position]
    for other in (x for n, x in enumerate(examples) if n != position and isinstance(x, torch.Tensor)):
        if (
            torch._C._is_alias_of(changed, other)
            and _span(changed)[0] < _span(other)[1]
            and _span(other)[0] < _span(changed)[1]
        ):
            raise UnsupportedError("the graph changes a tensor in place that overlaps another of its arguments")


def _span(x: torch.Tensor) -> tuple[int, int]:
    length = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return x.storage_offset() * x.itemsize, (x.storage_offset() + length) * x.itemsize


def _memory_order(x: Variable) -> tuple[int, ...] | None:
    steps = [stride for size, stride in zip(x.traced_shape, x.traced_strides, strict=True) if size > 1]
    if x.dtype.kind == "c" or 0 in steps or steps == sorted(steps, reverse=True):
        return None
    return tuple(sorted(range(len(x.shape)), key=lambda axis: -x.traced_strides[axis]))


def _ordered(x: Variable, order: Sequence[int] | None) -> Variable:
    return replace(x, shape=tuple(x.shape[axis] for axis in order)) if order else x


def _input(g: Translator, x: Variable, position: int, signature: Signature) -> Value:
    value = g.input(_ordered(x, order := _memory_order(x)))
    signature.inputs[position] = Port(
        value.name, order, x.fake.device if x.formula is None else None, x.dtype.kind == "c"
    )
    return replace(value.permute(inverse(order or ())), variable=x)


def _output(g: Translator, value: Any, x: Variable) -> Port:
    order = _memory_order(x)
    name = g.output(g.cast(value, x.dtype).permute(order or ()), g.builder.names.fresh("output"))
    g.builder.graph.outputs.append(info_of(name, _ordered(x, order)))
    return Port(name, order, x.fake.device if x.formula is None else None, x.dtype.kind == "c")


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _add_results(g: Translator, aten: AtenGraph, cells: Sequence[Cell], signature: Signature) -> None:
    """Code after the graph may write to a result, so one that shares memory in PyTorch must do so here too."""
    arguments = {n: x.fake for n, x in enumerate(aten.inputs) if x and x.formula is None}
    tensors = {n: x.fake for n, x in enumerate(aten.outputs) if isinstance(x, Variable) and x.formula is None}
    owners = {x.untyped_storage(): (False, n, x) for n, x in tensors.items() if _fills_memory(x)}
    owners |= {x.untyped_storage(): (True, n, x) for n, x in arguments.items()}
    for position, (x, cell) in enumerate(zip(aten.outputs, cells, strict=True)):
        result = x if not isinstance(x, Variable) else None
        if position in tensors and (owner := owners.get(x.fake.untyped_storage())) and owner[:2] != (False, position):
            result = _alias(x.fake, *owner, signature)
        signature.results.append(_output(g, cell.read(), x) if result is None and x is not None else result)


def _fills_memory(x: torch.Tensor) -> bool:
    is_whole = statically_known_true(x.numel() * x.itemsize == x.untyped_storage().nbytes())
    return bool(is_whole and statically_known_true(x.storage_offset() == 0))


def _alias(
    x: torch.Tensor, of_argument: bool, position: int, owner: torch.Tensor, signature: Signature
) -> Alias | None:
    def formula(size: Any) -> Any:
        return size if isinstance(size, int) else size.node.expr

    sizes, strides = list(map(formula, x.shape)), list(map(formula, x.stride()))
    offset = formula(x.storage_offset() - owner.storage_offset())
    symbols = {symbol for each in (*sizes, *strides, offset) for symbol in getattr(each, "free_symbols", ())}
    is_known = x.dtype == owner.dtype and symbols <= signature.symbols.keys()
    return Alias(of_argument, position, (sizes, strides, offset)) if is_known else None
