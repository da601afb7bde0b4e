"""Recognises weights that are small integer codes, with a scale and zero point for each run of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.ir import guards
from strida.ir.dtypes import INT8, UINT8
from strida.ir.regions import common_shape, compose
from strida.ir.tensor import Map, Tensor
from strida.passes.rewrite import made_by, scalar_of
from strida.reference import value_of

_LONGEST_RUN = 128  # a kernel takes the zero point out of each run's sum, and over longer runs too much would cancel
WORD_BITS = 32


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
    parts = _parts(weights)
    if parts is None or parts[0].dtype not in (INT8, UINT8):
        return None
    shape = common_shape([x.region for x in parts], weights.shape)
    if shape is None or len(shape) < 2 or shape[-1] != weights.shape[-1]:
        return None
    codes, *parameters = (Tensor(x.buffer, region) for x in parts if (region := x.region.reshaped(shape)))
    varying = max((axis + 1 for x in parameters for axis in range(len(shape) - 1) if x.region.strides[axis]), default=0)
    (depth, columns), block = map(guards.static, weights.shape), math.prod(map(guards.static, shape[varying:-1]))
    bits, lowest = _range(codes)
    runs = [run for run in range(_LONGEST_RUN, 0, -WORD_BITS // bits) if block % run == 0]
    if not runs:
        return None

    def for_each_run(x: Tensor) -> Tensor:
        *axes, across = x.region.axes
        return x.view([*axes[:varying], (block // runs[0], 0), across]).reshape((depth // runs[0], columns))

    unsigned = codes.bitcast(UINT8) + -lowest if lowest else codes.bitcast(UINT8)
    fields = unsigned.reshape((depth * bits // 8, 8 // bits, columns))
    packed = fields.select(1, 0)
    for field in range(1, 8 // bits):
        packed = packed + fields.select(1, field) * (1 << field * bits)
    return CodedMatrix(Coding(bits, lowest, runs[0]), packed, list(map(for_each_run, parameters)))


def _parts(x: Tensor) -> Sequence[Tensor] | None:
    """The codes and the parameters, each in the order of `x`'s elements."""
    while copied := _operands(x, "copy"):
        (x,) = copied
    if terms := _operands(x, "add"):
        parts = _operands(terms[0], "dequantize")
        return parts and [*parts, terms[1]]
    return _operands(x, "dequantize")


def _operands(x: Tensor, op: str) -> list[Tensor] | None:
    """Unlike `made_by`, it may split the axes of `x`, as blocks do."""
    if not isinstance(x.buffer, Map) or x.buffer.op != op:
        return None
    found = [Tensor(y.buffer, region) for y in x.buffer.operands if (region := compose(x.region, y.region))]
    return found if len(found) == len(x.buffer.operands) else None


def _range(codes: Tensor) -> tuple[int, int]:
    """The fewest bits that hold the codes, and the lowest code of that width. Unpacked fields need not be read."""
    masked = made_by(codes, "and")
    if masked and codes.dtype == UINT8 and (mask := scalar_of(masked[1])) is not None:
        low, high = 0, mask
    else:
        values = value_of(codes.unbroadcast())
        low, high = int(values.min()), int(values.max())
    ranges = ((bits, -(1 << bits - 1) if low < 0 else 0) for bits in (2, 4, 8))
    return next((bits, lowest) for bits, lowest in ranges if lowest <= low and high < lowest + (1 << bits))
