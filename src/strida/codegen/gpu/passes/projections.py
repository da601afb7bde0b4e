"""Computes attention's queries, keys and values in one batched matmul, where they are projections of one tensor."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from strida.ir import build
from strida.ir.attention import Attention
from strida.ir.primitives import MatMul, in_order
from strida.ir.tensor import Buffer, Tensor
from strida.passes.contractions import is_compressed, per_channel
from strida.passes.rewrite import count_uses, is_whole, made_by, rewrite


def merge_projections(results: Sequence[Tensor]) -> list[Tensor]:
    uses = count_uses(results)
    layers: dict[Buffer, tuple[MatMul, Tensor]] = {}
    families: dict[object, list[Buffer]] = defaultdict(list)
    for op in in_order(x.buffer for x in results):
        for x in op.operands[:3] if isinstance(op, Attention) else ():
            if x.buffer not in layers and (layer := _layer(x.buffer, uses)):
                product, _ = layers[x.buffer] = layer
                families[product.operands[0], product.shape, product.scope].append(x.buffer)
    family_of = {member: family for family in families.values() if len(family) > 1 for member in family}
    merged: dict[Buffer, Tensor] = {}

    def rule(buffer: Buffer) -> Tensor | None:
        if buffer in family_of and buffer not in merged:
            family, left = family_of[buffer], layers[buffer][0].operands[0]
            weights = _stacked([layers[member][0].operands[1].unbroadcast() for member in family])
            biases = _stacked(
                [layers[member][1].broadcast((1,) * (left.rank - 1) + weights.shape[-1:]) for member in family]
            )
            together = build.matmul(left, weights) + biases
            merged.update({member: together.select(0, number) for number, member in enumerate(family)})
        return merged.get(buffer)

    return rewrite(results, rule)


def _layer(buffer: Buffer, uses: Counter[Buffer]) -> tuple[MatMul, Tensor] | None:
    """The matmul by a matrix of weights, and the bias, of which `buffer` is the sum."""
    x, bias = made_by(buffer.tensor, "add") or (buffer.tensor, build.full(buffer.shape, 0, buffer.dtype))
    product = x.buffer
    if not isinstance(product, MatMul) or product.constant or not is_whole(x) or product.scope is not buffer.scope:
        return None
    weights, vector = product.operands[1].unbroadcast(), per_channel(bias, product)
    plain = weights.is_constant and not is_compressed(weights) and weights.shape[-2:] == product.operands[1].shape[-2:]
    alone = (product is buffer or uses[product] == 1) and all(size == 1 for size in weights.shape[:-2])
    return (product, vector) if plain and alone and vector is not None else None


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return build.concat([x.unsqueeze(0) for x in parts], 0)
