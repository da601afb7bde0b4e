"""The arrangements in which the templates read their operands."""

from __future__ import annotations

from collections.abc import Sequence

from strida.ir import build
from strida.ir.dtypes import DType
from strida.ir.primitives import Conv, Sliding, Window
from strida.ir.regions import Region
from strida.ir.sizes import Shape, Size, never_negative
from strida.ir.tensor import Iota, Tensor


def in_memory(x: Tensor) -> Tensor:
    """Only formulas can read an iota, which has no address."""
    return x.copy() if isinstance(x.buffer, Iota) else x


def with_spatial_axes(count: int, image: Tensor, window: Window, shape: Shape) -> tuple[Tensor, Window, Shape]:
    """An image, its window and the shape of its result, each given leading axes of size 1 until it has `count`."""
    while len(window.kernel) < count:
        window = Window((1, *window.kernel), (1, *window.strides), (1, *window.dilations), (0, *window.before))
        image, shape = image.unsqueeze(1), (shape[0], 1, *shape[1:])
    return image, window, shape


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
