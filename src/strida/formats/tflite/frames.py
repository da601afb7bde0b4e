"""Cuts an axis into windows, for the operators that ONNX has no window of its own for."""

from __future__ import annotations

import numpy as np

from strida.errors import ModelError
from strida.formats.tflite.op import Op, ints
from strida.ir.dtypes import INT64


def frames(op: Op, x: str, axis: int, length: int, stride: int) -> str:
    """Replaces `axis` by two: one for the windows that fit in it, which may be none, and one along each window."""
    if min(length, stride) < 1:
        raise ModelError(f"{op.label} has windows of {length} in steps of {stride}; both must be at least 1")
    end = op.reshape(op.node("Sub", op.size(x, axis), ints(length - 1)))
    starts = op.node("Range", np.array(0, INT64), end, np.array(stride, INT64))
    places = op.node("Add", op.node("Unsqueeze", starts, ints(1)), op.count_to(ints(length)))
    return op.node("Gather", x, places, axis=axis)
