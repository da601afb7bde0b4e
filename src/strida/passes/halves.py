"""Stores what the contractions read in 16 bits. All arithmetic stays in float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from strida.ir.attention import Attention
from strida.ir.dtypes import FLOAT32, DType, is_half
from strida.ir.primitives import Conv, MatMul, Pool, Raster, in_order
from strida.ir.tensor import Buffer, Tensor
from strida.passes.rewrite import made_by, rewrite

_DATA_OPERANDS = {MatMul: 2, Conv: 2, Pool: 1, Attention: 3}


def _data_operands(op: Buffer) -> Sequence[Tensor]:
    return op.operands[: _DATA_OPERANDS.get(type(op), 0)]


def store_halves(
    results: Sequence[Tensor], half: DType, read_by: Callable[[Buffer], Sequence[Tensor]] = _data_operands
) -> list[Tensor]:
    """Rounds each such tensor once, for all its readers. Inputs, results and other tensors keep their precision."""
    readers = [buffer for buffer in in_order(x.buffer for x in results) if not buffer.constant]
    read = {x.buffer for buffer in readers for x in read_by(buffer)}
    read -= {x.buffer for x in results}

    def rule(buffer: Buffer) -> Tensor | None:
        computed = buffer.pure and not buffer.constant
        if buffer not in read or not computed or as_stored(buffer.tensor).dtype != FLOAT32:
            return None
        if isinstance(buffer, Raster):  # its parts are then written in place, as halves
            parts = tuple(x.cast(half) for x in buffer.operands)
            return replace(buffer, dtype=half, operands=parts).tensor.widen()
        return buffer.tensor.cast(half).widen()

    return rewrite(results, rule)


def as_stored(x: Tensor) -> Tensor:
    """The halves that `x` was widened from, or else `x` itself."""
    parts = made_by(x, "cast") if x.dtype == FLOAT32 else None
    return parts[0] if parts and is_half(parts[0].dtype) else x
