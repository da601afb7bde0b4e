"""Chooses the weights that can spare all but 4 bits, by measuring what rounding each does to the outputs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, TypeVar

from strida.api import model_of
from strida.ir.graph import Graph, Node, TensorInfo
from strida.tools.progress import counted, logger
from strida.tools.quantization.editor import Editor
from strida.tools.quantization.weights import Weight, value_count
from strida.tools.similarity import Similarity

T = TypeVar("T")

_HARMLESS_NOISE = 0.04  # a centred cosine of about 0.98
_LARGEST_SHARE = 0.4  # of the values; with more of them at 8 bits, it would be no 4-bit model
_OUTSTANDING = 2  # times the median harm of a value; where all layers harm alike, sparing some buys little
_MOST_TRIALS = 64  # a model with more weights has neighbours tried together, so the time grows only with its size
_RANKING_SAMPLES, _CHECKING_SAMPLES = 4, 16


def tolerant_weights(editor: Editor, weights: Sequence[Weight], samples: Sequence[Mapping[str, Any]]) -> list[Weight]:
    """All of `weights` but the few that do most harm for their size."""
    if not weights:
        return []
    trial = _Trial(editor, weights, _spread(samples, _CHECKING_SAMPLES))
    logger.info("Trying all weights at 4 bits")
    if trial.noise(weights) <= _HARMLESS_NOISE:
        return list(weights)
    step = -(-len(weights) // _MOST_TRIALS)
    groups = [weights[start : start + step] for start in range(0, len(weights), step)]
    harms = [
        trial.noise(group, _RANKING_SAMPLES) / value_count(group) for group in counted("Trying each layer", groups)
    ]
    order = sorted(range(len(groups)), key=lambda place: -harms[place])
    ranked, harms = [groups[place] for place in order], [harms[place] for place in order]
    shares = [total / value_count(weights) for total in accumulate(map(value_count, ranked))]
    median = harms[bisect_left(shares, 0.5)]
    affordable = min(bisect_right(shares, _LARGEST_SHARE), sum(harm > _OUTSTANDING * median for harm in harms))

    def suffices(kept: int) -> bool:
        logger.info("Trying %d weights at 8 bits", sum(map(len, ranked[:kept])))
        return trial.noise(chain(*ranked[kept:])) <= _HARMLESS_NOISE

    return list(chain(*ranked[bisect_left(range(affordable), True, key=suffices) :]))


class _Trial:
    """The float model with its weights as inputs, so that it is compiled once for all the choices."""

    def __init__(self, editor: Editor, weights: Sequence[Weight], samples: Sequence[Mapping[str, Any]]) -> None:
        self.names = {weight: editor.names.fresh(f"{weight.name}_tried") for weight in weights}
        graph = self._with_weights_read(editor.graph, editor.opset)
        infos = [TensorInfo(name, weight.values.dtype, weight.values.shape) for weight, name in self.names.items()]
        self.model, self.samples = model_of(replace(graph, inputs=[*graph.inputs, *infos]), {}), samples
        self.rounded = {weight: weight.at_4_bits() for weight in counted("Rounding weights", weights)}
        self.originals = [self._run(feeds, set()) for feeds in counted("Running the original", samples)]

    def noise(self, rounded: Iterable[Weight], count: int | None = None) -> float:
        """Of the output that suffers most when only these weights have 4 bits, on `count` of the samples."""
        chosen, found = set(rounded), {info.name: Similarity() for info in self.model.outputs}
        for feeds, before in _spread(list(zip(self.samples, self.originals, strict=True)), count or len(self.samples)):
            for name, after in self._run(feeds, chosen).items():
                found[name].observe(before[name], after)
        return max(similarity.noise for similarity in found.values())

    def _run(self, feeds: Mapping[str, Any], rounded: set[Weight]) -> dict[str, Any]:
        self.model.reset_state()
        values = {name: self.rounded[each] if each in rounded else each.values for each, name in self.names.items()}
        return self.model.run({**feeds, **values})

    def _with_weights_read(self, graph: Graph, opset: int) -> Graph:
        own = {weight.name: name for weight, name in self.names.items() if weight.graph is graph}
        nodes = [Node("Identity", [source], [name], opset=opset) for name, source in own.items()]
        for node in graph.nodes:
            inner = {key: self._with_weights_read(x, opset) for key, x in node.attributes.items() if type(x) is Graph}
            nodes.append(replace(node, attributes=node.attributes | inner))
        constants = {name: array for name, array in graph.initializers.items() if name not in own}
        return replace(graph, nodes=nodes, initializers=constants)


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count`, at even distances, as a folder's files are often sorted by class."""
    return items if len(items) <= count else [items[number * len(items) // count] for number in range(count)]
