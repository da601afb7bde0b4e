"""Mixtures of experts. Only the experts that a token has chosen are computed, each on just its own tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from strida.errors import ModelError, UnsupportedError
from strida.ir import build, flow, guards
from strida.ir.dtypes import UINT8
from strida.ir.graph import Node
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor, apply, as_tensor
from strida.ops.library.elementwise import gelu, relu, swish
from strida.ops.library.indexing import top_k, true_positions
from strida.ops.library.microsoft.quantized import bit_fields, unpacked
from strida.ops.registry import MICROSOFT, operator

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "silu": swish,
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "geglu": lambda x: gelu(x, approximate="tanh"),
    "gelu_erf": gelu,  # Strida's own, for its language models
}
_GATED = ("swiglu", "geglu")
_HALVES = 2  # the swiglu_fusion that has all gates first
# The functions below read these from the node.
_ATTRIBUTES = (
    "activation_alpha", "activation_beta", "activation_type", "k", "normalize_routing_weights", "swiglu_fusion",
    "swiglu_limit", "swiglu_limit_after_activation", "use_sparse_mixer",
)  # fmt: skip


class _Layer(NamedTuple):
    weights: Tensor  # [experts, outputs, inputs]
    bias: Tensor | None  # [experts, outputs]

    def of(self, expert: Tensor, x: Tensor) -> Tensor:
        y = build.matmul(x, build.take(self.weights, expert, 0).transpose((1, 0)))
        return y if self.bias is None else y + build.take(self.bias.reshape(self.weights.shape[:2]), expert, 0)


@operator("MoE", domain=MICROSOFT, widen=True, ignored=_ATTRIBUTES)
def mixture(
    x: Tensor,
    scores: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_bias: Tensor | None = None,
    *,
    node: Node,
) -> Tensor:
    layers = [_Layer(first, first_bias), _Layer(second, second_bias)]
    layers += [] if third is None else [_Layer(third, third_bias)]
    return _mixed(x, scores, build.softmax(scores, -1), layers, node.attributes)


@operator("QMoE", domain=MICROSOFT, widen=True, ignored=[*_ATTRIBUTES, "accuracy_level", "block_size"])
def quantized_mixture(
    x: Tensor,
    scores: Tensor,
    *rest: Tensor | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    node: Node,
) -> Tensor:
    """`rest` has the codes, scales and bias of three layers, their zero points, and the experts' shares."""
    if quant_type != "int" or any(each is not None for each in rest[13:]):
        raise UnsupportedError(f'only weights that are integers are supported, and quant_type is "{quant_type}"')
    if weights_prepacked == 1:
        raise UnsupportedError("weights that are prepacked for a GPU are not supported")
    rest, layers = (*rest, *[None] * 13), []
    for number, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        codes, scales, bias = rest[3 * number : 3 * number + 3]
        if codes is not None and scales is not None:
            layers.append(_Layer(_dequantized(codes, scales, rest[9 + number], bits or expert_weight_bits), bias))
        elif number < 2 or codes is not None:
            raise ModelError(f"fc{number + 1} needs weights and scales")
    if rest[12] is not None:
        return _mixed(x, scores, rest[12], layers, node.attributes)
    # onnxruntime's CPU takes the softmax over the chosen experts alone, whatever the attribute says.
    return _mixed(x, scores, build.softmax(scores, -1), layers, node.attributes | {"normalize_routing_weights": 1})


