"""Reads TFLite and Circle files into the model graph.

`parse` resolves the file, `survey` finds what is missing, and `scope` applies the rules in `operators`.
"""

from __future__ import annotations

import json

from strida.errors import InputError, ModelError
from strida.formats.files import ModelFile
from strida.formats.tflite import operators, survey  # noqa: F401  (importing the rules registers them)
from strida.formats.tflite.model import Model, Tensor
from strida.formats.tflite.parse import parse
from strida.formats.tflite.rules import RULES
from strida.formats.tflite.scope import Scope, Variables
from strida.ir.graph import Graph, TensorInfo
from strida.ir.graph_builder import GraphBuilder

OPERATORS = tuple(sorted(RULES))
SIGNATURES_KEY = "tflite.signatures"  # the metadata entry that lists them, as JSON


def read(file: ModelFile, signature: str | None = None) -> Graph:
    """The first subgraph under its tensors' names, or the entry point `signature` under the names it gives."""
    model = parse(file.data)
    metadata = {SIGNATURES_KEY: _describe_signatures(model)} if model.signatures else {}
    entry = 0 if signature is None else _adopt_signature(model, signature)
    survey.check(model, entry)
    subgraph = model.subgraphs[entry]
    if len(set(subgraph.inputs)) != len(subgraph.inputs):
        raise ModelError("the model lists one tensor twice among its inputs")
    builder = GraphBuilder(subgraph.name or "main")
    scope = Scope(model, subgraph, builder, Variables(builder), {})
    graph = builder.graph
    graph.inputs = [_info(scope.names[tensor], tensor) for tensor in subgraph.inputs]
    results = scope.run([info.name for info in graph.inputs])
    for tensor, value in zip(subgraph.outputs, results, strict=True):
        if any(info.name == value for info in graph.outputs):
            value = builder.node("Identity", value)
        graph.outputs.append(_info(value, tensor))
    graph.state, graph.metadata = scope.assigned, metadata
    return graph


def _info(name: str, tensor: Tensor) -> TensorInfo:
    # The file does not say which open sizes are equal, so each gets a name of its own.
    shape = tuple(f"{name}_{axis}" if size is None else size for axis, size in enumerate(tensor.shape))
    return TensorInfo(name, tensor.dtype, shape if shape or tensor.has_rank else None)


def _describe_signatures(model: Model) -> str:
    return json.dumps(
        {
            key: {
                "inputs": {alias: tensor.name for alias, tensor in signature.inputs.items()},
                "outputs": {alias: tensor.name for alias, tensor in signature.outputs.items()},
            }
            for key, signature in model.signatures.items()
        }
    )


def _adopt_signature(model: Model, key: str) -> int:
    """Renames the inputs and outputs as the signature does, and returns the index of its subgraph."""
    if key not in model.signatures:
        raise InputError(f'the model has no signature "{key}"; it has {", ".join(model.signatures) or "none"}')
    signature = model.signatures[key]
    for alias, tensor in [*signature.outputs.items(), *signature.inputs.items()]:
        tensor.name = alias
    return signature.subgraph
