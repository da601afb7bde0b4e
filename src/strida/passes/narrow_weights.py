"""Rounds float32 weights to float16, for those who need the space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strida import tuning
from strida.ir.dtypes import FLOAT16, FLOAT32
from strida.ir.primitives import Conv, MatMul
from strida.ir.sizes import hint
from strida.ir.tensor import Buffer, Map, Tensor, constant
from strida.passes.contractions import is_compressed
from strida.passes.rewrite import rewrite
from strida.reference import value_of


def narrow_weights(results: Sequence[Tensor]) -> list[Tensor]:
    """Of contractions, and large tables that are looked up. Those beyond float16's range stay as they are."""
    narrowed: dict[Buffer, Buffer] = {}

    def narrow(x: Tensor) -> Tensor:
        if x.buffer not in narrowed:
            values = value_of(x.buffer.tensor)
            fits = np.abs(values).max(initial=0) <= np.finfo(FLOAT16).max
            narrowed[x.buffer] = constant(values.astype(FLOAT16, order="C")).widen().buffer if fits else x.buffer
        return Tensor(narrowed[x.buffer], x.region)

    def rule(op: Buffer) -> Tensor | None:
        is_lookup = isinstance(op, Map) and op.op == "gather"
        if op.constant or not (is_lookup or isinstance(op, MatMul | Conv)):
            return None
        operands, place = list(op.operands), 0 if is_lookup else 1
        x = operands[place]
        if not x.buffer.constant or x.dtype != FLOAT32 or is_compressed(x):
            return None
        if hint(x.buffer.size) < (tuning.FEWEST_LOOKED_UP if is_lookup else tuning.FEWEST_NARROWED):
            return None
        operands[place] = narrow(x)
        return replace(op, operands=tuple(operands)).tensor

    return rewrite(results, rule)
