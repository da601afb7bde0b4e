"""The arrangements in which the templates read their operands."""

from __future__ import annotations

from collections.abc import Sequence

from strida.ir import build, guards
from strida.ir.dtypes import DType
from strida.ir.primitives import Conv, Sliding, Window
from strida.ir.regions import Region
from strida.ir.sizes import Shape, Size, never_negative, round_up
from strida.ir.tensor import Iota, Operand, Tensor


def in_memory(x: Tensor) -> Tensor:
    """Only formulas can read an iota, which has no address."""
    return x.copy() if isinstance(x.buffer, Iota) else x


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


def with_spatial_axes(count: int, image: Tensor, window: Window, shape: Shape) -> tuple[Tensor, Window, Shape]:
    """An image, its window and the shape of its result, each given leading axes of size 1 until it has `count`."""
    while len(window.kernel) < count:
        window = Window((1, *window.kernel), (1, *window.strides), (1, *window.dilations), (0, *window.before))
        image, shape = image.unsqueeze(1), (shape[0], 1, *shape[1:])
    return image, window, shape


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


def merged_axes(axes: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    """As few (size, stride) pairs as visit the same places, but at least one."""
    return Region.of(axes).merged().axes or [(1, 0)]


def stays_inside(op: Sliding) -> bool:
    """Whether no window reaches into the padding, in any call."""
    axes = zip(op.operands[0].shape[1:-1], op.shape[1:-1], *op.window, strict=True)
    return all(
        before == 0 and never_negative((size - (taps - 1) * gap - 1) // stride + 1 - count)
        for size, count, taps, stride, gap, before in axes
    )


def product_as_reduction(left: Tensor, right: Tensor, dtype: DType) -> Tensor:
    """A matmul without tiles, for when too little would be reused."""
    terms = left.cast(dtype).unsqueeze(-2) * right.cast(dtype).move_axis(-1, -2).unsqueeze(-3)
    return build.reduce("add", terms, [-1], keep=False)


def channel_per_output(op: Conv) -> Tensor:
    """A depthwise convolution's image, with each channel repeated for all the outputs that it feeds."""
    image = op.operands[0]
    repeated = image.unsqueeze(-1).broadcast((*image.shape, op.shape[-1] // op.groups))
    return repeated.reshape((*image.shape[:-1], op.shape[-1]))


def windows(image: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    """[..., spatial..., C] as [..., sizes..., taps..., C], for windows that all lie inside from the first pixel on."""
    axes, rank = image.region.axes, len(sizes)
    strides = image.region.strides[-rank - 1 : -1]
    slides = [(size, stride * step) for size, stride, step in zip(sizes, strides, window.strides, strict=True)]
    taps = [(size, stride * gap) for size, stride, gap in zip(window.kernel, strides, window.dilations, strict=True)]
    return image.view(axes[: -rank - 1] + slides + taps + axes[-1:])
