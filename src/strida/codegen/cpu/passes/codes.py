"""Packs quantised weights for products in floats: each word holds successive codes of one column."""

from __future__ import annotations

from typing import NamedTuple

from strida.codegen.codes import WORD_BITS, codes_of
from strida.ir.tensor import Tensor


class Coding(NamedTuple):
    bits: int
    lowest: int  # the code that is stored as 0
    run: int  # codes that share their parameters; they fill whole words


class CodedMatrix(NamedTuple):
    """A weight is `(code - zero) * scale`, plus a minimum if there is one."""

    coding: Coding
    packed: Tensor  # uint8 [depth * bits / 8, columns], the first code in the lowest bits
    parameters: list[Tensor]  # the scale, zero point and minimum, each [runs, columns]


def as_coded(weights: Tensor) -> CodedMatrix | None:
    """`weights` is a constant [depth, columns]."""
    if (codes := codes_of(weights)) is None:
        return None
    (depth, columns), bits = weights.shape, 1 << (codes.bits - 1).bit_length()
    if (run := codes.longest_run(WORD_BITS // bits)) is None:
        return None

    def for_each_run(x: Tensor) -> Tensor:
        *axes, across = x.region.axes
        return x.view([*axes, (codes.block // run, 0), across]).reshape((depth // run, columns))

    fields = codes.unsigned.reshape((depth * bits // 8, 8 // bits, columns))
    packed = fields.select(1, 0)
    for field in range(1, 8 // bits):
        packed = packed + fields.select(1, field) * (1 << field * bits)
    return CodedMatrix(Coding(bits, codes.lowest, run), packed, list(map(for_each_run, codes.parameters)))
