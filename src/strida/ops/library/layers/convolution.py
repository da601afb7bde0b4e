"""Convolutions, and the window arithmetic that pooling shares."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from strida import tuning
from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.estimates import may_reach
from strida.ir.graph import Node
from strida.ir.primitives import Window
from strida.ir.sizes import Shape, Size, ceil_div, product
from strida.ir.tensor import Tensor
from strida.ops.registry import operator

# `slide` reads these from the node.
WINDOW_ATTRIBUTES = ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")


class Slide(NamedTuple):
    window: Window
    after: Shape  # the declared padding, without what ceil_mode adds
    sizes: Shape  # of the result


def _steps(node: Node, rank: int) -> tuple[tuple[int, ...], tuple[int, ...], Sequence[int], str]:
    given = node.attributes
    strides, dilations = (tuple(given.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = given.get("pads") or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or min(strides + dilations) < 1:
        raise ModelError(f"the strides {strides}, dilations {dilations} and pads {pads} do not fit {rank} axes")
    return strides, dilations, pads, given.get("auto_pad") or "NOTSET"


def slide(node: Node, spatial: Shape, kernel: Sequence[Size]) -> Slide:
    """Where a window goes over an image of the sizes `spatial`."""
    taps = tuple(map(guards.static, kernel))
    strides, dilations, pads, auto_pad = _steps(node, len(spatial))
    rows: list[tuple[Size, Size, Size]] = []
    for axis, (size, tap, stride, dilation) in enumerate(zip(spatial, taps, strides, dilations, strict=True)):
        span = (tap - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            needed = guards.larger((count - 1) * stride + span - size, 0)
            before = (needed + (auto_pad == "SAME_LOWER")) // 2
            rows.append((before, needed - before, count))
            continue
        before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + len(spatial)])
        room = size + before + after - span
        count = room // stride + 1
        if node.attributes.get("ceil_mode"):
            count = ceil_div(room, stride) + 1
            count -= guards.at_most(size + before, (count - 1) * stride)  # no window may start in the padding after
        rows.append((before, after, count))
    befores, afters, sizes = zip(*rows, strict=True)
    return Slide(Window(taps, strides, dilations, befores), afters, sizes)


def tap_positions(window: Window, axis: int, count: Size) -> Tensor:
    """For `count` steps of the window along one axis, the coordinate under each tap: [count, taps]."""
    steps = [(count, window.strides[axis]), (window.kernel[axis], window.dilations[axis])]
    return build.arange(1, -window.before[axis]).view(steps)


def per_channel(x: Tensor, rank: int) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of a tensor of `rank` axes."""
    return x.reshape((x.size,) + (1,) * (rank - 2))


@operator("Conv", widen=True, ignored=WINDOW_ATTRIBUTES)
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, node: Node) -> Tensor:
    if x.rank != w.rank:
        raise ModelError(f"the image {list(x.shape)} does not fit the weights {list(w.shape)}")
    window, _, sizes = slide(node, x.shape[2:], w.shape[2:])
    y = build.conv(x, w, window, sizes, group)
    return y if bias is None else y + per_channel(bias, y.rank)


