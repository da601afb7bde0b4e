"""Operators that read an image at computed coordinates, and Col2Im, which adds windows back into one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import BOOL, INT64, is_float
from strida.ir.graph import Node
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor, apply
from strida.ops.known import known_ints, measure
from strida.ops.library.indexing import checked_from_front
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES, per_channel, slide, tap_positions
from strida.ops.library.layers.resize import cubic_weight, index_within
from strida.ops.library.shapes import along, known_shape
from strida.ops.registry import MICROSOFT, operator

_ENDLESS = float("inf")


class _Tap(NamedTuple):
    """One pixel along one axis that contributes to each sample."""

    position: Tensor
    weight: Tensor
    inside: Tensor | None = None  # where this is false, the pixel counts as 0


def _neighbours(place: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The whole coordinates around `place`, each with its weight."""
    low = apply("floor", place)
    share = place - low
    match mode:
        case "linear" | "bilinear":
            return [(low, 1 - share), (low + 1, share)]
        case "cubic" | "bicubic":
            return [(low + step, cubic_weight(apply("abs", share - step), -0.75)) for step in (-1, 0, 1, 2)]
        case "nearest":
            return [(apply("round", place), build.full((), 1, place.dtype))]
    raise ModelError(f'the mode must be linear, nearest or cubic, not "{mode}"')


def _taps(place: Tensor, size: Size, mode: str = "linear", padding: str = "zeros", corners: bool = False) -> list[_Tap]:
    taps = []
    for pixel, weight in _neighbours(place, mode):
        inside = (pixel >= 0) & (pixel < size) if padding == "zeros" else None
        if padding == "reflection":  # about the centres of the corner pixels, or else about their outer edges
            margin, period = (0.0, 2 * size - 2) if corners else (0.5, 2 * size)
            phase = apply("rem", apply("abs", pixel + margin), period)
            pixel = apply("min", phase, period - phase) - margin
        taps.append(_Tap(index_within(pixel, size), weight, inside))
    return taps


def _corners(x: Tensor, taps: Mapping[int, Sequence[_Tap]], fixed: Mapping[int, Tensor]) -> Iterator[Tensor]:
    """The weighted pixels for each way of choosing one tap per axis. `fixed` holds the indices along other axes."""
    for corner in itertools.product(*taps.values()):
        pixel = build.gather(x, {**fixed, **{axis: tap.position for axis, tap in zip(taps, corner, strict=True)}})
        if any(len(choices) > 1 for choices in taps.values()):
            weight = functools.reduce(Tensor.__mul__, (tap.weight for tap in corner))
            pixel = pixel * weight.cast(pixel.dtype)
        masks = [tap.inside for tap in corner if tap.inside is not None]
        yield build.where(functools.reduce(Tensor.__and__, masks), pixel, 0) if masks else pixel


