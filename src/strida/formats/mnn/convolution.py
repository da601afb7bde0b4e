"""Convolutions, their transposes, and the unfolding from which the converter builds those in 3-D."""

from __future__ import annotations

from typing import Any

import numpy as np

from strida.errors import LimitError, ModelError, UnsupportedError
from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.padding import EXPLICIT, SAME, VALID, check_unpadded, listed_pads
from strida.formats.mnn.quantization import dequantize, quantize
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op, translates
from strida.formats.mnn.schema import DATA_TYPES
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import convolution_weights, dequantized, shaped
from strida.formats.windows import spans, split_evenly
from strida.ir.dtypes import FLOAT32, INT8, is_float

_LARGEST_UNROLLED_WINDOW = 1024  # each element of an Im2Col window becomes a slice


def _window(common: Record) -> dict[str, Any]:
    """A convolution's attributes, other than its padding."""
    window = {
        "kernel_shape": [common.kernelY, common.kernelX],
        "strides": [common.strideY, common.strideX],
        "dilations": [common.dilateY, common.dilateX],
    }
    if min(common.group, common.outputCount + 1, *[min(pair) for pair in window.values()]) < 1:
        raise ModelError(f"its sizes must be positive: {window}, {common.group} groups, {common.outputCount} outputs")
    return window


def _spans(window: dict[str, Any]) -> list[int]:
    return spans(window["kernel_shape"], window["dilations"])


def _activated(g: Emitter, x: Value, common: Record) -> Value:
    if common.relu6:
        return g.node("Clip", x, 0, 6)
    return g.node("Relu", x) if common.relu else x


def _group(op: Op) -> int:
    return int(op.params.common.outputCount if "Depthwise" in op.name else op.params.common.group)


def _weights_and_bias(g: Emitter, op: Op, shape: list[int]) -> tuple[Value, Value | None]:
    if len(op.inputs) > 1 + op.params.common.hasOutputShape:
        return op.inputs[1], op.optional(2)
    weights, bias = convolution_weights(g, op, shape)
    return weights, g.constant(shaped(bias, [op.params.common.outputCount])) if len(bias) else None


def _convolve(g: Emitter, op: Op, x: Value, weights: Value, bias: Value | None) -> Value:
    common = op.params.common
    window = _window(common)
    if common.padMode == EXPLICIT:
        window["pads"] = listed_pads(common)
    elif common.padMode == VALID:
        check_unpadded(common)
    elif common.padMode == SAME and window["strides"] == [1, 1]:
        window["pads"] = split_evenly([span - 1 for span in _spans(window)])
    elif common.padMode == SAME:
        window["auto_pad"] = "SAME_UPPER"

    def compute(image: Value) -> Value:
        group, channels, per_group = _group(op), image.sizes[1], weights.sizes[1]
        if isinstance(channels, int) and isinstance(per_group, int) and channels != per_group * group:
            raise ModelError(f"its weights are for {per_group * group} channels, but its input has {channels}")
        return _activated(g, g.node("Conv", image, weights, bias, group=group, **window), common)

    return g.as_image(x, compute)


def _kernel_shape(common: Record) -> list[int]:
    return [common.outputCount, -1, common.kernelY, common.kernelX]


@translates("Convolution", "ConvolutionDepthwise", params="Convolution2D")
def convolution(g: Emitter, op: Op) -> Value:
    if op.x.dtype == INT8:
        raise UnsupportedError("its input is int8, and the file gives no scale for it")
    return _convolve(g, op, op.x, *_weights_and_bias(g, op, _kernel_shape(op.params.common)))


@translates("Im2Col", params="Convolution2D")
def windows_as_columns(g: Emitter, op: Op) -> Value:
    """Gives [channels * window, batch * positions]. The converter builds 3-D convolutions from it."""
    common = op.params.common
    window, (top, left, bottom, right) = _window(common), listed_pads(common)
    if common.kernelY * common.kernelX > _LARGEST_UNROLLED_WINDOW:
        raise LimitError(f"its window may have at most {_LARGEST_UNROLLED_WINDOW} elements")
    padded = g.node("Pad", op.x, [0, 0, top, left, 0, 0, bottom, right])
    (height, width), taps = _spans(window), []
    for row in range(0, height, common.dilateY):
        for column in range(0, width, common.dilateX):
            ends = [row + 1 - height or END, column + 1 - width or END]
            tap = g.node("Slice", padded, [row, column], ends, [2, 3], window["strides"])
            taps.append(g.node("Unsqueeze", tap, [2]))
    return g.node("Flatten", g.transpose(g.node("Concat", *taps, axis=2), [1, 2, 0, 3, 4]), axis=2)


