"""If, and the two forms of While that run subgraphs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from strida.errors import ModelError
from strida.formats.mnn import translation
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op, operator_name, translates
from strida.formats.mnn.scope import GraphScope
from strida.formats.mnn.values import Value, either
from strida.ir.dtypes import BOOL, INT32, INT64
from strida.ir.graph import OWN_DOMAIN


def _is_true(g: Emitter, x: Value) -> Value:
    """MNN tests whether the first element is above zero."""
    first = x if x.shape == () else g.node("Gather", g.reshape(x, [-1]), g.constant(0, INT64))
    return g.node("Greater", first, 0)


def _call_by_name(g: Emitter, op: Op, graph: str, values: dict[str, Value]) -> GraphScope:
    names = op.scope.subgraph(graph).tensors
    return translation.call(
        g, op.scope, graph, {index: values[name] for index, name in enumerate(names) if name in values}
    )


def _aliased_inputs(op: Op) -> dict[str, Value]:
    pairs = zip(op.params.aliases_inputs, op.inputs, strict=False)
    return {name: value for aliases, value in pairs for name in aliases.data}


@translates("If", params="IfParam")
def if_(g: Emitter, op: Op) -> list[Value]:
    def branch(into: Emitter, side: int) -> list[Value]:
        name = (op.params.then_graph, op.params.else_graph)[side]
        scope = _call_by_name(into, op, name, _aliased_inputs(op))
        if op.params.aliases_outputs:
            return [scope.named(pair.data[side]) for pair in op.params.aliases_outputs]
        return [scope.value(index) for index in op.scope.subgraph(name).outputs.tolist()]

    condition = _is_true(g, op.x)
    if condition.array is not None:  # typically a test of a rank, whose other branch would hide the result's rank
        return branch(g, 0 if condition.array else 1)
    then, otherwise = g.subgraph("then"), g.subgraph("else")
    firsts = branch(then, 0)
    seconds = [otherwise.cast(b, a.dtype) for a, b in zip(firsts, branch(otherwise, 1), strict=True)]
    results = [either(a, b) for a, b in zip(firsts, seconds, strict=True)]
    branches = {"then_branch": then.returning(firsts), "else_branch": otherwise.returning(seconds)}
    return g.opaque("If", [condition], results, **branches)


@translates("While", params="WhileParam")
def while_(g: Emitter, op: Op) -> list[Value]:
    return _conditional_loop(g, op) if op.params.cond_graph else _counted_loop(g, op)


def _settled(initial: list[Value], one_pass: Callable[[list[Value]], list[Value]]) -> list[Value]:
    """Translates a loop's body until what it assumes of the carried values also holds for those it makes."""
    assumed = initial
    while True:
        made = one_pass(assumed)
        widened = [either(a, b) for a, b in zip(assumed, made, strict=True)]
        if all(a.shape == b.shape for a, b in zip(assumed, widened, strict=True)):
            return widened
        assumed = widened


def _origin(body: Record, index: int) -> int:
    """The tensor of which this one is a mere copy."""
    for node in reversed(body.nodes):
        if operator_name(node) == "Identity" and index in (outputs := node.outputIndexes.tolist()):
            index = int(node.inputIndexes[outputs.index(index)])
    return index


def _counted_loop(g: Emitter, op: Op) -> list[Value]:
    """ONNX's Loop. What its body captures, weights included, is stored as values carried unchanged."""
    body = op.scope.subgraph(op.params.body_graph)
    limit, condition, *initial = op.inputs
    counter_index, condition_index, *inputs = body.inputs.tolist()
    next_condition, *outputs = body.outputs.tolist()
    if len(inputs) != len(initial) or len(outputs) < len(initial):
        raise ModelError(f"it carries {len(initial)} values, but its body takes {len(inputs)} and gives {len(outputs)}")
    changing = [n for n, index in enumerate(inputs) if _origin(body, outputs[n]) != index]
    attributes, per_step = {}, list[Value]()

    def one_pass(carried: list[Value]) -> list[Value]:
        inner = g.subgraph("body")
        arguments = dict(zip(inputs, initial, strict=True))
        arguments[counter_index] = inner.cast(inner.parameter(INT64), INT32)
        arguments[condition_index] = inner.cast(inner.parameter(BOOL), INT32)
        arguments |= {inputs[n]: inner.parameter(x.dtype, x) for n, x in zip(changing, carried, strict=True)}
        scope = translation.call(inner, op.scope, body.name, arguments)
        made = [inner.cast(scope.value(outputs[n]), initial[n].dtype) for n in changing]
        per_step[:] = [scope.value(index) for index in outputs[len(initial) :]]
        attributes["body"] = inner.returning([_is_true(inner, scope.value(next_condition)), *made, *per_step])
        return made

    starting = [initial[n] for n in changing]
    finals = _settled(starting, one_pass)
    stacked = [replace(x, shape=None if x.shape is None else (None, *x.shape)) for x in per_step]
    header = [g.cast(g.scalar(limit), INT64), _is_true(g, condition)]
    results = g.opaque("Loop", header + starting, finals + stacked, **attributes)
    changed = dict(zip(changing, results, strict=False))
    return [changed.get(n, x) for n, x in enumerate(initial)] + results[len(changing) :]


def _conditional_loop(g: Emitter, op: Op) -> list[Value]:
    """TensorFlow's form, in which the subgraphs' tensors are wired up by name."""
    params, values = op.params, _aliased_inputs(op)
    sources = {target: made for made, target in (pair.data for pair in params.aliases_updates)}
    if unknown := [name for name in sources if name not in values]:
        raise ModelError(f'it updates "{unknown[0]}", which is not one of its inputs')
    attributes = {}

    def call(inner: Emitter, graph: str, carried: list[Value]) -> GraphScope:
        arguments = {name: inner.parameter(x.dtype, x) for name, x in zip(sources, carried, strict=True)}
        return _call_by_name(inner, op, graph, values | arguments)

    def one_pass(carried: list[Value]) -> list[Value]:
        inner = g.subgraph("body")
        scope = call(inner, params.body_graph, carried)
        made = [inner.cast(scope.named(name), x.dtype) for name, x in zip(sources.values(), carried, strict=True)]
        attributes["body"] = inner.returning(made)
        return made

    starting = [values[name] for name in sources]
    finals = _settled(starting, one_pass)
    test = g.subgraph("cond")
    verdict = call(test, params.cond_graph, finals).value(int(op.scope.subgraph(params.cond_graph).outputs[0]))
    cond = test.returning([_is_true(test, verdict)])
    results = g.opaque("While", starting, finals, domain=OWN_DOMAIN, cond=cond, body=attributes["body"])
    # A result goes by the name under which the body makes it, or under which it comes in.
    values |= dict(zip(sources, results, strict=True)) | dict(zip(sources.values(), results, strict=True))
    if unknown := [name for name in params.aliases_outputs if name not in values]:
        raise ModelError(f'its result "{unknown[0]}" is not one of the values that it carries')
    return [values[name] for name in params.aliases_outputs]
