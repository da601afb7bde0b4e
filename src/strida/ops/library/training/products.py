"""The gradients of matmuls, convolutions and pools, which are products and windows themselves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from strida.ir import build, guards
from strida.ir.padding import padded_for, spread_out, windows
from strida.ir.primitives import Conv, MatMul, Pool, Window
from strida.ir.sizes import Size, ceil_div, expected, product
from strida.ir.tensor import Tensor
from strida.ops.library.layers.convolution import transposed_convolution
from strida.ops.library.training.views import Part, summed


def of_matmul(op: MatMul, g: Tensor, is_wanted: Callable[[Tensor], bool]) -> Iterator[Part]:
    left, right = op.operands
    if is_wanted(left):
        yield _of_right(*(x.move_axis(-1, -2) for x in (right, left, g)))
    if is_wanted(right):
        yield _of_right(left, right, g)


def _of_right(left: Tensor, right: Tensor, g: Tensor) -> Part:
    """The batch axes that share the matrix become depth. The product is taken whichever way round transposes less."""
    shared = [axis for axis, stride in enumerate(right.region.strides[:-2]) if stride == 0]
    own = [axis for axis in range(right.rank - 2) if axis not in shared]
    batch, depth = [g.shape[axis] for axis in own], product(g.shape[axis] for axis in (*shared, -2))
    left, g = (x.transpose([*own, *shared, -2, -1]).reshape((*batch, depth, x.shape[-1])) for x in (left, g))
    right = right.view([right.region.axes[axis] for axis in (*own, -2, -1)])
    forms = (left.move_axis(-1, -2), g, right), (g.move_axis(-1, -2), left, right.move_axis(-1, -2))
    first, second, view = min(forms, key=_transposed_elements)
    return Part(view, build.matmul(first, second))


def _transposed_elements(form: tuple[Tensor, Tensor, Tensor]) -> float:
    """Of two factors and their product, whose rows should be contiguous. Weights are packed ahead, on the right."""
    if form[0].buffer.constant:
        return math.inf
    return sum(expected(x.size) for x in form if x.region.strides[-1] not in (0, 1) and not x.buffer.constant)


def of_conv(op: Conv, g: Tensor, is_wanted: Callable[[Tensor], bool]) -> Iterator[Part]:
    image, weights, _ = op.operands
    if is_wanted(image):
        yield _of_image(op, g)
    if is_wanted(weights):
        spread = spread_out(op, op.operands[2])
        yield Part(weights, (_of_depthwise if weights.shape[-2] == 1 else _of_weights)(op, spread, g))


def _of_image(op: Conv, g: Tensor) -> Part:
    (image, weights, _), (kernel, strides, dilations, before) = op.operands, op.window
    weights, rank = weights.transpose([-1, -2, *range(len(kernel))]), len(kernel)
    if max(kernel) == 1 and all(front == 0 for front in before):
        steps = list(enumerate(zip(op.shape[1:-1], strides, strict=True), 1))
        if all(guards.less((count - 1) * step, image.shape[axis]) for axis, (count, step) in steps):
            for axis, (count, step) in steps:  # the pixels between those get nothing
                image = image.slice(axis, 0, count, step)
            strides = (1,) * rank
    if max(strides) > 1:
        crops = list(zip(before, image.shape[1:-1], strict=True))
        result = transposed_convolution(g.move_axis(-1, 1), weights, op.groups, strides, dilations, crops)
        return Part(image, result)
    outputs, depth = weights.shape[:2]
    swapped = weights.reshape((op.groups, outputs // op.groups, depth, *kernel)).move_axis(1, 2)
    for axis in range(-rank, 0):
        swapped = swapped.flip(axis)
    reach = tuple((taps - 1) * gap - front for taps, gap, front in zip(kernel, dilations, before, strict=True))
    swapped = swapped.reshape((op.groups * depth, outputs // op.groups, *kernel))
    result = build.conv(
        g.move_axis(-1, 1), swapped, Window(kernel, strides, dilations, reach), image.shape[1:-1], op.groups
    )
    return Part(image, result.move_axis(1, -1))


def _of_weights(op: Conv, spread: Tensor, g: Tensor) -> Tensor:
    """For each group, a matmul over the pixels."""
    (*taps, depth, outputs), count, groups = op.operands[1].shape, product(g.shape[:-1]), op.groups
    columns = spread.reshape((*spread.shape[:-1], groups, depth)).move_axis(-2, 0)
    rows = g.reshape((count, groups, outputs // groups)).transpose((1, 2, 0))
    sums = build.matmul(rows, columns.reshape((groups, count, product(taps) * depth)))
    return sums.reshape((outputs, *taps, depth)).move_axis(0, -1)


def _of_depthwise(op: Conv, spread: Tensor, g: Tensor) -> Tensor:
    pixels, each = g.rank - 1, op.shape[-1] // op.groups
    g = g.reshape((*g.shape[:-1], *[1] * len(op.window.kernel), op.groups, each))
    by_line = build.reduce("add", g * spread.unsqueeze(-1), [pixels - 1])  # whose windows overlap in the cache
    return summed(by_line, range(pixels - 1)).reshape(op.operands[1].shape)


def of_pool(op: Pool, g: Tensor) -> Iterator[Part]:
    """Each pixel looks for the windows that cover it. Those in one phase of the stride all find the same taps."""
    (image,), (kernel, strides, dilations, before) = op.operands, op.window
    rank, spans = len(kernel), [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations, strict=True)]
    reach = tuple(-(-span // step) for span, step in zip(spans, strides, strict=True))
    counts = [
        ceil_div(front + size, step) for front, size, step in zip(before, image.shape[1:-1], strides, strict=True)
    ]
    covering = Window(reach, (1,) * rank, (1,) * rank, tuple(count - 1 for count in reach))

    def around(x: Tensor) -> Tensor:
        """[N, (count, phase)..., reach..., C], with the nearest window first."""
        x = windows(padded_for(x, covering, counts, build.full((), 0, x.dtype)), covering, counts)
        for axis in range(rank):
            x = x.flip(1 + rank + axis)
        for axis in reversed(range(rank)):
            x = x.unsqueeze(2 + axis)
        return x

    # Where in that window the pixel lies. It is counted in a box that holds the whole reach.
    box = [count * step for count, step in zip(reach, strides, strict=True)]
    places = _numbered(box).reshape([size for pair in zip(reach, strides, strict=True) for size in pair])
    places = places.transpose([*range(1, 2 * rank, 2), *range(0, 2 * rank, 2)])
    places = places.reshape((*(size for step in strides for size in (1, step)), *reach, 1)).cast(g.dtype)
    taps = _numbered(box)
    for axis, (count, gap) in enumerate(zip(kernel, dilations, strict=True)):
        taps = taps.slice(axis, 0, count, gap)
    taps = taps.cast(g.dtype)
    if op.op == "max":
        is_hit = around(_first_maximum(op, taps.unsqueeze(-1), math.prod(box))).eq(places)
    else:
        is_hit = build.reduce("max", places.eq(taps.reshape((taps.size,))).cast(g.dtype), [-1]) > 0
    sums = build.reduce("add", build.where(is_hit, around(g), 0), range(-1 - rank, -1), keep=False)
    lengths = [count * step for count, step in zip(counts, strides, strict=True)]
    sums = sums.reshape((image.shape[0], *lengths, image.shape[-1]))
    for axis, front in enumerate(before, 1):
        sums = sums.slice(axis, front, image.shape[axis])
    yield Part(image, sums)


def _numbered(shape: Sequence[Size]) -> Tensor:
    return build.arange(product(shape)).reshape(shape)


def _first_maximum(op: Pool, taps: Tensor, beyond: int) -> Tensor:
    """For each window, the least of the numbers of the taps that hold its maximum."""
    rank, spread, maxima = len(op.window.kernel), spread_out(op, build.full((), -math.inf, op.dtype)), op.tensor
    for _ in range(rank):
        maxima = maxima.unsqueeze(-2)
    return build.reduce("min", build.where(spread.eq(maxima), taps, beyond), range(-1 - rank, -1), keep=False)