@translates("Col2Im", params="Convolution2D")
def columns_as_windows(g: Emitter, op: Op) -> Value:
    """Sums [batch, channels * window, positions] into images whose height and width are input 1."""
    window = _window(op.params.common)
    kernel = window.pop("kernel_shape")
    return g.node("Col2Im", op.x, g.indices(op.inputs[1]), kernel, pads=listed_pads(op.params.common), **window)


@translates("ConvInt8", "DepthwiseConvInt8", params="Convolution2D")
def integer_convolution(g: Emitter, op: Op) -> Value:
    common, integers, packing = op.params.common, op.params.symmetricQuan, op.params.quanParameter
    if len(integers.weight) and len(integers.scale):  # these scales lead from sums of codes to output codes
        scales, input_step, output_step = shaped(integers.scale, [common.outputCount]), 1, 1
        weights = dequantized(g, shaped(integers.weight, _kernel_shape(common)), scales, np.zeros_like(scales))
        bias: Value | None = g.constant(shaped(integers.bias, scales.shape) * scales, FLOAT32)
    else:
        weights, bias = _weights_and_bias(g, op, _kernel_shape(common))
        input_step, output_step = packing.scaleIn or 1, packing.scaleOut or 1
    if is_float(op.x.dtype):  # tensors with quantInfo are held as real numbers
        return _convolve(g, op, op.x, weights, bias)
    result = _convolve(g, op, dequantize(g, op.x, input_step, integers.zeroPoint), weights, bias)
    if DATA_TYPES.get(integers.outputDataType) == "FLOAT":
        return result
    return quantize(g, result, output_step, integers.outputZeroPoint, integers.clampMin, integers.clampMax)


@translates("Deconvolution", "DeconvolutionDepthwise", params="Convolution2D")
def deconvolution(g: Emitter, op: Op) -> Value:
    common, window, group = op.params.common, _window(op.params.common), _group(op)
    weights, bias = _weights_and_bias(g, op, [-1, common.outputCount // group, common.kernelY, common.kernelX])
    excess = [span - stride for span, stride in zip(_spans(window), window["strides"], strict=True)]
    if common.hasOutputShape:
        return g.as_image(op.x, lambda x: _deconvolved_to_size(g, op, x, weights, bias))
    if common.padMode == SAME:  # the result is the input's size times the stride
        window["pads"] = split_evenly([max(pixels, 0) for pixels in excess])
        window["output_padding"] = [max(-pixels, 0) for pixels in excess]
    else:
        window["pads"] = listed_pads(common)  # even in the VALID mode
        window["output_padding"] = [*common.outPads.tolist(), 0, 0][:2]

    def compute(x: Value) -> Value:
        return _activated(g, g.node("ConvTranspose", x, weights, bias, group=group, **window), common)

    return g.as_image(op.x, compute)


def _deconvolved_to_size(g: Emitter, op: Op, x: Value, weights: Value, bias: Value | None) -> Value:
    """The last input is the result's shape, channels last. The full result is cut down to it."""
    common = op.params.common
    window = _window(common)
    spare = [stride - 1 for stride in window["strides"]]
    full = g.node("ConvTranspose", x, weights, bias, group=_group(op), output_padding=spare, **window)
    wanted = g.node("Slice", g.indices(op.inputs[-1]), [1], [3])
    starts = g.constant(listed_pads(common)[:2], np.int64)
    if common.padMode == SAME:
        excess = g.node("Sub", g.node("Sub", g.node("Shape", full, start=2), spare), wanted)
        starts = g.node("Div", g.node("Max", excess, 0), 2)
    return _activated(g, g.node("Slice", full, starts, g.node("Add", starts, wanted), [2, 3]), common)
