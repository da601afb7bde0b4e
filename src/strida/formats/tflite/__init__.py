"""Reads TFLite and Circle files into the model graph.

`parse` resolves the file, `survey` finds what is missing, and `scope` applies the rules in `operators`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from strida.formats.files import ModelFile
from strida.formats.tflite import interface, metadata, operators, survey  # noqa: F401  (importing registers the rules)
from strida.formats.tflite.parse import parse
from strida.formats.tflite.rules import RULES
from strida.formats.tflite.scope import SubgraphScope
from strida.formats.tflite.translation import translate
from strida.formats.tflite.variables import Variables
from strida.ir.graph import Graph, Node

OPERATORS = tuple(sorted(RULES))
SIGNATURES_KEY = "tflite.signatures"  # the metadata entry that lists them, as JSON


def read(
    file: ModelFile,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    *,
    any_sizes: bool = False,
) -> Graph:
    """The first subgraph under its tensors' names, or the entry point `signature` under the names it gives.

    The graph holds for the input `shapes` in place of the file's own, or with `any_sizes` for all of their ranks.
    """
    model = parse(file.data)
    ends = interface.Interface.of(model, signature)
    survey.check(model, ends.subgraph)
    subgraph = model.subgraphs[ends.subgraph]
    variables = Variables(model, subgraph.name or "main")
    builder, graph = variables.main, variables.main.graph
    ends.reserve(builder.names)
    interface.open_sizes(model, ends.subgraph, subgraph.inputs if any_sizes else ends.resized(shapes or {}))
    named = {tensor: name for name, tensor in reversed(ends.inputs + ends.outputs)}
    scope = SubgraphScope(model, subgraph, builder, variables, {}, named)
    translate(scope, [name for name, _ in ends.inputs])
    for name, tensor in ends.outputs:
        if (value := scope.value(tensor)) != name:
            graph.nodes.append(Node("Identity", [value], [name]))
    graph.inputs, graph.outputs = ([interface.info(*end) for end in side] for side in (ends.inputs, ends.outputs))
    unchanged = [name for name in variables.assigned_elsewhere(ends.subgraph) if name not in scope.assigned]
    graph.state = scope.assigned | {name: builder.node("Identity", name) for name in unchanged}
    graph.metadata = metadata.described(model.metadata, file.data, ends.subgraph) if model.metadata else {}
    if model.signatures:
        graph.signatures = tuple(model.signatures)
        graph.metadata[SIGNATURES_KEY] = interface.describe_signatures(model)
    return graph