def _dequantized(packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    """There is a scale for each output, or for each block of its inputs."""
    if packed.rank != 3 or scales.rank not in (2, 3) or not all(map(guards.equal, packed.shape[:2], scales.shape)):
        raise ModelError(f"the weights {list(packed.shape)} and their scales {list(scales.shape)} do not fit")
    codes, blocks = bit_fields(packed, bits), product(scales.shape[2:])
    if zeros is None:
        zeros = as_tensor(2 ** (bits - 1), UINT8)
    else:
        zeros = unpacked(zeros, bits, scales.shape[-1]).reshape((*packed.shape[:2], blocks, 1, 1))
    codes = codes.reshape((*packed.shape[:2], blocks, packed.shape[2] // blocks, 8 // bits))
    weights = build.dequantize(codes, scales.reshape((*packed.shape[:2], blocks, 1, 1)), zeros)
    return weights.reshape((*packed.shape[:2], packed.shape[2] * (8 // bits)))


def _mixed(x: Tensor, scores: Tensor, shares: Tensor, layers: list[_Layer], given: Mapping[str, Any]) -> Tensor:
    """`scores` choose each token's experts, and their `shares` weigh what they give. Both are [tokens, experts]."""
    if given.get("use_sparse_mixer"):
        raise UnsupportedError("use_sparse_mixer is not supported")
    rows = x.reshape((product(x.shape[:-1]), x.shape[-1]))
    for each in (scores, shares):
        if each.rank != 2 or not guards.match(each.shape[0], rows.shape[0]):
            raise ModelError(f"the router gives {list(each.shape)}, not a row for each token of {list(x.shape)}")
    count, k = scores.shape[1], given.get("k", 1)
    for weights, _ in layers:
        if weights.rank != 3 or not guards.equal(weights.shape[0], count):
            raise ModelError(f"the weights {list(weights.shape)} are not a matrix for each of {count} experts")
    if k < 1 or not guards.equal(layers[1].weights.shape[1], x.shape[-1]):
        raise ModelError(f"k must be positive, and fc2 must have {x.shape[-1]} outputs")
    if x.is_empty:
        return x
    chosen = top_k(scores, k)[1]
    shares = build.gather(shares, {1: chosen})
    if given.get("normalize_routing_weights"):
        shares = shares / build.reduce("add", shares, [1])
    chosen, shares = (each.reshape((each.size,)) for each in (chosen, shares))
    busy = true_positions(build.reduce("max", chosen.unsqueeze(1).eq(build.arange(count)), [0], keep=False))

    def add_next(done: Size, carried: list[Tensor]) -> flow.Trip:
        expert = busy.select(0, done)
        places = true_positions(chosen.eq(expert))
        own = build.take(rows, places / k, 0)
        hidden = _activated([layer.of(expert, own) for layer in layers[::2]], given)
        y = layers[1].of(expert, hidden) * build.take(shares, places, 0).unsqueeze(1)
        indices = [(places / k).unsqueeze(1), build.coordinates(y.shape, 1)]
        return flow.Trip([build.scatter(carried[0], indices, y, "add", distinct=True)])

    return flow.loop(add_next, [build.full(rows.shape, 0, x.dtype)], busy.size)[0][0].reshape(x.shape)


def _activated(parts: list[Tensor], given: Mapping[str, Any]) -> Tensor:
    """`parts` are the results of fc1, and of any fc3. The first is activated, and the second multiplies it."""
    name, fusion = given.get("activation_type", "relu"), given.get("swiglu_fusion", 0)
    if name not in (*_ACTIVATIONS, *_GATED):
        raise UnsupportedError(f'the activation "{name}" is not supported')
    if name in _GATED and len(parts) == 1:  # before swiglu_fusion existed, they were always interleaved
        rows, half = parts[0].shape[0], parts[0].shape[1] // 2
        pairs = parts[0].reshape((rows, 2, half) if fusion == _HALVES else (rows, half, 2))
        parts = [pairs.select(1 if fusion == _HALVES else 2, side) for side in range(2)]
    if name != "swiglu":
        return _ACTIVATIONS[name](parts[0]) * parts[1] if parts[1:] else _ACTIVATIONS[name](parts[0])
    limit, alpha = given.get("swiglu_limit", math.inf), given.get("activation_alpha", 1.0)
    if given.get("swiglu_limit_after_activation"):
        gate = apply("min", swish(parts[0], alpha=alpha), limit)
    else:
        gate = swish(apply("min", parts[0], limit), alpha=alpha)
    return gate * (build.clip(parts[1], -limit, limit) + float(given.get("activation_beta", 0)))
