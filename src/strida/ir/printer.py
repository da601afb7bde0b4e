"""Model graphs and primitives as text, one line for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from strida.ir.graph import Graph
from strida.ir.primitives import Branch, in_order, scopes_of
from strida.ir.regions import Region
from strida.ir.tensor import IOTA, Buffer, Constant, Map, Scope, Tensor
from strida.ir.term import Term

_SHOWN_ELEMENTS = 8
_COMMON_FIELDS = {"dtype", "shape", "operands", "array", "identity", "scopes", "body"}


def graph_text(graph: Graph) -> str:
    return "\n".join(_graph_lines(graph))


def _graph_lines(graph: Graph) -> Iterator[str]:
    for info in graph.inputs:
        yield f"input {info.name}: {info.dtype or info.kind}{'' if info.shape is None else _listed(info.shape)}"
    for node in graph.nodes:
        inner = {key: x for key, x in node.attributes.items() if isinstance(x, Graph)}
        options = [f"{key}={_literal(x)}" for key, x in node.attributes.items() if key not in inner]
        yield f"{', '.join(node.outputs)} = {node.op}({', '.join([*node.inputs, *options])})"
        for key, subgraph in inner.items():
            yield from (f"  {key}:", *(f"    {line}" for line in _graph_lines(subgraph)))
    yield from (f"update {name} = {new}" for name, new in graph.state.items())
    yield f"return {', '.join(info.name for info in graph.outputs)}"


def _literal(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    return str(value.tolist()) if value.size <= _SHOWN_ELEMENTS else f"{value.dtype}{list(value.shape)}"


def _listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


class Printer:
    """Numbers the buffers as it meets them, so that each keeps its name from one pass to the next."""

    def __init__(self) -> None:
        self.numbers: dict[Buffer, int] = {}

    def name(self, buffer: Buffer) -> str:
        if isinstance(buffer, Constant) and buffer.size == 1:
            return str(buffer.array.ravel()[0])
        return "iota" if buffer is IOTA else f"%{self.numbers.setdefault(buffer, len(self.numbers))}"

    def tensor(self, x: Tensor) -> str:
        """A view shows a size and a stride for each axis, and any offset."""
        is_plain = x.buffer is not IOTA and (x == x.buffer.tensor or x.buffer.size == 1)
        return self.name(x.buffer) + ("" if is_plain else self._region(x.region))

    @staticmethod
    def _region(region: Region) -> str:
        axes = _listed(f"{size}:{stride}" for size, stride in region.axes)
        return axes if region.offset == 0 else f"{axes}+{region.offset}"

    def value(self, value: Any) -> str:
        if isinstance(value, Tensor | Buffer):
            return self.tensor(value) if isinstance(value, Tensor) else self.name(value)
        if isinstance(value, Region):
            return self._region(value)
        if type(value) in (tuple, list):
            return formula_text(value) if value and isinstance(value[0], Term) else _listed(map(self.value, value))
        return _literal(value) if isinstance(value, np.ndarray) else str(value)

    def call(self, buffer: Buffer) -> str:
        own = (each for each in fields(buffer) if each.name not in _COMMON_FIELDS)
        details = {each.name: value for each in own if (value := getattr(buffer, each.name)) is not each.default}
        kind = details.pop("op") if isinstance(buffer, Map) else type(buffer).__name__
        # The rest of a branch's or a loop's operands are the lines that stand inside it.
        operands = buffer.operands[: int(isinstance(buffer, Branch))] if scopes_of(buffer) else buffer.operands
        options = (f"{key}={self.value(value)}" for key, value in details.items() if value is not None)
        return f"{kind}({', '.join([*map(self.tensor, operands), *options])})"

    def primitives(self, roots: Sequence[Tensor]) -> str:
        scoped: dict[Scope | None, list[Buffer]] = {}
        for buffer in in_order(x.buffer for x in roots):
            if buffer is not IOTA and not (isinstance(buffer, Constant) and buffer.size == 1):
                scoped.setdefault(None if buffer.constant else buffer.scope, []).append(buffer)

        def lines(scope: Scope | None, indent: str) -> Iterator[str]:
            for buffer in scoped.get(scope, ()):
                line = f"{indent}{self.name(buffer)}: {buffer.dtype}{_listed(buffer.shape)} = {self.call(buffer)}"
                yield f"{line}  # {buffer.origin}" if buffer.origin else line
                for number, inner in enumerate(scopes_of(buffer)):
                    yield from [f"{indent}else"] * number
                    yield from lines(inner, indent + "  ")

        return "\n".join([*lines(None, ""), f"return {', '.join(map(self.tensor, roots))}"])


def formula_text(terms: Sequence[Term], reads: Sequence[str] = ()) -> str:
    """A term that is used twice gets a name."""
    uses = [arg for term in terms for arg in term.args]
    texts: list[str] = []
    named: list[str] = []
    for place, term in enumerate(terms):
        arguments = [texts[arg] for arg in term.args]
        if term.op in ("load", "gather"):
            arguments.insert(0, reads[term.detail] if reads else f"read{term.detail}")
        if term.op in ("load", "number", "anchor"):
            texts.append(arguments[0] if arguments else str(term.detail) if term.op == "number" else "anchor")
            continue
        op = {"reduce": f"reduce_{term.detail}", "cast": str(term.dtype)}.get(term.op, term.op)
        texts.append(f"{op}({', '.join(arguments)})")
        if uses.count(place) > 1:
            named.append(f"t{len(named)} = {texts[-1]}")
            texts[-1] = f"t{len(named) - 1}"
    return "; ".join([*named, *texts[-1:]])
