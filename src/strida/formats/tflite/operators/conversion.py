"""Operators that change the type of their elements, or the steps that they are counted in."""

from __future__ import annotations

import math

import numpy as np

from strida.formats.tflite.model import Quantization
from strida.formats.tflite.op import Op
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, INT32, INT64, UINT8, highest, is_float, is_integer, lowest

_PACKED_RANGES = {"INT2": (-2, 1), "INT4": (-8, 7), "UINT4": (0, 15)}


@translates("CAST")
def cast(op: Op) -> str:
    """Floats stop at the ends of an integer type's range."""
    x, source, target = op.stored(0), op.input(0).dtype, op.output.dtype
    packed = _PACKED_RANGES.get(op.output.type_name)
    if not (is_float(source) and (packed or is_integer(target))):
        return op.cast(x, target)
    if source.itemsize < 4:
        x, source = op.cast(x, FLOAT32), FLOAT32
    least, most = packed or (lowest(target), highest(target))
    if target.itemsize < source.itemsize:
        x = op.node("Clip", x, np.array(least, source), np.array(most, source))
        return op.cast(op.cast(x, INT32) if packed else x, target)  # ONNX rounds into four bits
    fits = op.node("Less", x, np.array(most + 1, source))  # the largest integer itself is no float
    return op.node("Where", fits, op.cast(op.node("Max", x, np.array(least, source)), target), np.array(most, target))


@translates("BITCAST")
def bitcast(op: Op) -> str:
    source, target = op.input(0).dtype, op.output.dtype
    if source != target and not (is_integer(source) and is_integer(target) and source.itemsize == target.itemsize):
        raise op.unsupported(f"reading the bits of {source} as {target}")
    return op.cast(op.stored(0), target)


@translates("QUANTIZE")
def quantize(op: Op) -> str:
    given, wanted = op.input(0).quantization, op.output.quantization
    per_tensor = given and wanted and given.axis is None and wanted.axis is None
    if given and wanted and per_tensor and INT32 in (op.input(0).dtype, op.output.dtype):
        return _requantized(op, given, wanted)
    return op.finish(op.real(0))


def _requantized(op: Op, given: Quantization, wanted: Quantization) -> str:
    """In fixed point, since float32 has too few digits for int32, and not every device has float64."""
    ratio, limits = float(given.scale) / float(wanted.scale), np.iinfo(op.output.dtype)
    bits = min(max(31 - math.frexp(ratio)[1], 0), 62)
    multiplier = min(round(ratio * 2**bits), 2**31 - 1)
    steps = op.node("Sub", op.integers(0), given.zero_point.astype(INT64))
    product = op.node("Mul", steps, np.array(multiplier, INT64))
    half = op.node("Mul", op.node("Sign", steps), np.array(2**bits // 2, INT64))
    rounded = op.node("Div", op.node("Add", product, half), np.array(2**bits, INT64))
    shifted = op.node("Add", rounded, wanted.zero_point.astype(INT64))
    return op.cast(op.node("Clip", shifted, np.array(limits.min, INT64), np.array(limits.max, INT64)), op.output.dtype)


@translates("DEQUANTIZE")
def dequantize(op: Op) -> str:
    exact = op.input(0).quantization and op.output.dtype == FLOAT32
    return op.real(0) if exact else op.cast(op.real(0), op.output.dtype)


@translates("DENSIFY")
def densify(op: Op) -> str:
    return op.stored(0)  # sparse weights are expanded as they are read


@translates("FAKE_QUANT")
def fake_quant(op: Op) -> str:
    options = op.options
    if not 2 <= options.NumBits() <= 16 or options.Min() >= options.Max():
        raise op.unsupported(f"{options.NumBits()} bits from {options.Min()} to {options.Max()}")
    first, last = int(options.NarrowRange()), 2 ** options.NumBits() - 1
    scale = (options.Max() - options.Min()) / (last - first)
    zero = min(max(math.floor(first - options.Min() / scale + 0.5), first), last)  # 0.0 must fall on a step
    clipped = op.node("Clip", op.real(0), op.number((first - zero) * scale), op.number((last - zero) * scale))
    steps = Quantization(op.number(scale), np.array(zero, UINT8 if last < 256 else np.uint16))
    return op.dequantize(op.quantize(clipped, steps), steps)
