"""Quantised activations, which become Quantize/Dequantize pairs around float operators."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op, translates
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import along_channels
from strida.ir.dtypes import FLOAT32, INT8, UINT8, Array, DType
from strida.ir.graph import Graph, TensorInfo

_MOVEMENTS = {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def quantize(g: Emitter, x: Value, scale: float, zero: float, low: float, high: float, dtype: DType = INT8) -> Value:
    """`zero` and the bounds are int8 codes. As uint8, every code is 128 higher."""
    if low > -128 or high < 127:
        x = g.node("Clip", x, (low - zero) * scale, (high - zero) * scale)
    return g.node("QuantizeLinear", x, scale, np.array(round(zero) + (128 if dtype == UINT8 else 0), dtype))


def dequantize(g: Emitter, x: Value, scale: float, zero: float) -> Value:
    return g.node("DequantizeLinear", x, np.array(scale, FLOAT32), np.array(round(zero), x.dtype))


def _applies(info: Record) -> bool:
    return bool(info.scale > 0 and -128 <= info.zero <= 127 and info.min < info.max)


def rounded(g: Emitter, x: Value, info: Record) -> Value:
    """`x` on the grid that a fully quantised model gives its tensor, if it gives one."""
    if x.dtype != FLOAT32 or not _applies(info):
        return x
    low = min(info.min, info.zero)  # a ReLU gives real zeros even where `min` is above the zero point
    # The codes are never seen, and onnxruntime cannot load int8 pairs that stand next to a transpose.
    codes = quantize(g, x, info.scale, info.zero, low, info.max, UINT8)
    return dequantize(g, codes, info.scale, round(info.zero) + 128)


def dequantized_input(g: Emitter, x: Value, info: Record) -> Value:
    return dequantize(g, x, info.scale, info.zero) if x.dtype == INT8 and _applies(info) else rounded(g, x, info)


def with_grid(graph: Graph, end: TensorInfo) -> TensorInfo:
    """An input or output with the scale and zero point of the node that turns it into real numbers, or made it."""
    if end.dtype not in (INT8, UINT8):
        return end
    same_codes = {end.name}
    for node in graph.nodes if end in graph.inputs else reversed(graph.nodes):
        ends = {node.inputs[0], node.outputs[0]}
        if ends & same_codes and node.op in _MOVEMENTS:
            same_codes |= ends
        elif ends & same_codes and node.op in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (graph.initializers[name].item() for name in node.inputs[1:])
            # 1 stands in where the file gives no step, or one for each channel.
            return end if scale == 1 else replace(end, scale=scale, zero_point=zero_point)
    return end


def _zero_points(params: Record) -> Array:
    return np.asarray(params.floatzeros if len(params.floatzeros) else [params.zeroPoint], FLOAT32)


@translates("FloatToInt8", params="QuantizedFloatParam")
def float_to_int8(g: Emitter, op: Op) -> Value:
    """Its `tensorScale` is a multiplier: the reciprocal of a step."""
    params, zeros = op.params, _zero_points(op.params)
    if len(params.tensorScale) == len(zeros) == 1 and params.tensorScale[0] > 0 and zeros[0] == round(zeros[0]):
        return quantize(g, op.x, 1 / float(params.tensorScale[0]), float(zeros[0]), params.clampMin, params.clampMax)
    x = g.channels_first(op.x)
    codes = g.node("Add", g.node("Mul", x, along_channels(x, params.tensorScale)), along_channels(x, zeros))
    return g.to_layout(quantize(g, codes, 1, 0, params.clampMin, params.clampMax), op.x.layout)


@translates("Int8ToFloat", params="QuantizedFloatParam")
def int8_to_float(g: Emitter, op: Op) -> Value:
    scales, zeros = op.params.tensorScale, _zero_points(op.params)
    if op.x.dtype == FLOAT32:  # a tensor with quantInfo, which is already held as real numbers
        return op.x
    if len(scales) == len(zeros) == 1 and op.x.dtype == INT8 and zeros[0] == round(zeros[0]):
        return dequantize(g, op.x, float(scales[0]), float(zeros[0]))
    x = g.channels_first(op.x)
    centred = g.node("Sub", g.cast(x, FLOAT32), along_channels(x, zeros))
    return g.to_layout(g.node("Mul", centred, along_channels(x, scales)), op.x.layout)


@translates("DynamicQuant")
def dynamic_quant(g: Emitter, op: Op) -> list[Value]:
    """Unlike ONNX's DynamicQuantizeLinear, its range need not include zero, and its zero point is a float."""
    low, high = (g.node(extreme, op.x, keepdims=0) for extreme in ("ReduceMin", "ReduceMax"))
    step = g.node("Div", g.node("Sub", high, low), 255)
    zero = g.node("Sub", g.node("Round", g.node("Div", g.node("Neg", low), step)), 128)
    return [
        quantize(g, g.node("Add", g.node("Div", op.x, step), zero), 1, 0, -128, 127),
        g.reshape(step, [1]),
        g.reshape(zero, [1]),
    ]
