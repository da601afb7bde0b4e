"""Makes a step's graph of an export. Each attention is replaced by the step's own, and all else stays as it is."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from strida import expr as E
from strida.errors import ModelError
from strida.expr import Expr
from strida.expr.recording import apply, record
from strida.expr.trace import MODEL, TracedOp
from strida.ir.dtypes import FLOAT32, DType
from strida.ir.graph import Graph, TensorInfo
from strida.llm.exports import attention as attentions
from strida.llm.exports.attention import GROUPED, Attention
from strida.llm.exports.decoder import BATCH, LOGITS, MASK, POSITIONS, TOKENS, ExportedDecoder, Probe
from strida.llm.step import Step
from strida.ops.inference import AbstractValue

_SHORT_PAST = 3
_PRODUCTS = ("MatMul", "MatMulNBits")
_ELEMENTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")


def step_graph(decoder: ExportedDecoder, context: int, vocabulary: int, cache_type: DType) -> Graph:
    layers = [attentions.find(decoder, past) for past in decoder.layers()]
    layers.sort(key=lambda layer: decoder.makers[layer.result])
    noisy = {name for x in layers if x.is_spelled_out for name in (*x.past, x.queries, x.keys, x.values)}
    longest = max(context, _SHORT_PAST + 2) - 1
    near, far = Probe(decoder, _SHORT_PAST, _SHORT_PAST, noisy), Probe(decoder, longest, longest)
    if (shape := near.tensors[LOGITS].shape) != (BATCH, 1, vocabulary):
        raise ModelError(f"{decoder.origin} gives logits as {list(shape)}, but vocab_size is {vocabulary}")
    rewriter = _Rewriter(near, Step(cache_type), longest + 1)
    positions = _own_positions(layers, near, far)
    _check_ignores_length(layers, positions, near, longest)
    rewriter.known |= {name: rewriter.step.positions.astype(near.tensors[name].dtype) for name in positions}
    for layer in layers:
        scoring = attentions.scoring(layer, far)
        if layer.is_spelled_out:
            attentions.check(layer, near, *scoring)
        rewriter.attend(layer, *scoring)
    return rewriter.step.graph(rewriter.logits(vocabulary))


def _kept(decoder: ExportedDecoder, layers: Sequence[Attention], given: Collection[str] = ()) -> Graph:
    """The nodes that are still needed once attention is replaced."""
    needed = [LOGITS, *(name for layer in layers for name in _operands(layer))]
    kept = decoder.behind(needed, {*given, *(layer.result for layer in layers)})
    return replace(kept, outputs=list(map(TensorInfo, needed)))


def _operands(layer: Attention) -> list[str]:
    more = [layer.operand(place) for place in (7, 8, 11, 14, 15) if layer.kind == GROUPED]
    return list(filter(None, [layer.queries, layer.keys, layer.values, *more]))


def _own_positions(layers: Sequence[Attention], *probes: Probe) -> list[str]:
    """Some graphs count positions from the past's length, or along the mask, and not from an input."""
    decoder = probes[0].decoder

    def is_position(name: str, probe: Probe) -> bool:
        x = probe.tensors[name]
        return x.dtype.kind == "i" and x.shape in ((1, 1), (BATCH, 1)) and bool((probe[name] == probe.position).all())

    made = (name for node in _kept(decoder, layers).nodes for name in node.outputs if name and name not in decoder.data)
    return [name for name in made if all(is_position(name, probe) for probe in probes)]


def _check_ignores_length(layers: Sequence[Attention], positions: Collection[str], near: Probe, longest: int) -> None:
    """Sequences of all lengths share a step, so what is kept of the graph is told that the context is full.

    That suits a table which is cut to the length. A branch between two tables is thereby settled once, as it must be
    for the keys in the cache to stay right.
    """
    decoder = near.decoder
    kept = _kept(decoder, layers, positions)
    if {MASK, *decoder.past}.isdisjoint(kept.captures()):
        return
    full = Probe(decoder, longest, near.position, fixed=positions)
    uses = [name for node in kept.nodes if not decoder.data.isdisjoint(node.outputs) for name in node.reads()]
    for name in dict.fromkeys([*uses, *(info.name for info in kept.outputs)]):
        maker = decoder.maker(name)
        if name in decoder.data or decoder.analysis.is_constant(name) or (maker and maker.op == "If"):
            continue
        if not np.array_equal(near[name], full[name]):
            decoder.refuse(f'"{name}" depends on the length of the past; export the model with {POSITIONS}')


