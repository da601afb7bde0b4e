"""An exported graph that takes the past keys and values and gives the present ones, and what can be asked of it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from strida.errors import UnsupportedError
from strida.ir import build, flow, guards
from strida.ir.dtypes import FLOAT32, INT64, Array, DType
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ir.graph_builder import Names
from strida.ir.guards import NeedsValue
from strida.ir.primitives import Input
from strida.ir.rename import all_names, inline
from strida.ir.tensor import Tensor, constant
from strida.ir.validate import validate
from strida.ops.context import Context, NeedsHost
from strida.ops.functions import check_supported
from strida.ops.lowering import Environment, GraphAnalysis
from strida.reference import value_of

TOKENS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
BATCH = 2  # of a probe
_SWITCH = "use_cache_branch"
_PAST = re.compile(r"past_key_values\.(\d+)\.(key|value)")


class ExportedDecoder:
    def __init__(self, graph: Graph, origin: str, head_size: int | None) -> None:
        self.origin = origin
        validate(graph)
        self.graph = graph = _with_past(graph)
        self.types: dict[str, DType] = {
            x.name: (FLOAT32 if _PAST.fullmatch(x.name) else INT64) if x.dtype is None else x.dtype
            for x in graph.inputs
        }
        if others := [
            name for name in self.types if name not in (TOKENS, MASK, POSITIONS) and not _PAST.fullmatch(name)
        ]:
            self.refuse(f'it takes "{others[0]}", which is none of {TOKENS}, {MASK}, {POSITIONS} and the past')
        # The heads and their size, for each input that is a part of the past.
        self.past = {x.name: self._heads(x, head_size) for x in graph.inputs if _PAST.fullmatch(x.name)}
        if not self.past:
            self.refuse('it takes no "past_key_values.0.key"; export it for the task text-generation-with-past')
        if TOKENS not in self.types or LOGITS not in (x.name for x in graph.outputs):
            self.refuse(f'it must take "{TOKENS}" and give "{LOGITS}"')
        check_supported(graph)
        self.analysis = GraphAnalysis(graph)
        self.makers = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs if name}
        self.readers: dict[str, list[Node]] = defaultdict(list)  # of the elements, not just the shape
        self.data = {TOKENS, *self.past}  # the tensors whose elements depend on the tokens
        for node in graph.nodes:
            for name in () if node.op in ("Shape", "Size") else dict.fromkeys(node.reads()):
                self.readers[name].append(node)
                self.data.update(filter(None, node.outputs) if name in self.data else ())

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self.origin} cannot be used as a language model: {reason}")

    def _heads(self, past: TensorInfo, head_size: int | None) -> tuple[int, int]:
        shape = past.shape or ()
        heads, length, size = shape[1:] if len(shape) == 4 else (None, None, None)
        size = size if isinstance(size, int) else head_size
        if not isinstance(heads, int) or not isinstance(length, str) or not size:
            self.refuse(f'"{past.name}" is {list(shape)}, not [batch, heads, open length, size]')
        return heads, size

    def layers(self) -> list[tuple[str, str]]:
        """The names of each one's past keys and values."""
        pairs = [(name, name.removesuffix("key") + "value") for name in self.past if name.endswith("key")]
        if 2 * len(pairs) != len(self.past) or any(self.past[key] != self.past.get(value) for key, value in pairs):
            self.refuse("its past keys and values are not pairs of one shape")
        return pairs

    def maker(self, name: str) -> Node | None:
        return self.graph.nodes[self.makers[name]] if name in self.makers else None

    def behind(self, names: Iterable[str], given: Collection[str]) -> Graph:
        """The nodes and weights that lead from the inputs and the `given` tensors to these."""
        pending, indices = list(names), set[int]()
        while pending:
            name = pending.pop()
            if name not in given and name in self.makers and self.makers[name] not in indices:
                indices.add(self.makers[name])
                pending += self.graph.nodes[self.makers[name]].reads()
        return Graph(nodes=[self.graph.nodes[index] for index in sorted(indices)])


def _with_past(graph: Graph) -> Graph:
    """A merged export has a branch for the first tokens. The other serves them too, with a past that is empty."""
    result = replace(graph, nodes=[], initializers=dict(graph.initializers))
    result.inputs, names = [x for x in graph.inputs if x.name != _SWITCH], Names(all_names(graph))
    if len(result.inputs) < len(graph.inputs):
        result.initializers[_SWITCH] = np.array([True])
    for node in graph.nodes:
        if node.op == "If" and node.inputs == [_SWITCH]:
            outputs = inline(node.attributes["then_branch"], [], result, names)
            result.nodes += [Node("Identity", [old], [new]) for old, new in zip(outputs, node.outputs, strict=False)]
        else:  # how an operator lays out its cache no longer matters
            attributes = {key: x for key, x in node.attributes.items() if key != "sliding_window_cache"}
            result.nodes.append(replace(node, attributes=attributes))
    return result


class Probe:
    """The graph, lowered for one token at `position` after a past of `length`. Nothing is computed until it is read.

    The tensors in `fixed` hold the position, and those in `noisy` random numbers. No other data can be read.
    """

    def __init__(
        self,
        decoder: ExportedDecoder,
        length: int,
        position: int,
        noisy: Collection[str] = (),
        fixed: Collection[str] = (),
    ) -> None:
        self.decoder, self.length, self.position = decoder, length, position
        shapes = {TOKENS: (BATCH, 1), POSITIONS: (BATCH, 1), MASK: (BATCH, length + 1)}
        shapes |= {name: (BATCH, heads, length, size) for name, (heads, size) in decoder.past.items()}  # type: ignore[misc]
        contents: Mapping[str, int] = {MASK: 1, POSITIONS: position} | dict.fromkeys(fixed, position)
        rng = np.random.default_rng(0)

        def replaced(name: str, x: Tensor) -> Tensor:
            if name in noisy:
                return constant(rng.standard_normal(tuple(map(guards.static, x.shape))).astype(x.dtype))
            return build.full(x.shape, contents[name], x.dtype) if name in contents else x

        def feed(name: str) -> Tensor:
            return replaced(name, Input(decoder.types[name], shapes[name], (), name).tensor)

        self.tensors = Environment(decoder.analysis, feed)
        with guards.recording(), flow.measuring(), Context(_no_data).active():
            for index, node in enumerate(decoder.graph.nodes):
                try:
                    if not decoder.analysis.is_folded(node):
                        self.tensors.lower(index)
                except (NeedsValue, NeedsHost) as need:
                    decoder.refuse(f"{node.label} does not fit in one plan, as {need}")
                self.tensors.tensors |= {name: replaced(name, self.tensors[name]) for name in node.outputs if name}

    def __getitem__(self, name: str) -> Array:
        return value_of(self.tensors[name])


def _no_data(buffer: Input) -> Array:
    raise NeedsValue("it must know a value that is computed from the tokens")
