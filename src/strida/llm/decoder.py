"""The one transformer decoder that all the families are."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from strida import expr as E
from strida.expr import Expr
from strida.expr.recording import apply, borrowed
from strida.ir.dtypes import DType
from strida.ir.graph import Graph
from strida.llm.architecture import Architecture, Layer, Rotary, Weights
from strida.llm.step import Step
from strida.ops.library.gguf import values_in

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "silu": E.silu,
    "gelu": E.gelu,
    "gelu_tanh": functools.partial(E.gelu, approximate="tanh"),
}


def decoder_graph(architecture: Architecture, weights: Weights, cache_type: DType) -> Graph:
    step = Step(cache_type)
    return step.graph(_Decoder(architecture, weights, step).logits())


class _Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, step: Step) -> None:
        self.settings, self.weights, self.step = architecture, weights, step
        self.angles: dict[Rotary, tuple[Expr, Expr]] = {}

    def logits(self) -> Expr:
        settings, step, embedding = self.settings, self.step, self.weight("embedding")
        x = embedding[step.tokens]
        if settings.embedding_scale != 1:
            x = x * settings.embedding_scale
        if "positions" in self.weights:
            x = x + self.weight("positions")[step.positions]
        for number, layer in enumerate(settings.layers):
            x = self.residual(x, f"{number}.attention", functools.partial(self.attention, number, layer))
            if number == len(settings.layers) - 1:  # the other tokens have left all that matters in the cache
                x = step.picked(x)
            x = self.residual(x, f"{number}.mlp", functools.partial(self.mlp, number))
        x = self.norm(x, "norm")
        logits = self.linear(x, "output") if "output" in self.weights else x @ embedding.T
        return logits if settings.logit_cap is None else E.tanh(logits / settings.logit_cap) * settings.logit_cap

    def weight(self, *names: str) -> Expr:
        """In float32, with the rows of each in turn. The compiler keeps a large matrix as small as it is stored."""
        parts = [self.weights[name] for name in names]
        stored = E.concat([borrowed(part.data) for part in parts]) if len(parts) > 1 else borrowed(parts[0].data)
        if (format := parts[0].format) is None:
            return stored.astype("float32")
        shape = [stored.shape[0], values_in(format, parts[0].data.shape[1])]
        return apply("DequantizePacked", stored, format=format, shape=shape)

    def linear(self, x: Expr, *names: str) -> Expr:
        y = x @ self.weight(*names).T
        return y + self.weight(*(f"{name}.bias" for name in names)) if f"{names[0]}.bias" in self.weights else y

    def projections(self, x: Expr, *names: str) -> list[Expr]:
        """Neighbours that are stored alike share a product."""

        def storage(name: str) -> object:
            return self.weights[name].format, self.weights[name].data.dtype, f"{name}.bias" in self.weights

        results = []
        for _, alike in itertools.groupby(names, storage):
            y = self.linear(x, *(joined := list(alike)))
            borders = itertools.accumulate((len(self.weights[name].data) for name in joined), initial=0)
            results += [y[..., start:end] for start, end in itertools.pairwise(borders)]
        return results

    def norm(self, x: Expr, name: str) -> Expr:
        if name not in self.weights:
            return x
        if self.settings.norm == "rms":
            return E.rms_norm(x, self.weight(name), eps=self.settings.norm_epsilon)
        bias = self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else None
        return E.layer_norm(x, self.weight(name), bias, eps=self.settings.norm_epsilon)

    def residual(self, x: Expr, name: str, block: Callable[[Expr], Expr]) -> Expr:
        return x + self.norm(block(self.norm(x, f"{name}_norm")), f"{name}_output_norm")

    def attention(self, number: int, layer: Layer, x: Expr) -> Expr:
        settings, names = self.settings, [f"{number}.{name}" for name in ("query", "key", "value")]
        queries, keys, values = (y.reshape(*x.shape[:2], -1, settings.head_size) for y in self.projections(x, *names))
        queries = self.rotated(self.norm(queries, f"{number}.query_norm"), layer.rotary)
        keys = self.rotated(self.norm(keys, f"{number}.key_norm"), layer.rotary)
        new = E.concat([y.astype(self.step.cache_type) for y in (keys, values)], 2)
        y = self.step.attend(queries, new, settings.attention_scale, layer.window, settings.score_cap)
        return self.linear(y, f"{number}.attention_output")

    def rotated(self, x: Expr, rotary: Rotary | None) -> Expr:
        if rotary is None:
            return x
        if rotary not in self.angles:
            angles = self.step.positions[:, :, None].astype("float32") * np.array(rotary.frequencies, "float32")
            self.angles[rotary] = E.cos(angles) * rotary.magnitude, E.sin(angles) * rotary.magnitude
        options = {"interleaved": int(rotary.interleaved), "rotary_embedding_dim": 2 * len(rotary.frequencies)}
        return apply("RotaryEmbedding", x.swapaxes(1, 2), *self.angles[rotary], **options).swapaxes(1, 2)

    def mlp(self, number: int, x: Expr) -> Expr:
        if f"{number}.router" in self.weights:
            return self.experts(number, x.reshape(-1, x.shape[-1])).reshape(x.shape)
        activation, up = _ACTIVATIONS[self.settings.activation], self.linear(x, f"{number}.up")
        gated = f"{number}.gate" in self.weights
        y = activation(self.linear(x, f"{number}.gate")) * up if gated else activation(up)
        return self.linear(y, f"{number}.down")

    def experts(self, number: int, x: Expr) -> Expr:
        settings, scores = self.settings, self.linear(x, f"{number}.router")
        matrices = (self.weight(f"{number}.{part}") for part in ("gate", "down", "up"))
        gate, down, up = (whole.reshape(scores.shape[1], -1, whole.shape[1]) for whole in matrices)
        options: dict[str, Any] = {
            "k": settings.experts_per_token,
            "normalize_routing_weights": int(settings.normalizes_experts),
            "activation_type": {"gelu": "gelu_erf", "gelu_tanh": "gelu"}.get(settings.activation, settings.activation),
        }
        y: Expr = E.op("com.microsoft::MoE", x, scores, gate, None, down, None, up, **options)
        return y