@operator("ConvTranspose", widen=True, ignored=WINDOW_ATTRIBUTES)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    node: Node,
) -> Tensor:
    rank = x.rank - 2
    strides, dilations, pads, auto_pad = _steps(node, rank)
    crops: list[tuple[Size, Size]] = []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        span = (w.shape[2 + axis] - 1) * dilations[axis] + 1
        full = (size - 1) * stride + span + (output_padding[axis] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * stride
            excess = guards.larger(full - wanted, 0)
            crops.append(((excess + (auto_pad != "SAME_UPPER")) // 2, wanted))
        else:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
            crops.append((before, full - before - after))
    if any(guards.less(count, 0) or guards.less(start, 0) for start, count in crops):
        raise ModelError(f"the pads {list(pads)} do not fit the image {list(x.shape)}")
    y = transposed_convolution(x, w, group, strides, dilations, crops)
    return (y if bias is None else y + bias).move_axis(-1, 1)


def transposed_convolution(
    x: Tensor,
    w: Tensor,
    group: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    crops: Sequence[tuple[Size, Size]],
) -> Tensor:
    """With channels last, and cut along each axis to a start and a count.

    Each phase of the stride is an ordinary convolution. One convolution computes them all, as extra channels.
    """
    rank, weights = len(strides), _phase_weights(w, group, strides, dilations)
    taps = tuple(map(guards.static, weights.shape[2:]))
    skipped = [start // stride for (start, _), stride in zip(crops, strides, strict=True)]
    sizes = [ceil_div(sum(crop), stride) - skip for crop, stride, skip in zip(crops, strides, skipped, strict=True)]
    befores = tuple(tap - 1 - skip for tap, skip in zip(taps, skipped, strict=True))
    window = Window(taps, (1,) * rank, (1,) * rank, befores)
    spans = [(size - 1) * gap + 1 for size, gap in zip(map(guards.static, w.shape[2:]), dilations, strict=True)]
    if group == 1 and may_reach(w.shape[1], tuning.PHASE_FEWEST_CHANNELS) and _phases_differ(spans, strides):
        y = _phase_by_phase(x, weights, window, sizes, spans, strides)
    else:
        y = build.conv(x, weights, window, sizes, group)

    batch, channels = x.shape[0], w.shape[1]
    y = y.reshape((batch, group, *strides, channels, *sizes))
    interleaved = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    y = y.transpose([0, *interleaved, 1, 2 + rank])
    y = y.reshape((batch, *(size * stride for size, stride in zip(sizes, strides, strict=True)), group * channels))
    for axis, (start, count) in enumerate(crops):
        y = y.slice(1 + axis, start - skipped[axis] * strides[axis], count)
    return y


def _phases_differ(spans: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether much of the one convolution's work would go on the zeros that fill up the shorter phases."""
    filled = math.prod(span + -span % stride for span, stride in zip(spans, strides, strict=True))
    few = math.prod(strides) <= tuning.MOST_PHASES and all(map(int.__ge__, spans, strides))
    return few and filled > 1.25 * math.prod(spans)


def _phase_by_phase(
    x: Tensor, weights: Tensor, window: Window, sizes: Sequence[Size], spans: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """The same convolution, with each phase on its own and without its first tap where that is such a zero."""
    parts, outputs = [], weights.shape[0] // math.prod(strides)
    for number, phase in enumerate(itertools.product(*map(range, strides))):
        own, kernel, before = weights.slice(0, number * outputs, outputs), [], []
        for axis, taps in enumerate(window.kernel):
            kernel.append(len(range(phase[axis], spans[axis], strides[axis])))
            before.append(window.before[axis] - (taps - kernel[-1]))
            own = own.slice(2 + axis, taps - kernel[-1], kernel[-1])
        parts.append(build.conv(x, own, window._replace(kernel=tuple(kernel), before=tuple(before)), sizes))
    return build.concat(parts, 1)


def _phase_weights(w: Tensor, group: int, strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """From [C, O / group, kernel...] to [group * phases * O / group, C / group, kernel / stride...]."""
    rank = len(strides)
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        span = (w.shape[axis] - 1) * dilation + 1
        gaps = [dilation - 1 if i == axis + 1 else 0 for i in range(w.rank + 1)]
        w = build.pad(w.unsqueeze(axis + 1), [0] * len(gaps), gaps)
        w = w.reshape((*w.shape[:axis], span + dilation - 1, *w.shape[axis + 2 :])).slice(axis, 0, span)
        w = build.pad(w, [0] * w.rank, [-span % stride if i == axis else 0 for i in range(w.rank)])
    inputs, outputs = w.shape[0] // group, w.shape[1]
    taps = [size // stride for size, stride in zip(w.shape[2:], strides, strict=True)]
    w = w.reshape((group, inputs, outputs, *(size for pair in zip(taps, strides, strict=True) for size in pair)))
    w = w.transpose([0, *range(4, 4 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)])
    for axis in range(-rank, 0):
        w = w.flip(axis)
    return w.reshape((w.size // product((inputs, *taps)), inputs, *taps))
