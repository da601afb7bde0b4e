"""The algebra of strided views: a region reads element `offset + sum(index * strides)` of a dense buffer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from strida.ir.guards import surely_at_most
from strida.ir.sizes import Shape, Size, Sym, exact_quotient, hint, product, total, varies_in_run


class Region(NamedTuple):
    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def dense(cls, shape: Sequence[Size]) -> Region:
        strides: list[Size] = []
        step: Size = 1
        for size in reversed(shape):
            strides.append(0 if size == 1 else step)
            step = step * size
        return cls(tuple(shape), tuple(reversed(strides)))

    @classmethod
    def of(cls, axes: Sequence[tuple[Size, Size]], offset: Size = 0) -> Region:
        """From (size, stride) pairs. An axis of size 1 always gets stride 0, so that equal views compare equal."""
        return cls(tuple(size for size, _ in axes), tuple(0 if size == 1 else step for size, step in axes), offset)

    @property
    def axes(self) -> list[tuple[Size, Size]]:
        return list(zip(self.shape, self.strides, strict=True))

    def permuted(self, order: Sequence[int]) -> Region:
        return Region(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order), self.offset)

    @functools.lru_cache(maxsize=1 << 12)  # noqa: B019 (regions are small values)
    def merged(self) -> Region:
        """The same elements in the same order, on as few axes as possible."""
        axes: list[tuple[Size, Size]] = []
        for size, stride in self.axes:
            if size == 1:
                continue
            if axes and axes[-1][1] == size * stride:
                size = size * axes.pop()[0]
            axes.append((size, stride))
        return Region.of(axes, self.offset)

    def is_whole(self, size: Size) -> bool:
        """Whether this reads all of a buffer of `size` elements, in order."""
        return self.merged() == Region.dense((size,)).merged()

    def reshaped(self, shape: Sequence[Size]) -> Region | None:
        """The same elements in the same order under another shape, if strides can say that."""
        axes = self.merged().axes
        left, stride = axes.pop() if axes else (1, 0)
        result: list[tuple[Size, Size]] = []
        for size in reversed(shape):
            result.append((size, stride))
            stride = stride * size
            if not axes:
                continue  # the outermost axis takes all that remains
            if (quotient := exact_quotient(left, size)) is None:
                return None
            left = quotient
            if left == 1:
                left, stride = axes.pop()
        return None if axes else Region.of(result[::-1], self.offset)

    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost in memory. A broadcast axis stays behind the one before it."""
        keys, key = [], -float("inf")
        for stride in self.strides:
            if stride != 0:
                key = -abs(hint(stride))
            keys.append(key)
        return sorted(range(len(keys)), key=keys.__getitem__)

    def inverse(self, size: Size) -> Region | None:
        """If this visits each of `size` elements once: for each element in memory order, when it is visited."""
        merged = self.merged()
        order = merged.memory_order()
        return Region.dense(merged.shape).permuted(order) if merged.permuted(order).is_whole(size) else None


def compose(outer: Region, inner: Region) -> Region | None:
    """Reads through two views at once: `outer` indexes the sequence of elements that `inner` visits.

    The result visits what `outer` does, in the same order, though its axes may be split more finely.
    None means that no strides can say it, as when a reshape cuts across the axes of a transpose.
    """
    digits = inner.merged().axes
    if len(digits) <= 1:
        unit = digits[0][1] if digits else 0
        return Region(outer.shape, tuple(s * unit for s in outer.strides), inner.offset + outer.offset * unit)
    if varies_in_run(outer.offset):
        return None
    # A position in `inner` is a mixed-radix number. Each axis of `outer` must move one digit and never carry.
    weights = Region.dense([size for size, _ in digits]).strides
    start = digits_of(outer.offset, weights)
    low, high = list(start), list(start)
    axes: list[tuple[Size, Size]] = []
    pending = outer.merged().axes
    while pending:
        size, stride = pending.pop()
        if stride == 0:
            axes.append((size, 0))
            continue
        digit, step = next((i, n) for i, each in enumerate(weights) if (n := exact_quotient(stride, each)) is not None)
        radix = digits[digit][0]
        span = exact_quotient(radix, step)
        laps = None if span is None else exact_quotient(size, span)
        # An open number of laps may be 1 in this call, but not in the next.
        if (digit and isinstance(laps, Sym) and hint(step) > 0) or hint((size - 1) * step) >= hint(radix):
            if span is None or laps is None:
                return None
            pending.append((laps, stride * span))
            size = span
        if varies_in_run(step):
            return None
        (high if surely_at_most(1, step) else low)[digit] += (size - 1) * step
        axes.append((size, step * digits[digit][1]))
    spans = zip(low, high, digits, strict=True)
    if not all(surely_at_most(0, a) and surely_at_most(b + 1, radix) for a, b, (radix, _) in spans):
        return None
    offset = inner.offset + total(value * stride for value, (_, stride) in zip(start, digits, strict=True))
    return Region.of(axes[::-1], offset)


def digits_of(position: Size, weights: Shape) -> list[Size]:
    """They add up to `position` in every call, as the last takes all that remains. They may exceed their radix."""
    digits: list[Size] = []
    for weight in weights[:-1]:
        digits.append(0 if hint(position) < hint(weight) else position // weight)
        position = position - digits[-1] * weight
    return [*digits, position]


def common_shape(regions: Sequence[Region], cut: Shape) -> Shape | None:
    """The coarsest shape that refines `cut`, and to which all `regions` (of that many elements) can be reshaped."""
    whole = product(cut)
    spans = {whole}
    for shape in [cut, *(region.merged().shape for region in regions)]:
        spans.update(product(shape[start:]) for start in range(1, len(shape)))
    sizes: list[Size] = []
    below: Size = 1
    for span in sorted(spans - {1}, key=lambda span: (hint(span), span == whole)):
        if (size := exact_quotient(span, below)) is None:
            return None
        sizes.append(size)
        below = span
    return tuple(reversed(sizes)) if below == whole else None
