"""Recognises weights that are small integer codes, with a scale and zero point for each block of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.ir import guards
from strida.ir.dtypes import INT8, UINT8
from strida.ir.regions import common_shape, compose
from strida.ir.tensor import Map, Tensor
from strida.passes.rewrite import scalar_of
from strida.reference import value_of

WORD_BITS = 32
_LONGEST_RUN = 128  # a kernel takes the zero point out of each run's sum, and over longer runs too much would cancel


class Codes(NamedTuple):
    """A weight is `(code - zero) * scale`, plus a minimum if there is one."""

    bits: int
    lowest: int  # the code that is stored as 0
    block: int  # codes that share their parameters
    unsigned: Tensor  # uint8 [depth, columns], less the lowest
    parameters: list[Tensor]  # the scale, zero point and minimum, each [blocks..., columns]

    def longest_run(self, step: int, most: int = _LONGEST_RUN) -> int | None:
        return next((run for run in range(most, 0, -step) if self.block % run == 0), None)


def codes_of(weights: Tensor) -> Codes | None:
    """`weights` is a constant [depth, columns]."""
    parts = _parts(weights)
    if parts is None or parts[0].dtype not in (INT8, UINT8):
        return None
    shape = common_shape([x.region for x in parts], weights.shape)
    if shape is None or len(shape) < 2 or shape[-1] != weights.shape[-1]:
        return None
    codes, *parameters = (Tensor(x.buffer, region) for x in parts if (region := x.region.reshaped(shape)))
    varying = max((axis + 1 for x in parameters for axis in range(len(shape) - 1) if x.region.strides[axis]), default=0)
    bits, lowest = _range(codes)
    unsigned = codes.bitcast(UINT8) + -lowest if lowest else codes.bitcast(UINT8)
    by_block = [x.view([*x.region.axes[:varying], x.region.axes[-1]]) for x in parameters]
    return Codes(bits, lowest, math.prod(map(guards.static, shape[varying:-1])), unsigned, by_block)


def _parts(x: Tensor) -> Sequence[Tensor] | None:
    """The codes and the parameters, each in the order of `x`'s elements."""
    while copied := operands_of(x, "copy"):
        (x,) = copied
    if terms := operands_of(x, "add"):
        parts = operands_of(terms[0], "dequantize")
        return parts and [*parts, terms[1]]
    return operands_of(x, "dequantize")


def operands_of(x: Tensor, op: str) -> list[Tensor] | None:
    """Unlike `made_by`, it may split the axes of `x`, as blocks do."""
    if not isinstance(x.buffer, Map) or x.buffer.op != op:
        return None
    found = [Tensor(y.buffer, region) for y in x.buffer.operands if (region := compose(x.region, y.region))]
    return found if len(found) == len(x.buffer.operands) else None


def _range(codes: Tensor) -> tuple[int, int]:
    """The fewest bits that hold the codes, and the lowest code of that width. Unpacked fields need not be read."""
    low, high = 0, _possible_bits(codes)
    if high == 255:
        values = value_of(codes.unbroadcast())
        low, high = int(values.min()), int(values.max())
    ranges = ((bits, -(1 << bits - 1) if low < 0 else 0) for bits in range(2, 9))
    return next((bits, lowest) for bits, lowest in ranges if lowest <= low and high < lowest + (1 << bits))


def _possible_bits(x: Tensor) -> int:
    """Those of a byte that can be set, going by the masks and shifts that made it."""
    if x.dtype != UINT8:
        return 255
    if (number := scalar_of(x)) is not None:
        return int(number)
    match x.buffer:
        case Map(op="copy", operands=(a,)):
            return _possible_bits(a)
        case Map(op="and", operands=(a, b)):
            return _possible_bits(a) & _possible_bits(b)
        case Map(op="or", operands=(a, b)):
            return _possible_bits(a) | _possible_bits(b)
        case Map(op="shl", operands=(a, b)) if (shift := scalar_of(b)) is not None:
            return _possible_bits(a) << int(shift) & 255
    return 255
