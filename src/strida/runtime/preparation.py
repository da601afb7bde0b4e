"""Gets a graph ready to run: checks it, and cuts it down to the outputs that were asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strida.errors import InputError
from strida.ir.graph import Graph, TensorInfo
from strida.ir.prune import pruned
from strida.ir.validate import validate
from strida.ops.functions import check_supported
from strida.runtime.inputs import nearest


def prepared(graph: Graph, outputs: Sequence[str] | None) -> Graph:
    validate(graph)
    graph = pruned(graph if outputs is None else _with_outputs(graph, outputs))
    check_supported(graph)
    return graph


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    defined = graph.defined()
    for name in names:
        if name not in defined:
            raise InputError(f"the model has no tensor {name!r}{nearest(name, defined)}")
    declared = {info.name: info for info in graph.inputs + graph.outputs}
    return replace(graph, outputs=[declared.get(name, TensorInfo(name)) for name in dict.fromkeys(names)])
