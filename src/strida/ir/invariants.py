"""Takes out of loops the values that they only hand on, and those that nothing needs.

Some exporters carry every weight from trip to trip, which would hide from the compiler that it is a constant. They also
carry each local variable, from a first value of another shape.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

from strida.ir.graph import Graph, Node
from strida.ir.prune import pruned

_FIRST_CARRIED = {"Loop": (2, 1), "While": (0, 0)}  # among the body's inputs, and among its outputs


def without_carried_invariants(graph: Graph) -> Graph:
    nodes: list[Node] = []
    read = graph.read()
    for node in graph.nodes:
        if node.subgraphs():
            inner = {key: without_carried_invariants(x) for key, x in node.attributes.items() if isinstance(x, Graph)}
            node = replace(node, attributes=node.attributes | inner)
        nodes += _hoisted(_without_dead(node, read)) if node.op in _FIRST_CARRIED else [node]
    return replace(graph, nodes=nodes)


def _without_dead(loop: Node, read: Container[str]) -> Node:
    first_in, first_out = _FIRST_CARRIED[loop.op]
    body: Graph = loop.attributes["body"]
    count = len(loop.inputs) - first_in
    if (
        any(len(graph.inputs) != len(loop.inputs) for graph in loop.subgraphs())
        or len(loop.outputs) < count
        or len(loop.attributes) != len(loop.subgraphs())
    ):
        return loop
    dead = {number for number in range(count) if loop.outputs[number] not in read}
    while dead:
        outputs = [info for place, info in enumerate(body.outputs) if place - first_out not in dead]
        graphs = loop.attributes | {"body": pruned(replace(body, outputs=outputs))}
        used = {place - first_in for graph in graphs.values() for place in _used_inputs(graph)}
        if dead.isdisjoint(used):
            break
        dead -= used
    if not dead or len(dead) == len(loop.outputs):
        return loop

    def alive(items: list[Any], first: int) -> list[Any]:
        return [item for place, item in enumerate(items) if place - first not in dead]

    graphs = {key: replace(graph, inputs=alive(graph.inputs, first_in)) for key, graph in graphs.items()}
    return replace(loop, inputs=alive(loop.inputs, first_in), outputs=alive(loop.outputs, 0), attributes=graphs)


def _used_inputs(graph: Graph) -> list[int]:
    read = graph.read()
    return [place for place, info in enumerate(graph.inputs) if info.name in read]


def _hoisted(loop: Node) -> list[Node]:
    first_in, first_out = _FIRST_CARRIED[loop.op]
    body: Graph = loop.attributes["body"]
    if any(len(graph.inputs) != len(loop.inputs) for graph in loop.subgraphs()):
        return [loop]  # lowering reports it
    source = {info.name: info.name for info in body.inputs}
    for node in body.nodes:
        if node.op == "Identity" and len(node.inputs) == len(node.outputs) == 1 and node.inputs[0] in source:
            source[node.outputs[0]] = source[node.inputs[0]]
    carried = zip(loop.inputs[first_in:], body.outputs[first_out:], loop.outputs, strict=False)
    fixed = [
        number
        for number, (outer, result, _) in enumerate(carried)
        if source.get(result.name) == body.inputs[first_in + number].name
        # The subgraphs must be able to see the outer name.
        and all(g.inputs[first_in + number].name == outer or outer not in g.defined() for g in loop.subgraphs())
    ][: len(loop.outputs) - 1]  # a loop needs an output
    places = {first_in + number for number in fixed}

    def capturing(graph: Graph) -> Graph:
        pairs = [(loop.inputs[place], graph.inputs[place].name) for place in sorted(places)]
        links = [Node("Identity", [outer], [inner]) for outer, inner in pairs if outer != inner]
        inputs = [info for place, info in enumerate(graph.inputs) if place not in places]
        outputs = [x for place, x in enumerate(graph.outputs) if graph is not body or place - first_out not in fixed]
        return replace(graph, inputs=inputs, outputs=outputs, nodes=links + graph.nodes)

    lean = replace(
        loop,
        inputs=[name for place, name in enumerate(loop.inputs) if place not in places],
        outputs=[name for number, name in enumerate(loop.outputs) if number not in fixed],
        attributes={key: capturing(x) if isinstance(x, Graph) else x for key, x in loop.attributes.items()},
    )
    return [lean, *(Node("Identity", [loop.inputs[first_in + n]], [loop.outputs[n]]) for n in fixed if loop.outputs[n])]
