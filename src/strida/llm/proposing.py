"""Sampling as part of a decoder's graph, so that a GPU sends one number for each token and not all the logits.

It draws from the whole distribution, and then asks whether top-k, top-p and min-p would keep that token, which needs no
sorting. If it cannot be sure, the host decides, and draws again among the kept tokens. Together that is exact.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida import expr as E
from strida.expr import Expr
from strida.expr.assembly import graph_of
from strida.expr.dimensions import Dim
from strida.ir.graph import Graph, Node
from strida.ir.graph_builder import Names
from strida.ir.rename import all_names, inline
from strida.llm.prediction import Draw

_MIXING_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))  # shifts and factors of MurmurHash3's finaliser


def with_proposals(decoder: Graph) -> Graph:
    """Adds the input "draws" and the output "proposals". A token that is in doubt comes as its complement."""
    logits = E.input("logits", ("batch", "picks", "vocabulary"))
    sampler = graph_of({"proposals": _proposals(logits[:, -1], E.input("draws", ("batch", len(Draw._fields))))}, {})
    inputs, outputs = [*decoder.inputs, sampler.inputs[1]], [*decoder.outputs, *sampler.outputs]
    graph = replace(decoder, inputs=inputs, outputs=outputs, nodes=list(decoder.nodes))
    (result,) = inline(sampler, ["logits", "draws"], graph, Names(all_names(graph) | {"proposals"}))
    graph.nodes.append(Node("Identity", [result], ["proposals"]))
    return graph


def _proposals(logits: Expr, draws: Expr) -> Expr:
    temperature, top_k, top_p, min_p, seed = (draws[:, n : n + 1] for n in range(len(Draw._fields)))
    token = E.argmax(logits + temperature * _gumbel(seed, logits.shape[1]), 1, keepdims=True)
    peak, drawn = logits.max(1, keepdims=True), E.take_along_axis(logits, token, 1)
    weights, own = (E.exp((x - peak) / E.where(temperature > 0, temperature, 1)) for x in (logits, drawn))
    rank, ahead = (E.where(logits > drawn, x, 0).sum(1, keepdims=True) for x in (np.float32(1), weights))
    # Top-p is a share of what top-k keeps, and all that is known of that is the part down to this token.
    total = E.where(top_k > 0, ahead + own, weights.sum(1, keepdims=True))
    is_kept = ((top_k == 0) | (rank < top_k)) & ((rank == 0) | (ahead < top_p * total)) & (own >= min_p)
    return E.where(is_kept & (abs(peak) < np.inf), token, -1 - token)[:, 0]


def _gumbel(seed: Expr, count: Dim) -> Expr:
    """Noise under which the largest logit is a draw from their softmax. It depends on nothing else in the batch."""
    bits = _mixed(_mixed(seed.astype("uint32")) + _mixed(E.arange(count).astype("uint32")))
    share = (bits.astype("float32") + 0.5) * 2.0**-32
    # The small shares win, and a GPU's logarithm is coarse near 1.
    return -E.log(E.where(share < 1e-2, share * (1 + share / 2), -E.log(1 - share)))


def _mixed(bits: Expr) -> Expr:
    for shift, factor in _MIXING_ROUNDS:
        bits = E.op("BitwiseXor", bits, E.op("BitShift", bits, np.uint32(shift), direction="RIGHT")) * np.uint32(factor)
    return bits
