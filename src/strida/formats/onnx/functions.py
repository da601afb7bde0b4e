"""Inlines a model's local functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import checker, helper, inliner

from strida.errors import LimitError, ModelError, UnsupportedError
from strida.limits import MAX_NODES
from strida.proto.decoding import ALIAS_MARK, domain_of, opsets_of

_MOST_BYTES = 2**31  # of one protobuf message

Key = tuple[str, str, str]  # a function's domain, name and overload


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    # Each call gets its own copy of a function, so a small file could grow exponentially.
    if _expanded_total(model, lambda node: 1) > MAX_NODES or _expanded_total(model, _tensor_bytes) > _MOST_BYTES:
        raise LimitError(f"the model's local functions expand to more than {MAX_NODES:,} nodes or 2 GB")
    _spell_out_defaults(model)
    _keep_opsets(model)
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, checker.ValidationError) as error:
        raise ModelError(f"the model has invalid local functions: {error}") from error


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def _callee(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _tensor_bytes(node: onnx.NodeProto) -> int:
    tensors = (tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.g.initializer))
    return sum(tensor.ByteSize() for tensor in tensors)


def _expanded_total(model: onnx.ModelProto, measure: Callable[[onnx.NodeProto], int]) -> int:
    """The sum of `measure` over all the nodes that inlining passes, calls included."""
    bodies = {key: list(_all_nodes(function.node)) for key, function in _functions(model).items()}
    callees = {key: [_callee(node) for node in nodes if _callee(node) in bodies] for key, nodes in bodies.items()}
    totals: dict[Key, int] = {}

    def total(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(measure(node) + totals.get(_callee(node), 0) for node in nodes)

    try:
        for key in TopologicalSorter(callees).static_order():
            totals[key] = total(bodies[key])
    except CycleError as error:
        _, name, _ = error.args[1][0]
        raise ModelError(f'the local function "{name}" calls itself') from error
    return total(_all_nodes(model.graph.node))


def _keep_opsets(model: onnx.ModelProto) -> None:
    """A function may have other opsets than the model. ONNX's inliner can convert it only if it knows all the types.

    Each node of the model graph has its own opset, so such a node gets an alias of its domain, which is imported too.
    """
    functions, imported = _functions(model), opsets_of(model)
    for function in model.functions:
        own = opsets_of(function)
        for node in _all_nodes(function.node):
            domain = domain_of(node.domain)
            differs = domain in own and imported.setdefault(domain, own[domain]) != own[domain]
            if differs and _callee(node) not in functions:
                node.domain = f"{domain}{ALIAS_MARK}{own[domain]}"
                imported[node.domain] = own[domain]
        del function.opset_import[:]
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in imported.items())


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """ONNX's inliner ignores the default values of a function's attributes, so each call gets them in writing."""
    functions = _functions(model)
    omitted: set[str] = set()  # by some call, with no default to take their place
    relied_on: set[str] = set()  # handed on to a function that has a default for them
    for body in (model.graph, *model.functions):
        for call in _all_nodes(body.node):
            if (function := functions.get(_callee(call))) is None:
                continue
            given = {attribute.name: attribute.ref_attr_name for attribute in call.attribute}
            omitted.update(name for name in function.attribute if name not in given)
            relied_on.update(given.get(default.name, "") for default in function.attribute_proto)
            call.attribute.extend(default for default in function.attribute_proto if default.name not in given)
    if unresolved := sorted(omitted & relied_on):
        raise UnsupportedError(f'a local function hands on the omitted attribute "{unresolved[0]}"; give it a value')
