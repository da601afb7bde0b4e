"""Gets a graph ready to run: checks it, and cuts it down to the outputs that were asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strida.errors import InputError
from strida.ir.graph import Graph, TensorInfo
from strida.ir.prune import pruned
from strida.ir.validate import validate
from strida.runtime.inputs import Shapes, describe, nearest


def prepared(graph: Graph, outputs: Sequence[str] | None, shapes: Shapes | None) -> Graph:
    """It may still hold operators that Strida lacks."""
    validate(graph)
    graph = _with_shapes(graph, shapes) if shapes else graph
    return pruned(graph if outputs is None else _with_outputs(graph, outputs))


def _with_shapes(graph: Graph, shapes: Shapes) -> Graph:
    declared = {info.name: info for info in graph.inputs}
    for name, shape in shapes.items():
        if name not in declared:
            raise InputError(f"shapes names {name!r}, but the model takes {', '.join(map(repr, declared)) or 'none'}")
        if declared[name].shape is not None and len(declared[name].shape or ()) != len(shape):
            raise InputError(f"shapes gives {name!r} {len(shape)} axes, but it is {describe(declared[name])}")

    def opened(info: TensorInfo) -> TensorInfo:
        """The file states an output's sizes only for the inputs that it declares."""
        return replace(info, shape=info.shape and tuple(f"{info.name}_{axis}" for axis in range(len(info.shape))))

    inputs = [replace(info, shape=shapes.get(info.name, info.shape)) for info in graph.inputs]
    return replace(graph, inputs=inputs, outputs=list(map(opened, graph.outputs)))


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    defined = graph.defined()
    for name in names:
        if name not in defined:
            raise InputError(f"the model has no tensor {name!r}{nearest(name, defined)}")
    declared = {info.name: info for info in graph.inputs + graph.outputs}
    return replace(graph, outputs=[declared.get(name, TensorInfo(name)) for name in dict.fromkeys(names)])
