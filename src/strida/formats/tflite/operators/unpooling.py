"""MediaPipe's pooling that remembers where each maximum was, and its inverse.

An index is a float that counts along the rows of its own window.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
from circle_schema.v0_10.circle.ActivationFunctionType import ActivationFunctionType as Activation

from strida.errors import ModelError
from strida.formats.tflite.frames import frames
from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, INT32, INT64, is_float

_SAME = 1
_INDEX_MARGIN = np.array(0.1, FLOAT32)  # MediaPipe adds it, so that an index survives truncation


class _Pooling(NamedTuple):
    same: bool
    strides: tuple[int, int]
    kernel: tuple[int, int]
    activation: int


def _options(op: Op) -> _Pooling:
    """They are a C struct, with widths before heights."""
    padding, stride_w, stride_h, width, height, activation = struct.unpack_from("<6i", op.options)
    if min(stride_w, stride_h, width, height) < 1:
        raise ModelError(f"{op.label} has a window of {height} by {width} in steps of {stride_h} by {stride_w}")
    return _Pooling(padding == _SAME, (stride_h, stride_w), (height, width), activation)


@translates("MaxPoolingWithArgmax2D")
def pool_with_indices(op: Op) -> list[str]:
    same, strides, kernel, activation = _options(op)
    x = op.stored(0)
    if same:
        past_last_start = op.node("Mod", op.node("Sub", op.sizes(x, 1, 3), ints(1)), ints(*strides))
        total = op.node("Max", op.node("Sub", ints(*kernel) - 1, past_last_start), ints(0))
        before = op.node("Div", total, ints(2))
        x = op.node("Pad", x, op.vector(before, op.node("Sub", total, before)), op.number(-np.inf), ints(1, 2))
    for axis in (2, 1):
        x = frames(op, x, axis, kernel[axis - 1], strides[axis - 1])
    x = op.transpose(x, 0, 1, 3, 2, 4, 5)
    taps = op.reshape(x, op.sizes(x, 0, 3), kernel[0] * kernel[1], op.size(x, -1))
    maxima = op.node("ReduceMax", taps, ints(3), keepdims=0)
    indices = op.node("Add", op.cast(op.node("ArgMax", taps, axis=3, keepdims=0), FLOAT32), _INDEX_MARGIN)
    return [op.activate(maxima, activation) if activation < Activation.TANH else maxima, indices]  # it only clips


@translates("MaxUnpooling2D")
def unpool(op: Op) -> str:
    """The result is the input's size times the window's, whatever the strides and the padding are."""
    if not is_float(op.input(1).dtype):
        raise op.unsupported("the integer indices of TensorFlow Addons' operator of this name")
    _, strides, kernel, _ = _options(op)
    x, indices = op.stored(0), op.cast(op.stored(1), INT32)
    shape = op.node("Mul", op.sizes(x), ints(1, *kernel, 1))
    if strides != kernel:
        return op.reshape(_scattered(op, x, op.cast(indices, INT64), strides, kernel), shape)
    # The windows tile the result, as [batch, row, row in the window, column, column in the window, channel].
    taps = op.cast(op.reshape(op.count_to(ints(kernel[0] * kernel[1])), kernel[0], 1, kernel[1], 1), INT32)
    x, indices = (op.node("Unsqueeze", y, ints(2, 4)) for y in (x, indices))
    return op.reshape(op.node("Where", op.node("Equal", indices, taps), x, op.number(0)), shape)


def _scattered(op: Op, x: str, indices: str, strides: tuple[int, int], kernel: tuple[int, int]) -> str:
    """[batch, pixels, channels]. What falls outside the picture goes to a spare pixel, which is then cut off."""
    places, inside, extents = [], [], []
    offsets = op.node("Div", indices, ints(kernel[1])), op.node("Mod", indices, ints(kernel[1]), fmod=1)
    for axis, offset, stride, taps in zip((1, 2), offsets, strides, kernel, strict=True):
        count = op.size(x, axis)
        margin = op.node("Div", op.node("Mul", op.node("Sub", count, ints(1)), ints(max(stride - taps, 0))), ints(2))
        starts = op.node("Sub", op.node("Mul", op.count_to(count), ints(stride)), margin)
        place = op.node("Add", op.reshape(starts, -1, *[1] * (3 - axis)), offset)
        extents.append(op.node("Mul", count, ints(taps)))
        inside.append(op.node("And", op.node("GreaterOrEqual", place, ints(0)), op.node("Less", place, extents[-1])))
        places.append(place)
    pixels, batch, channels = op.node("Mul", *extents), op.size(x, 0), op.size(x, 3)
    pixel = op.node("Add", op.node("Mul", places[0], extents[1]), places[1])
    pixel = op.node("Where", op.node("And", *inside), pixel, pixels)
    zeros = op.node("Expand", op.number(0), op.vector(batch, op.node("Add", pixels, ints(1)), channels))
    spread = op.node("ScatterElements", zeros, *(op.reshape(y, batch, -1, channels) for y in (pixel, x)), axis=1)
    return op.slice(spread, 1, 0, -1)
