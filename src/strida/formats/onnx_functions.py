"""Inlines a model's local functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from onnx import checker, inliner

from strida.errors import ModelError, UnsupportedError


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    _spell_out_defaults(model)
    try:
        return inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, checker.ValidationError) as error:
        raise ModelError(f"the model has invalid local functions: {error}") from error


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """ONNX's inliner ignores the default values of a function's attributes, so each call gets them in writing."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    omitted: set[str] = set()  # by some call, with no default to take their place
    relied_on: set[str] = set()  # handed on to a function that has a default for them
    for body in (model.graph, *model.functions):
        for call in _all_nodes(body.node):
            if (function := functions.get((call.domain, call.op_type, call.overload))) is None:
                continue
            given = {attribute.name: attribute.ref_attr_name for attribute in call.attribute}
            omitted.update(name for name in function.attribute if name not in given)
            relied_on.update(given.get(default.name, "") for default in function.attribute_proto)
            call.attribute.extend(default for default in function.attribute_proto if default.name not in given)
    if unresolved := sorted(omitted & relied_on):
        raise UnsupportedError(f'a local function hands on the omitted attribute "{unresolved[0]}"; give it a value')
