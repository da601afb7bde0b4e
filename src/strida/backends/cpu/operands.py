"""The arrangements in which the templates read their operands."""

from __future__ import annotations

from collections.abc import Sequence

from strida.backends.cpu.tile import Tile
from strida.ir import build, guards
from strida.ir.primitives import Window
from strida.ir.sizes import Shape, Size, round_up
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


def panels(right: Tensor, tile: Tile) -> Tensor:
    """[..., depth, columns] as [..., panels, depth * tile.columns], in the order in which a tile reads it."""
    batch = right.shape[:-2]
    axes = right.region.axes
    right = right.view([(1 if stride == 0 else size, stride) for size, stride in axes[:-2]] + axes[-2:])
    right = extended(extended(right, -2, tile.packing), -1, tile.columns)
    *lead, depth, columns = right.shape
    split = right.reshape((*lead, depth // tile.packing, tile.packing, columns // tile.columns, tile.columns))
    packed = split.transpose([*range(len(lead)), -2, -4, -1, -3]).copy()
    shape = (columns // tile.columns, depth * tile.columns)
    return packed.reshape((*lead, *shape)).broadcast((*batch, *shape))


def as_two_dimensional(image: Tensor, window: Window, shape: Shape) -> tuple[Tensor, Window, Shape]:
    """A one-dimensional image, its window and the shape of its result, each given a height of 1."""
    if len(window.kernel) == 2:
        return image, window, shape
    window = Window((1, *window.kernel), (1, *window.strides), (1, *window.dilations), (0, *window.before))
    return image.unsqueeze(1), window, (shape[0], 1, *shape[1:])


def padded_for(image: Tensor, window: Window, sizes: Sequence[Size], fill: Tensor) -> Tensor:
    """An image [N, spatial..., C] with its padding made explicit, so that every window lies inside."""
    before: list[Size] = [0] * image.rank
    after: list[Size] = [0] * image.rank
    for axis, (count, taps, stride, gap, front) in enumerate(zip(sizes, *window, strict=True), 1):
        before[axis] = guards.larger(front, 0)
        size = guards.larger(image.shape[axis] + front - before[axis], 0)
        image = image.slice(axis, before[axis] - front, size)  # a negative pad crops
        excess = (count - 1) * stride + (taps - 1) * gap + 1 - before[axis] - size
        # With open sizes the excess varies a little from call to call; a pad that is always enough needs no guard.
        generous = (taps - 1) * gap + stride
        after[axis] = (
            max(excess, 0) if isinstance(excess, int) else generous if guards.at_most(excess, generous) else excess
        )
    return contiguous_rows(build.pad(image, before, after, fill))


def windows(image: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    """[..., spatial..., C] as [..., sizes..., taps..., C], for windows that all lie inside from the first pixel on."""
    axes, rank = image.region.axes, len(sizes)
    strides = image.region.strides[-rank - 1 : -1]
    slides = [(size, stride * step) for size, stride, step in zip(sizes, strides, window.strides, strict=True)]
    taps = [(size, stride * gap) for size, stride, gap in zip(window.kernel, strides, window.dilations, strict=True)]
    return image.view(axes[: -rank - 1] + slides + taps + axes[-1:])