def _sample(x: Tensor, taps: Mapping[int, Sequence[_Tap]], fixed: Mapping[int, Tensor] | None = None) -> Tensor:
    return functools.reduce(Tensor.__add__, _corners(x, taps, fixed or {}))


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    fits = x.rank == grid.rank > 2 and guards.equal(grid.shape[-1], x.rank - 2)
    if not (fits and guards.equal(x.shape[0], grid.shape[0])):
        raise ModelError(f"the grid {list(grid.shape)} does not fit the image {list(x.shape)}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ModelError(f'the padding_mode must be zeros, border or reflection, not "{padding_mode}"')
    grid, taps = grid.widen(), {}
    for axis, size in enumerate(x.shape[2:], 2):
        shifted = grid.select(-1, x.rank - 1 - axis).unsqueeze(1) + 1  # the grid lists the innermost axis first
        place = shifted * 0.5 * (size - 1) if align_corners else (shifted * size - 1) * 0.5
        taps[axis] = _taps(place, size, mode, padding_mode, bool(align_corners))
    image = x
    if mode != "nearest":
        image = x.widen() if is_float(x.dtype) else x.cast(grid.dtype)
    return _sample(image, taps).cast(x.dtype)


def _box_images(x: Tensor, boxes: Tensor, columns: int, images: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
    """`x` as [batch, channels, height, width, 1, 1], and the index that picks each box's image from it."""
    fits = (x.rank, boxes.rank, images.rank) == (4, 2, 1) and guards.equal(boxes.shape[1], columns)
    if not (fits and guards.match(boxes.shape[0], images.size)):
        raise ModelError(f"{list(x.shape)} must be images, and {list(boxes.shape)} one box of {columns} for each index")
    return x.unsqueeze(-1).unsqueeze(-1), {0: along(checked_from_front(images, x.shape[0]), [0], 6)}


def _largest(counts: Sequence[Tensor]) -> Size:
    """The greatest of some whole numbers that come from data, and at least 1."""
    flat = build.concat([x.reshape((x.size,)) for x in counts], 0)
    peak = build.reduce("max", build.where((flat > 1) & (flat < _ENDLESS), flat, 1), [0], keep=False)
    return measure(build.clip(peak, 1, 2**24).cast(INT64))


@operator("RoiAlign", widen=True)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    """The samples are laid out as [boxes, channels, bin row, bin column, row in the bin, column in the bin]."""
    centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else node.opset >= 16
    if mode not in ("avg", "max") or min(output_height, output_width) < 1:
        raise ModelError(f'cannot pool {output_height} x {output_width} bins in the mode "{mode}"')
    image, owners = _box_images(x, boxes, 4, batch_indices)
    left, top, right, bottom = (along(boxes.select(1, i), [0], 6) * spatial_scale - 0.5 * centred for i in range(4))
    starts, bins = (top, left), (output_height, output_width)
    extents = [extent if centred else apply("max", extent, 1) for extent in (bottom - top, right - left)]
    steps = [extent / count for extent, count in zip(extents, bins, strict=True)]
    if sampling_ratio > 0:
        most: Size = sampling_ratio
        counts = [build.full((), sampling_ratio, x.dtype)] * 2
    else:  # each box has a number of samples of its own, so all get the most that any needs, and a mask
        counts = [apply("max", apply("ceil", step), 0) for step in steps]
        most = _largest(counts)

    taps, used = {}, []
    for axis, start, step, count, length in zip((2, 3), starts, steps, counts, bins, strict=True):
        sample, size = along(build.arange(most), [axis + 2], 6).cast(x.dtype), x.shape[axis]
        within = (sample + 0.5) * step / apply("max", count, 1)
        place = start + along(build.arange(length), [axis], 6).cast(x.dtype) * step + within
        used.append(sample < count)
        near = (place >= -1) & (place <= size) & used[-1]
        taps[axis] = [tap._replace(inside=near) for tap in _taps(build.clip(place, 0, size - 1), size)]
    if mode == "avg":
        sums = build.reduce("add", _sample(image, taps, owners), [4, 5])
        return (sums / apply("max", counts[0] * counts[1], 1)).select(5, 0).select(4, 0)
    peaks = functools.reduce(functools.partial(apply, "max"), _corners(image, taps, owners))
    counted = (used[0] & used[1]) | (counts[0] * counts[1]).eq(0)
    return build.reduce("max", build.where(counted, peaks, -_ENDLESS), [4, 5], keep=False)


@operator("CropAndResize", domain=MICROSOFT, widen=True)
def crop_and_resize(
    x: Tensor,
    boxes: Tensor,
    batch_indices: Tensor,
    crop_size: Tensor,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Tensor:
    """A box is (top, left, bottom, right), from 0 at the centre of the first pixel to 1 at that of the last."""
    image, indices = _box_images(x, boxes, 4, batch_indices)
    taps, inside = {}, build.full((), 1, BOOL)
    for axis, count in zip((2, 3), known_shape(crop_size), strict=True):
        last, steps = x.shape[axis] - 1, along(build.arange(count), [axis], 6)
        start, end = (along(boxes.select(1, column), [0], 6) * last for column in (axis - 2, axis))
        if guards.less(1, count):  # the last sample is exact, or rounding could push it off the image
            place = build.where(steps.eq(count - 1), end, start + steps.cast(x.dtype) * ((end - start) / (count - 1)))
        else:
            place = ((start + end) * 0.5).slice(axis, 0, count)
        inside = inside & (place >= 0) & (place <= last)
        taps[axis] = _taps(apply("floor", place + 0.5) if mode == "nearest" else place, last + 1, mode, "border")
    y = build.where(inside, _sample(image, taps, indices), extrapolation_value)
    return y.reshape(y.shape[:4])


@operator("MaxRoiPool", widen=True)
def max_roi_pool(x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ModelError(f"the pooled_shape must be two positive sizes, not {list(pooled_shape)}")
    image, indices = _box_images(x, boxes, 5, boxes.select(-1, 0).cast(INT64))
    scaled = boxes * spatial_scale
    pixels = apply("trunc", build.where(scaled < 0, scaled - 0.5, scaled + 0.5))
    left, top, right, bottom = (along(pixels.select(1, i), [0], 6) for i in range(1, 5))
    bounds = {}
    for axis, first, last, count in zip((2, 3), (top, left), (bottom, right), pooled_shape, strict=True):
        step, bins = apply("max", last - first + 1, 1) / count, along(build.arange(count), [axis], 6).cast(x.dtype)
        edges = apply("floor", bins * step), apply("ceil", (bins + 1) * step)
        bounds[axis] = [build.clip(edge + first, 0, x.shape[axis]) for edge in edges]
    heights, widths = (end - start for start, end in bounds.values())
    most = _largest([heights, widths])
    for axis, (start, end) in bounds.items():  # a smaller bin reads its last pixel again
        place = start + along(build.arange(most), [axis + 2], 6).cast(x.dtype)
        indices[axis] = index_within(apply("min", place, end - 1), x.shape[axis])
    peaks = build.reduce("max", build.gather(image, indices), [4, 5])
    return build.where((heights > 0) & (widths > 0), peaks, 0).select(5, 0).select(4, 0)


@operator("DeformConv", widen=True, ignored=WINDOW_ATTRIBUTES)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    node: Node,
) -> Tensor:
    """Samples every tap of every window, as [batch, offset groups, channels, taps, spatial...], and multiplies."""
    if x.rank != w.rank or x.rank < 3 or not guards.equal(x.shape[1], w.shape[1] * group):
        raise ModelError(f"the image {list(x.shape)} does not fit the weights {list(w.shape)} in {group} group(s)")
    window, _, sizes = slide(node, x.shape[2:], w.shape[2:])
    (batch, channels), rank, area = x.shape[:2], x.rank - 2, product(window.kernel)
    image = x.reshape((batch, offset_group, channels // offset_group, 1, *x.shape[2:]))
    offsets = offsets.reshape((batch, offset_group, 1, area, rank, *sizes))
    taps = {}
    for axis, count in enumerate(sizes):
        regular = along(tap_positions(window, axis, count), [rank, axis], rank + 1)
        regular = regular.broadcast((*window.kernel, count)).reshape((area, count))
        place = offsets.select(4, axis) + along(regular, [3, 4 + axis], image.rank).cast(x.dtype)
        taps[4 + axis] = _taps(place, x.shape[2 + axis])
    samples = _sample(image, taps)
    if mask is not None:
        samples = samples * mask.reshape((batch, offset_group, 1, area, *sizes))
    depth = w.shape[1] * area
    columns = samples.reshape((batch, group, depth, product(sizes)))
    y = build.matmul(w.reshape((group, w.shape[0] // group, depth)), columns).reshape((batch, w.shape[0], *sizes))
    return y if bias is None else y + per_channel(bias, y.rank)


@operator("Col2Im", ignored=WINDOW_ATTRIBUTES)
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, *, node: Node) -> Tensor:
    spatial = tuple(known_shape(image_shape))
    window, after, sizes = slide(node, spatial, known_ints(block_shape))
    margins = (*window.before, *after, *sizes)
    if x.rank != 3 or min(window.kernel) < 1 or any(guards.less(size, 0) for size in margins):
        raise ModelError(f"{list(x.shape)} is not blocks of {list(window.kernel)} from the image {list(spatial)}")
    rank, planes = len(spatial), (x.shape[0], x.shape[1] // product(window.kernel))
    blocks = x.reshape((*planes, *window.kernel, *sizes))
    indices = [build.coordinates(blocks.shape, 0), build.coordinates(blocks.shape, 1)]
    for axis, count in enumerate(sizes):
        places = tap_positions(window, axis, count) + window.before[axis]
        indices.append(along(places, [2 + rank + axis, 2 + axis], blocks.rank))
    padded = [size + front + back for size, front, back in zip(spatial, window.before, after, strict=True)]
    y = build.scatter(build.full((*planes, *padded), 0, x.dtype), indices, blocks, "add")
    for axis, size in enumerate(spatial):
        y = y.slice(2 + axis, window.before[axis], size)
    return y
