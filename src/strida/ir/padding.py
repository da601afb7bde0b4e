"""Explicit padding, and an image's windows as a view of it."""

from __future__ import annotations

from collections.abc import Sequence

from strida.ir import build, guards
from strida.ir.primitives import Sliding, Window
from strida.ir.sizes import Size, round_up
from strida.ir.tensor import Operand, Tensor


def extended(x: Tensor, axis: int, multiple: int, fill: Operand = 0) -> Tensor:
    """`x` padded at the end of `axis`, to a multiple of `multiple`."""
    after: list[Size] = [0] * x.rank
    size = x.shape[axis]
    # An open size always gets some padding, or one that happens to be a multiple would need a plan of its own.
    after[axis] = round_up(size if isinstance(size, int) or multiple == 1 else size + 1, multiple) - size
    return build.pad(x, [0] * x.rank, after, fill)


def contiguous_rows(x: Tensor, multiple: int = 1, fill: Operand = 0) -> Tensor:
    """`x` with its last axis contiguous in memory, and padded to a multiple of `multiple`."""
    if x.shape[-1] != 1 and x.region.strides[-1] != 1:
        x = x.copy()
    x = extended(x, -1, multiple, fill)
    return x if x.shape[-1] == 1 or x.region.strides[-1] == 1 else x.copy()


def padded_for(image: Tensor, window: Window, sizes: Sequence[Size], fill: Tensor, multiple: int = 1) -> Tensor:
    """An image [N, spatial..., C] with its padding made explicit, so that every window lies inside.

    Its channels are contiguous, and padded to a multiple of `multiple`.
    """
    before: list[Size] = [0] * image.rank
    after: list[Size] = [0] * image.rank
    for axis, (count, taps, stride, gap, front) in enumerate(zip(sizes, *window, strict=True), 1):
        before[axis] = guards.larger(front, 0)
        size = guards.larger(image.shape[axis] + front - before[axis], 0)
        image = image.slice(axis, before[axis] - front, size)  # a negative pad crops
        excess = (count - 1) * stride + (taps - 1) * gap + 1 - before[axis] - size
        # With open sizes the excess varies a little from call to call; a pad that is always enough needs no guard.
        generous = (taps - 1) * gap + stride
        after[axis] = max(excess, 0) if isinstance(excess, int) else guards.larger(generous, excess)
    return contiguous_rows(build.pad(contiguous_rows(image, multiple, fill), before, after, fill))


def windows(image: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    """[..., spatial..., C] as [..., sizes..., taps..., C], for windows that all lie inside from the first pixel on."""
    axes, rank = image.region.axes, len(sizes)
    strides = image.region.strides[-rank - 1 : -1]
    slides = [(size, stride * step) for size, stride, step in zip(sizes, strides, window.strides, strict=True)]
    taps = [(size, stride * gap) for size, stride, gap in zip(window.kernel, strides, window.dilations, strict=True)]
    return image.view(axes[: -rank - 1] + slides + taps + axes[-1:])


def spread_out(op: Sliding, fill: Tensor) -> Tensor:
    """All that it reads, as [N, pixels..., taps..., C]."""
    sizes = op.shape[1:-1]
    return windows(padded_for(op.operands[0], op.window, sizes, fill), op.window, sizes)
