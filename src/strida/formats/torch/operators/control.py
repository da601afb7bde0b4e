"""`torch.cond`, `while_loop`, `scan` and `map`. Their graphs take as arguments what ONNX's graphs capture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from strida.formats.torch.aten import AtenGraph
from strida.formats.torch.emitter import Operand, Value
from strida.formats.torch.rules import translates
from strida.ir.dtypes import BOOL
from strida.ir.graph import OWN_DOMAIN, Graph

if TYPE_CHECKING:
    from strida.formats.torch.translation import Translator


def _tensors(g: Translator, operands: Sequence[Any]) -> list[Value]:
    return [x if isinstance(x, Value) else g.constant(x) for x in operands]


def _subgraph(g: Translator, name: str, graph: AtenGraph, passed: Sequence[Value], captured: Sequence[Any]) -> Graph:
    with g.subgraph(name) as made:
        results = _tensors(g, g.apply(graph, [*(g.inner_input(x.dtype) for x in passed), *captured]))
        g.finish([results[0].to(BOOL).reshape([])] if name == "cond" else results)
    return made


def _typed(results: list[Value], graph: Graph) -> list[Value]:
    return [replace(x, dtype=info.dtype or x.dtype) for x, info in zip(results, graph.outputs, strict=True)]


@translates("higher_order:cond")
def cond(
    g: Translator, condition: Operand, if_true: AtenGraph, if_false: AtenGraph, operands: list[Any]
) -> list[Value]:
    then, otherwise = _subgraph(g, "then", if_true, [], operands), _subgraph(g, "else", if_false, [], operands)
    test = g.cast(condition, BOOL).reshape([])
    return _typed(g.multi("If", len(then.outputs), test, then_branch=then, else_branch=otherwise), then)


@translates("higher_order:while_loop")
def while_loop(g: Translator, test: AtenGraph, step: AtenGraph, carried: list[Any], captured: list[Any]) -> list[Value]:
    initial = _tensors(g, carried)
    condition, body = _subgraph(g, "cond", test, initial, captured), _subgraph(g, "body", step, initial, captured)
    results = g.multi("While", len(initial), *initial, cond=condition, body=body)
    node = g.builder.graph.nodes[-1]
    node.domain, node.opset = OWN_DOMAIN, 1
    return _typed(results, body)


@translates("higher_order:scan")
def scan(
    g: Translator, step: AtenGraph, carried: list[Value], scanned: list[Value], captured: list[Any]
) -> list[Value]:
    body = _subgraph(g, "body", step, carried + scanned, captured)
    return _typed(g.multi("Scan", len(body.outputs), *carried, *scanned, body=body, num_scan_inputs=len(scanned)), body)


@translates("higher_order:map_impl")
def map_(g: Translator, step: AtenGraph, scanned: list[Value], captured: list[Any]) -> list[Value]:
    return scan(g, step, [], scanned, captured)
