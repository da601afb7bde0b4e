"""Copies of graphs under other tensor names, for placing one graph inside another."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from strida.ir.graph import Graph, Node
from strida.ir.graph_builder import Names


def all_names(graph: Graph) -> set[str]:
    return {name for part in graph.walk() for name in part.defined()}


def renamed(graph: Graph, names: Names, outer: Mapping[str, str], kept: Collection[str] = ()) -> Graph:
    """A copy in which every name that `graph` defines is fresh unless `kept`, and those it captures follow `outer`."""
    new = {"": "", **outer} | {name: name if name in kept else names.fresh(name) for name in sorted(graph.defined())}
    return replace(
        graph,
        inputs=[replace(info, name=new[info.name]) for info in graph.inputs],
        outputs=[replace(info, name=new.get(info.name, info.name)) for info in graph.outputs],
        nodes=[_renamed_node(node, names, new) for node in graph.nodes],
        initializers={new[name]: array for name, array in graph.initializers.items()},
        state={new[name]: new[value] for name, value in graph.state.items()},
    )


def inline(graph: Graph, arguments: list[str], into: Graph, names: Names) -> list[str]:
    """Appends a copy of `graph`, fed by `arguments`, to `into`. Returns the names of its outputs there."""
    copy = renamed(graph, names, {})
    into.nodes += [Node("Identity", [value], [info.name]) for info, value in zip(copy.inputs, arguments, strict=True)]
    into.nodes += copy.nodes
    into.initializers |= copy.initializers
    into.state |= copy.state
    return [info.name for info in copy.outputs]


def _renamed_node(node: Node, names: Names, new: Mapping[str, str]) -> Node:
    return replace(
        node,
        inputs=[new.get(name, name) for name in node.inputs],
        outputs=[new[name] for name in node.outputs],
        attributes={
            key: renamed(value, names, new) if isinstance(value, Graph) else value
            for key, value in node.attributes.items()
        },
    )
