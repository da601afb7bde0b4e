"""Packs quantised weights about as small as their file has them, for kernels that unpack four codes at a time.

A code's bits lie in one or two planes. Within a run, the lowest field of each of a plane's bytes holds the first
codes, the next field the next ones, and so on. So a shift and a mask turn a word into four neighbouring codes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from strida.codegen.codes import WORD_BITS, Codes, operands_of
from strida.codegen.kernel.ir import Value
from strida.ir.dtypes import DType, is_float
from strida.ir.regions import common_shape
from strida.ir.sizes import hint, product
from strida.ir.tensor import Tensor
from strida.passes.rewrite import scalar_of

GROUP = 4  # codes, one in each byte of a word
_PLANES = ((2,), (4,), (4, 1), (4, 2), (8,))  # the bits of a code in each, from the lowest


class Factor(NamedTuple):
    """An array with a value for each column and each so many `runs`."""

    dtype: DType
    runs: int


class Layout(NamedTuple):
    """A weight is `(code - zero) * scale + minimum`, where each of the three is a product of factors."""

    run: int
    planes: tuple[int, ...]
    scale: tuple[Factor, ...]
    zero: tuple[Factor, ...]
    minimum: tuple[Factor, ...]
    extra_zero: int  # adds to the zero point, which is nothing else if all the blocks share it

    @property
    def factors(self) -> tuple[Factor, ...]:
        return *self.scale, *self.zero, *self.minimum

    @property
    def words(self) -> list[int]:
        """Of a run, in each plane."""
        return [self.run * bits // WORD_BITS for bits in self.planes]

    def groups(self, word_at: Callable[[int, int], Value]) -> Iterator[tuple[int, Value]]:
        """The number of each group in a run, and its codes as bytes. `word_at` takes a plane and a word's number."""
        for word in range(self.words[0]):
            lowest = word_at(0, word)
            for group in range(word, self.run // GROUP, self.words[0]):
                codes = _field(lowest, self.planes[0], group // self.words[0], 0)
                for bits, count in zip(self.planes[1:], self.words[1:], strict=True):
                    codes |= _field(word_at(1, group % count), bits, group // count, self.planes[0])
                yield group, codes

    def parameters(self, factors: Sequence[Value]) -> tuple[Value, Value | None]:
        """The scale, and what is added to the scaled code. That leaves out a zero point that all the blocks share."""
        remaining = iter(factors)
        scale, zero, minimum = ([next(remaining) for _ in term] for term in (self.scale, self.zero, self.minimum))
        step = math.prod(scale[1:], start=scale[0])
        terms = [(-float(self.extra_zero) - x) * step for x in zero]
        terms += [math.prod(minimum[1:], start=first) for first in minimum[:1]]
        return step, sum(terms[1:], terms[0]) if terms else None

    @property
    def shared_zero(self) -> int:
        return 0 if self.zero else self.extra_zero


class Packed(NamedTuple):
    layout: Layout
    planes: list[Tensor]  # uint8 [columns, words, GROUP]
    factors: list[Tensor]  # [columns, values]


def packed(codes: Codes, run: int, signed_bytes: bool = False) -> Packed:
    """`run` is a multiple of 16 that divides the block. `signed_bytes` stores codes of 8 bits with a sign."""
    planes = next(bits for bits in _PLANES if sum(bits) >= codes.bits and run * bits[-1] % WORD_BITS == 0)
    shift, columns = 128 if signed_bytes and planes == (8,) else 0, hint(codes.unsigned.shape[-1])
    scale, zero, *minimum = codes.parameters
    shared = scalar_of(zero)
    terms = _factors(scale), [zero] if shared is None else [], [x for each in minimum for x in _factors(each)]
    stored = [[_stored(x, columns, codes.block // run) for x in term] for term in terms]
    scales, zeros, minima = (tuple(factor for factor, _ in term) for term in stored)
    layout = Layout(run, planes, scales, zeros, minima, (shared or 0) - codes.lowest - shift)
    by_column = codes.unsigned.move_axis(-1, 0)
    return Packed(layout, _planes(by_column ^ shift if shift else by_column, layout), [x for t in stored for _, x in t])


def _factors(x: Tensor) -> list[Tensor]:
    """Small tensors whose product is `x`. A scale in 16 bits, or that is a count of a larger one, stays so."""
    if parts := operands_of(x, "mul"):
        return [*_factors(parts[0]), *_factors(parts[1])]
    if (parts := operands_of(x, "neg")) and is_float((found := _factors(parts[0]))[0].dtype):
        return [-found[0], *found[1:]]
    if (parts := operands_of(x, "cast")) and parts[0].dtype.itemsize < x.dtype.itemsize and parts[0].dtype.kind != "b":
        return parts
    return [x]


def _stored(x: Tensor, columns: int, runs: int) -> tuple[Factor, Tensor]:
    """A value for each block and column, as [columns, values]. A block has so many `runs`."""
    flat = (x.size // columns, columns)
    shape = common_shape([x.region], flat)
    *axes, across = (x := x.reshape(shape if shape and shape[-1] == columns else flat)).region.axes
    while axes and axes[-1][1] == 0:
        runs *= hint(axes.pop()[0])
    values = x.view([across, *axes]).reshape((columns, product(size for size, _ in axes)))
    return Factor(x.dtype, runs), values


def _planes(codes: Tensor, layout: Layout) -> list[Tensor]:
    columns, runs, planes = codes.shape[0], product(codes.shape[1:]) // layout.run, []
    for number, (bits, words) in enumerate(zip(layout.planes, layout.words, strict=True)):
        part = codes >> layout.planes[0] if number else codes & (1 << bits) - 1 if layout.planes[1:] else codes
        fields = part.reshape((columns, runs, 8 // bits, words * GROUP))
        joined = fields.select(2, 0)
        for field in range(1, 8 // bits):
            joined = joined + fields.select(2, field) * (1 << field * bits)
        planes.append(joined.reshape((columns, runs * words, GROUP)))
    return planes


def _field(words: Value, bits: int, field: int, position: int) -> Value:
    """One field of each byte, moved to begin at the bit `position`."""
    if bits == 8:
        return words
    shift = field * bits - position
    moved = words >> shift if shift > 0 else words << -shift if shift else words
    return moved & ((1 << bits) - 1 << position) * 0x01010101
