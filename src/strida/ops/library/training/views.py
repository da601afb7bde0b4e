"""The adjoint of reading a buffer through views: a sum for a broadcast, padding for a slice, else a scatter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strida.ir import build, guards
from strida.ir.dtypes import INT64
from strida.ir.primitives import Update
from strida.ir.regions import Region, digits_of
from strida.ir.sizes import Shape, Size, exact_quotient, hint, varies_in_run
from strida.ir.tensor import Buffer, Tensor, raw_map


class Part(NamedTuple):
    """The gradient of one reader's view. For a gather, each element lies its offset further along."""

    view: Tensor
    gradient: Tensor
    offsets: Tensor | None = None


class _Box(NamedTuple):
    """A block of a buffer that is seen as an array of the shape `whole`."""

    whole: Shape
    corner: Shape
    values: Tensor


def summed(x: Tensor, axes: Iterable[int]) -> Tensor:
    """Keeps the axes. The outermost goes last, so that the rest is summed in pieces, which threads can share."""
    ordered = sorted(axes, key=x.region.memory_order().index)
    return build.reduce("add", build.reduce("add", x, ordered[1:]), ordered[:1])


def zeros_for(buffer: Buffer) -> Tensor:
    return build.full(buffer.shape, 0, buffer.tensor.widen().dtype)


def total(buffer: Buffer, parts: Sequence[Part], start: Tensor | None = None) -> Tensor:
    """Their sum in the buffer's shape, added to `start`."""
    by_view: dict[Tensor, Tensor] = {}
    for view, gradient, _ in (_in_memory_order(part) for part in parts if part.offsets is None):
        by_view[view] = by_view[view] + gradient if view in by_view else gradient
    terms, boxes, scattered = [] if start is None else [start], [], [x for x in parts if x.offsets is not None]
    for view, gradient in by_view.items():
        if view.region.is_whole(buffer.size):
            terms.append(gradient.reshape(buffer.shape))
        elif box := _box(view, gradient):
            boxes.append(box)
        else:
            scattered.append(Part(view, gradient))
    terms += [_padded(box).reshape(buffer.shape) for box in _joined(boxes)]
    result = sum(terms[1:], terms[0]) if terms else zeros_for(buffer)
    for part in scattered:
        result = _scattered(result, part)
    return result


def _in_memory_order(part: Part) -> Part:
    """With falling, positive strides."""
    view, gradient, _ = part
    repeats = [axis for axis, stride in enumerate(view.region.strides) if stride == 0]
    gradient = summed(gradient, [axis for axis in repeats if view.shape[axis] != 1])
    for axis in reversed(repeats):
        view, gradient = view.select(axis, 0), gradient.select(axis, 0)
    for axis, stride in enumerate(view.region.strides):
        if hint(stride) < 0:
            view, gradient = view.flip(axis), gradient.flip(axis)
    order = view.region.memory_order()
    return Part(view.transpose(order), gradient.transpose(order))


def _box(view: Tensor, values: Tensor) -> _Box | None:
    shape, strides, offset = view.region
    if any(map(varies_in_run, (*strides, offset))):
        return None
    if strides[-1:] != (1,):
        shape, strides, values = (*shape, 1), (*strides, 1), values.unsqueeze(-1)
    quotients = map(exact_quotient, (view.buffer.size, *strides), strides)
    if len(whole := tuple(size for size in quotients if size is not None)) < len(strides):
        return None
    corner = tuple(digits_of(offset, strides))
    axes = zip(corner, shape, whole, strict=True)
    fits = all(guards.surely_at_most(0, at) and guards.surely_at_most(at + count, size) for at, count, size in axes)
    return _Box(whole, corner, values) if fits else None


def _joined(boxes: Sequence[_Box]) -> list[_Box]:
    """Neighbours become one box, so that the parts of a split are written once, and not each padded and added."""
    rows: list[tuple[int, list[_Box]]] = []
    for box in sorted(boxes, key=lambda box: list(map(hint, box.corner))):
        if rows and (axis := _axis_to_follow(rows[-1][1][-1], box)) is not None and rows[-1][0] in (axis, -1):
            rows[-1] = axis, [*rows[-1][1], box]
        else:
            rows.append((-1, [box]))
    return [row[0]._replace(values=build.concat([box.values for box in row], axis)) for axis, row in rows]


def _axis_to_follow(first: _Box, second: _Box) -> int | None:
    if first.whole != second.whole:
        return None
    extents = zip(first.corner, first.values.shape, second.corner, second.values.shape, strict=True)
    differing = {axis: a + m == b for axis, (a, m, b, n) in enumerate(extents) if (a, m) != (b, n)}
    return next(iter(differing)) if list(differing.values()) == [True] else None


def _padded(box: _Box) -> Tensor:
    after: list[Size] = [size - at - n for size, at, n in zip(box.whole, box.corner, box.values.shape, strict=True)]
    return build.pad(box.values, box.corner, after)


def _scattered(base: Tensor, part: Part) -> Tensor:
    view, gradient, offsets = part
    is_distinct = offsets is None and _never_overlaps(view.region)
    offsets = build.full(view.shape, 0, INT64) if offsets is None else offsets
    if not view.rank:
        view, gradient, offsets = (x.unsqueeze(0) for x in (view, gradient, offsets))
    if not is_distinct:
        return Update(base.dtype, base.shape, (base, offsets, gradient), view.region, "add", False).tensor
    base = base.dense()
    sums = gathered(base, view.region, offsets) + gradient
    return Update(base.dtype, base.shape, (base, offsets, sums), view.region, None, True).tensor


def _never_overlaps(region: Region) -> bool:
    """For one that is in memory order."""
    extent: Size = 1
    for size, stride in reversed(region.axes):
        if not guards.surely_at_most(extent, stride):
            return False
        extent += (size - 1) * stride
    return True


def through(x: Tensor, region: Region) -> Tensor:
    """The elements of `x` that the region would visit in a buffer of them."""
    x = x.dense()
    return Tensor(x.buffer, region._replace(offset=region.offset + x.region.offset))


def gathered(x: Tensor, region: Region, offsets: Tensor) -> Tensor:
    return raw_map("gather", x.dtype, [through(x, region), offsets], range(offsets.rank))