class _Rewriter:
    def __init__(self, probe: Probe, step: Step, context: int) -> None:
        self.probe, self.decoder, self.step = probe, probe.decoder, step
        batch, length = step.tokens.shape
        given = {TOKENS: step.tokens, POSITIONS: step.positions, MASK: E.ones((batch, context))}
        given |= {name: E.zeros((batch, x[0], context - length, x[1])) for name, x in self.decoder.past.items()}
        self.known = {name: given[name].astype(dtype) for name, dtype in self.decoder.types.items()}

    def tensor(self, name: str) -> Expr:
        """Records the nodes that lead to it as they are, in one piece. Nothing is known of its shape."""
        if name not in self.known:
            part, weights = self.decoder.behind([name], self.known), self.decoder.graph.initializers
            part.outputs = [TensorInfo(each) for each in sorted({name, *part.defined()} - self.known.keys())]
            part.initializers = {each: weights[each] for each in part.captures() if each in weights}
            part.inputs = list(map(TensorInfo, part.captures()))
            traced = TracedOp(MODEL, [self.known[x.name] for x in part.inputs], {"graph": part})
            abstracts = [AbstractValue(self.probe.tensors[x.name].dtype, None) for x in part.outputs]
            self.known |= zip((x.name for x in part.outputs), record(traced, abstracts), strict=True)
        return self.known[name]

    def shaped(self, name: str, token_axis: int | None = None) -> Expr:
        """In float32, and as the probe has it but for the batch and the length, if it has tokens."""
        shape = list(self.probe.tensors[name].shape)
        if token_axis is not None:
            shape[0], shape[token_axis] = self.step.tokens._abstract.shape or ()
        x = self.tensor(name)
        return record(TracedOp("Identity", [x]), [AbstractValue(x.dtype, tuple(shape))])[0].astype(FLOAT32)

    def with_heads(self, name: str, size: int) -> Expr:
        """As [batch, length, heads, size]."""
        if self.probe.tensors[name].rank == 4:
            return self.shaped(name, 2).swapaxes(1, 2)
        x = self.shaped(name, 1)
        return x.reshape(*x.shape[:2], x.shape[2] // size, size)

    def attend(self, layer: Attention, scale: float, window: int | None, cap: float | None) -> None:
        heads, size = self.decoder.past[layer.past[0]]
        queries = self.with_heads(layer.queries, size)
        if layer.keys and layer.values:
            keys, values = self.with_heads(layer.keys, size), self.with_heads(layer.values, size)
        else:
            queries, keys, values = (
                queries[:, :, : -2 * heads],
                queries[:, :, -2 * heads : -heads],
                queries[:, :, -heads:],
            )
        sinks = None
        if layer.kind == GROUPED:
            queries, keys = self.prepared(layer, queries, "q"), self.prepared(layer, keys, "k")
            if layer.operand(11) or layer.last.attributes.get("smooth_softmax") == 1:
                sinks = self.shaped(layer.operand(11)) if layer.operand(11) else E.zeros(queries.shape[2])
        new = E.concat([x.astype(self.step.cache_type) for x in (keys, values)], 2)
        if sinks is None:
            y = self.step.attend(queries, new, scale, window, cap)
        else:
            y = self.attend_with_sinks(queries * scale, new, sinks, window, cap)
        result = self.probe.tensors[layer.result]
        y = y if result.rank == 3 else y.reshape(queries.shape).swapaxes(1, 2)
        self.known[layer.result] = y.astype(result.dtype)

    def attend_with_sinks(self, queries: Expr, new: Expr, sinks: Expr, window: int | None, cap: float | None) -> Expr:
        """Each head has one more score, which takes its share of the softmax but has no value."""
        (batch, length, _, size), heads = queries.shape, new.shape[2] // 2
        keys, values = E.split(self.step.remember(new)[:, :, None], 2, axis=1)
        scores = queries.reshape(batch, length, heads, -1, size).transpose(0, 2, 3, 1, 4) @ keys.swapaxes(-1, -2)
        scores = scores if cap is None else E.tanh(scores / cap) * cap
        scores = E.where(self.step.visible(window)[:, None, None], scores, -np.inf)
        column = E.broadcast_to(sinks.reshape(heads, -1, 1, 1), (*scores.shape[:4], 1))
        weights = E.softmax(E.concat([column, scores], 4))[..., 1:]
        return (weights @ values).transpose(0, 3, 1, 2, 4).reshape(batch, length, -1)

    def prepared(self, layer: Attention, x: Expr, role: str) -> Expr:
        """GroupQueryAttention may normalise and rotate the queries and the keys itself."""
        given = layer.last.attributes
        if layer.operand(14) and layer.operand(15):
            epsilon = given.get(f"{role}_norm_epsilon") or given.get("qk_norm_epsilon", 1e-6)
            x = E.rms_norm(x, self.shaped(layer.operand(14 if role == "q" else 15)), eps=epsilon)
        if not given.get("do_rotary"):
            return x
        cos, sin = (E.op("Gather", self.shaped(layer.operand(place)), self.step.positions) for place in (7, 8))
        options = {"interleaved": given.get("rotary_interleaved", 0), "rotary_embedding_dim": 2 * cos.shape[2]}
        return apply("RotaryEmbedding", x.swapaxes(1, 2), cos, sin, **options).swapaxes(1, 2)

    def logits(self, vocabulary: int) -> Expr:
        """The wanted tokens are picked before the last product, where only plain arithmetic follows that."""
        name, is_constant = LOGITS, self.decoder.analysis.is_constant
        while (node := self.decoder.maker(name)) and node.op in (*_PRODUCTS, *_ELEMENTWISE):
            source, *others = [each for each in node.reads() if not is_constant(each)]
            if others or self.probe.tensors[source].shape[:-1] != (BATCH, 1) or source in self.known:
                break
            name = source
            if node.op in _PRODUCTS:
                break
        self.known[name] = self.step.picked(self.shaped(name, 1)).astype(self.probe.tensors[name].dtype)
        y, (batch, picks) = self.tensor(LOGITS), self.step.wanted.shape
        return y.astype(FLOAT32).reshape(batch, picks, vocabulary)
