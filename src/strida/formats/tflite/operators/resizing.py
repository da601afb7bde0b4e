"""Resizing pictures. The nearest pixel is found with LiteRT's own arithmetic, as any other rounding picks others."""

from __future__ import annotations

from functools import partial

import numpy as np

from strida.errors import ModelError
from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.operators.convolution import channels_first, computes_channels_first, select_elements
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, INT64

_FIXED_ONE = ints(1 << 16)
_HALF = np.array(0.5, FLOAT32)
_LONGEST_TABLE = 1 << 16  # of positions that are worked out while reading


def _resize(op: Op, x: str, placing: str, **method: str) -> str:
    sizes = op.vector(op.sizes(x, 0, 2), op.flat_integers(1))  # onnxruntime mistreats the shorter form with `axes`
    return op.node("Resize", x, None, None, sizes, coordinate_transformation_mode=placing, **method)


@computes_channels_first("RESIZE_BILINEAR")
def resize_bilinear(op: Op) -> str:
    placing = "half_pixel" if op.options.HalfPixelCenters() else "asymmetric"
    placing = "align_corners" if op.options.AlignCorners() else placing
    return _resize(op, op.real(0, channels_first()), placing, mode="linear")


@translates("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(op: Op) -> str:
    lengths, declared = op.flat_integers(1), op.input(0).shape[1:3] if op.input(0).rank == 4 else (None, None)
    if not isinstance(lengths, str) and (len(lengths) != 2 or lengths.min() < 1):
        raise ModelError(f"{op.label} needs a height and a width, not {lengths.tolist()}")
    sizes = [op.size(op.stored(0), axis) if size is None else ints(size) for axis, size in enumerate(declared, 1)]
    sources = [_sources(op, size, op.fold("Gather", lengths, ints(axis))) for axis, size in enumerate(sizes)]
    if all(map(_only_repeats, sources, declared)):  # which needs no kernel
        return select_elements(op, partial(_resize, op, placing="half_pixel", mode="nearest"))
    rows, columns = sources
    return op.node("Gather", op.node("Gather", op.like_output(0), rows, axis=1), columns, axis=2)


def _sources(op: Op, size: Value, length: Value) -> Value:
    """For each of `length` pixels, the one of `size` that it copies."""
    corners, centres = op.options.AlignCorners(), op.options.HalfPixelCenters()
    steps = op.count_to(length) if isinstance(length, str) or length > _LONGEST_TABLE else np.arange(length.item())
    last = op.fold("Sub", size, ints(1))
    if op.output.dtype.itemsize == 1 and not (corners or centres):  # the kernel for bytes works in fixed point
        stride = op.fold("Add", op.fold("Div", op.fold("Mul", size, _FIXED_ONE), length), ints(1))
        return op.fold("Min", op.fold("Div", op.fold("Mul", steps, stride), _FIXED_ONE), last)
    if corners:
        single = op.fold("Equal", length, ints(1))
        size, length = (op.fold("Where", single, x, op.fold("Sub", x, ints(1))) for x in (size, length))
    steps, size, length = (op.converted(x, FLOAT32) for x in (steps, size, length))
    places = op.fold("Mul", op.fold("Add", steps, _HALF) if centres else steps, op.fold("Div", size, length))
    if corners:  # rounds halves up; adding one half would take the float just below it up as well
        places = op.fold("Add", places, np.nextafter(_HALF, np.float32(0)))
    return op.fold("Min", op.converted(op.fold("Floor", places), INT64), last)


def _only_repeats(sources: Value, size: int | None) -> bool:
    if isinstance(sources, str) or not size or len(sources) % size:
        return False
    return np.array_equal(sources, np.arange(size).repeat(len(sources) // size))
