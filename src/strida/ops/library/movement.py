"""Operators that cut, join, pad and rearrange. They only make regions."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.graph import Node
from strida.ir.sizes import Size, ceil_div, running_totals, total
from strida.ir.tensor import Operand, Tensor, apply, as_tensor
from strida.ops.known import known_ints, known_sizes
from strida.ops.library.shapes import known_shape
from strida.ops.registry import operator

Integers = Tensor | Sequence[int]
_ENDLESS = 2**62  # exporters write "to the end" as a huge number, which must not enter size arithmetic


@operator("Slice")
def slice_(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    first, last = known_sizes(starts), known_sizes(ends)
    chosen = range(len(first)) if axes is None else known_ints(axes)
    strides = [1] * len(first) if steps is None else known_ints(steps)
    for axis, start, end, step in zip(map(x.axis, chosen), first, last, strides, strict=True):
        size = x.shape[axis]
        if step == 0:
            raise ModelError("a step is 0")
        if step > 0:
            start, end = _clamp(start, size, 0, size), _clamp(end, size, 0, size)
        else:
            start, end = _clamp(start, size, 0, size - 1), _clamp(end, size, -1, size - 1)
        span = guards.larger(end - start if step > 0 else start - end, 0)
        if abs(step) > 1 and guards.surely_at_most(span, abs(step)):
            span, step = guards.smaller(span, 1), 1
        x = x.slice(axis, start, ceil_div(span, abs(step)), step)
    return x


def _clamp(index: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else guards.smaller(low, high)
    return guards.smaller(guards.larger(index + guards.if_negative(index, size), low), high)


@operator("Split")
def split_(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None, node: Node
) -> tuple[Tensor, ...]:
    size, count = x.shape[x.axis(axis)], num_outputs or len(node.outputs)
    if split is None:
        each = ceil_div(size, count)
        sizes = [guards.larger(guards.smaller(each, size - part * each), 0) for part in range(count)]
    else:
        sizes = known_shape(split)
    if not guards.match(total(sizes), size):
        raise ModelError(f"the parts {sizes} do not add up to {size}")
    return tuple(x.slice(axis, start, length) for start, length in zip(running_totals(sizes), sizes, strict=False))


@operator("Concat")
def concat(*tensors: Tensor, axis: int = 1) -> Tensor:
    return build.concat(tensors, axis)


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = known_shape(repeats)
    pairs = list(zip(counts, x.region.axes, strict=True))
    repeated = x.view([axis for count, pair in pairs for axis in ((count, 0), pair)])
    return repeated.reshape([count * size for count, (size, _) in pairs])


@operator("Pad")
def pad(
    x: Tensor,
    pads: Integers,
    value: Operand | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = known_sizes(pads)
    chosen = list(range(x.rank)) if axes is None else [x.axis(axis) for axis in known_ints(axes)]
    if len(amounts) != 2 * len(chosen):
        raise ModelError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for axis, front, back in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        before[axis], after[axis] = guards.larger(front, 0), guards.larger(back, 0)
        kept = x.shape[axis] + (front - before[axis]) + (back - after[axis])  # a negative pad crops
        if not guards.within(0, kept):  # it crops into the padding of the other side
            left = x.shape[axis] + front + back
            if guards.less(left, 0):
                raise ModelError(f"the pads {amounts} remove more than the shape {list(x.shape)} holds")
            front, kept, before[axis], after[axis] = left, 0, left, 0
        x = x.slice(axis, before[axis] - front, kept)
    if mode == "constant":
        unset = value is None or (isinstance(value, Tensor) and value.is_empty)
        fill = as_tensor("" if x.dtype == object else 0, x.dtype) if unset else as_tensor(value, x.dtype)  # type: ignore[arg-type]
        return build.pad(x, before, after, fill.reshape(()))
    for axis in range(x.rank):
        if before[axis] != 0 or after[axis] != 0:
            x = _pad_from_itself(x, axis, before[axis], after[axis], mode)
    return x


def _pad_from_itself(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    size = x.shape[axis]
    if guards.equal(size, 0):
        raise ModelError(f"cannot pad the empty axis {axis} in {mode} mode")
    if mode == "edge" or guards.equal(size, 1):
        ends = x.slice(axis, 0, before, 0), x.slice(axis, size - 1, after, 0)
    elif not (guards.less(before, size) and guards.less(after, size)):  # the pattern repeats
        period = {"reflect": 2 * size - 2, "wrap": size}[mode]
        place = apply("rem", build.arange(before + size + after, before * (period - 1)), period)
        return build.take(x, apply("min", place, period - place) if mode == "reflect" else place, axis)
    elif mode == "reflect":
        ends = x.slice(axis, before, before, -1), x.slice(axis, size - 2, after, -1)
    elif mode == "wrap":
        ends = x.slice(axis, size - before, before), x.slice(axis, 0, after)
    else:
        raise ModelError(f'there is no mode "{mode}"')
    return build.concat([ends[0], x, ends[1]], axis)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    depth = c // blocksize**2
    if mode == "DCR":
        blocks = x.reshape((n, blocksize, blocksize, depth, h, w)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((n, depth, blocksize, blocksize, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((n, depth, h * blocksize, w * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    blocks = x.reshape((n, c, h // blocksize, blocksize, w // blocksize, blocksize))
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape((n, c * blocksize**2, h // blocksize, w // blocksize))
