"""Finds the layers that the user wants left in floats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from strida.errors import InputError
from strida.ir.graph import Node
from strida.runtime.inputs import nearest
from strida.tools.quantization.editor import Editor, is_standard
from strida.tools.quantization.folding import REARRANGING
from strida.tools.quantization.weights import layer_axes


def exclude_layers(editor: Editor, patterns: Iterable[str]) -> None:
    """A layer answers to its name, its operator and its weight's name. Folding renames those, so this comes first."""
    nodes = [node for graph in editor.graph.walk() for node in graph.nodes]
    constants = {name for graph in editor.graph.walk() for name in graph.initializers}
    rearranged = {node.outputs[0]: node for node in nodes if is_standard(node, *REARRANGING)}
    layers: dict[str, set[int]] = {}
    for node in nodes:
        if operands := _weight_operands(node):
            weights = constants.intersection(_sources(operands, rearranged))
            for name in (node.op, node.known_as, *weights) if weights else ():
                layers.setdefault(name, set()).add(id(node))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputError(f"exclude takes names or patterns, not {pattern!r}")
        # A name may itself hold brackets.
        matches = [pattern] if pattern in layers else [name for name in layers if fnmatchcase(name, pattern)]
        if not matches:
            hint = nearest(pattern, layers) or "; a pattern must match a whole name, as '*attention*' does"
            raise InputError(f"cannot exclude {pattern!r}, which matches no layer, operator or weight{hint}")
        editor.excluded.update(*(layers[name] for name in matches))


def _weight_operands(node: Node) -> list[str]:
    if is_standard(node, "Gather"):
        return node.inputs[:1]
    return [name for position, name in enumerate(node.inputs) if layer_axes(node, position, rank=2)]


def _sources(names: list[str], rearranged: Mapping[str, Node]) -> Iterator[str]:
    """These tensors, and all that they are rearranged from."""
    pending, seen = list(names), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            yield name
            if node := rearranged.get(name):
                pending += node.inputs if node.op == "Concat" else node.inputs[:1]
