"""Makes a model of an exported program: weights become constants, and those that the program changes become state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from strida.errors import InputError
from strida.formats.torch.aliasing import Cell
from strida.formats.torch.aten import Program, Variable
from strida.formats.torch.conditions import checked
from strida.formats.torch.emitter import Value, info_of
from strida.formats.torch.translation import Translator
from strida.ir.graph import Graph, TensorInfo


def graph_of(program: Program, shapes: Mapping[str, Sequence[int | str]] | None = None) -> Graph:
    g = Translator()
    graph, variables = g.builder.graph, [x for x in program.graph.inputs if x]
    inputs = checked(g, {x.name: g.input(x) for x in variables if x.name not in program.weights}, program)
    cells = {name: Cell(x) for name, x in inputs.items()}
    _check_shapes(graph.inputs, shapes or {})
    weights: dict[str, Cell] = {}
    for x in (x for x in variables if x.name in program.weights):
        name, array = program.weights[x.name]
        cells[x.name] = Cell(value := replace(g.constant(array, name=name), variable=x))
        weights[value.name] = cells[x.name]

    results = g.run(program.graph, [cells[x.name] if x else Cell(None) for x in program.graph.inputs])
    g.check_complete()
    values = [cell.read() for cell in results]
    for position, name in program.writes.items():
        cells[name].write(values[position])
    outputs = [x for position, x in enumerate(values) if position not in program.writes and x is not None]
    named = {"output" if len(outputs) == 1 else f"output_{number}": x for number, x in enumerate(outputs)}
    named |= {
        f"new_{name}": cell.read() for name, cell in cells.items() if cell.version and name not in program.weights
    }
    for stem, result in named.items():
        value = result if isinstance(result, Value) else g.constant(result)
        name = g.output(value, g.builder.names.fresh(stem))
        graph.outputs.append(info_of(name, value.variable or Variable(name, value.dtype)))
    for name, cell in weights.items():
        if cell.version:
            graph.state[name] = g.output(cell.read(), g.builder.names.fresh(f"new_{name}"))
    return graph


def _check_shapes(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int | str]]) -> None:
    for info in inputs:
        for axis, (size, asked) in enumerate(zip(info.shape or (), shapes.get(info.name, ()), strict=False)):
            if isinstance(size, int) and size != asked:
                raise InputError(
                    f"the program was exported for {size} along axis {axis} of {info.name!r}, and is only valid for "
                    f"that; export it with dynamic_shapes={{{info.name!r}: {{{axis}: torch.export.Dim.AUTO}}}}"
                )
