"""The Fourier transform, and what takes its complex results apart. Their last axis is (real, imaginary)."""

from __future__ import annotations

import numpy as np

from strida.formats.tflite.complex_numbers import part
from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import INT64


@translates("RFFT2D")
def rfft2d(op: Op) -> str:
    lengths = op.integers(1)
    height, width = (op.fold("Gather", lengths, ints(axis)) for axis in (0, 1))
    x = op.stored(0)
    for axis, length in ((-2, height), (-1, width)):  # cut or fill with zeros to the transform's lengths
        x = op.slice(x, axis, 0, length)
        x = op.node("Pad", x, op.vector(0, op.node("Sub", length, op.size(x, axis))), None, ints(axis))
    # ONNX keeps the first axis for a batch, so all the leading ones become one.
    y = op.node("DFT", op.reshape(x, -1, height, width, 1), None, np.array(2, INT64), onesided=1)
    if isinstance(height, str) or height > 1:
        y = op.node("DFT", y, None, np.array(1, INT64))
    return op.reshape(y, op.sizes(x, 0, -1), op.size(y, 2), 2)


@translates("REAL", "IMAG")
def one_part(op: Op) -> str:
    return part(op, op.stored(0), int(op.name == "IMAG"))


@translates("COMPLEX_ABS")
def magnitude(op: Op) -> str:
    return op.node("ReduceL2", op.stored(0), ints(-1), keepdims=0)
