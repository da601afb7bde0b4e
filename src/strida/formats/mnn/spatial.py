"""Operators over the height and width of an image: convolution, pooling and resampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from strida.errors import LimitError, ModelError, UnsupportedError
from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.inference import Value
from strida.formats.mnn.quantization import dequantize, quantize
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.schema import DATA_TYPES
from strida.formats.mnn.weights import convolution_weights, dequantized, shaped
from strida.formats.windows import spans, split_evenly
from strida.ir.dtypes import FLOAT32, INT8, is_float

_EXPLICIT, _VALID, _SAME = 0, 1, 2  # PadMode
_DEFAULT_COUNT, _INCLUDE_PADDING = 0, 1  # AvgPoolCountType
_POOLS = {0: "MaxPool", 1: "AveragePool"}
_NEAREST, _NEAREST_ROUNDED = 1, 4  # Interp.resizeType
_COORDINATE_RULES = {1: "align_corners", 2: "half_pixel", 3: "pytorch_half_pixel", 4: "asymmetric"}
_TENSORFLOW_HALF_PIXELS = 5
_LARGEST_UNROLLED_WINDOW = 1024  # each element of an Im2Col window becomes a slice


def _pads(params: Record) -> list[int]:
    """Top, left, bottom and right."""
    pads: list[int] = params.pads.tolist()
    if len(pads) == 2:  # before and after, along the only axis of a sequence
        return [pads[0], 0, pads[1], 0]
    return pads or [params.padY, params.padX] * 2


def _check_unpadded(params: Record) -> None:
    """MNN would count such amounts in the result's size or in the windows' places, but not in both."""
    if any(_pads(params)):
        raise UnsupportedError(f"the pads {_pads(params)} are not supported beside an automatic padding mode")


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
    if common.padMode == _EXPLICIT:
        window["pads"] = _pads(common)
    elif common.padMode == _VALID:
        _check_unpadded(common)
    elif common.padMode == _SAME and window["strides"] == [1, 1]:
        window["pads"] = split_evenly([span - 1 for span in _spans(window)])
    elif common.padMode == _SAME:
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
    window, (top, left, bottom, right) = _window(common), _pads(common)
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
    if common.padMode == _SAME:  # the result is the input's size times the stride
        window["pads"] = split_evenly([max(pixels, 0) for pixels in excess])
        window["output_padding"] = [max(-pixels, 0) for pixels in excess]
    else:
        window["pads"] = _pads(common)  # even in the VALID mode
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
    starts = g.constant(_pads(common)[:2], np.int64)
    if common.padMode == _SAME:
        excess = g.node("Sub", g.node("Sub", g.node("Shape", full, start=2), spare), wanted)
        starts = g.node("Div", g.node("Max", excess, 0), 2)
    return _activated(g, g.node("Slice", full, starts, g.node("Add", starts, wanted), [2, 3]), common)


@translates("Pooling", params="Pool")
def pooling(g: Emitter, op: Op) -> Value:
    params, kind = op.params, choose(_POOLS, op.params.type, "pooling type")
    if params.isGlobal:
        return g.as_image(op.x, lambda x: g.node(f"Global{kind}", x))
    if params.padType != _EXPLICIT:
        _check_unpadded(params)
    pads = _pads(params)
    window: dict[str, Any] = {"strides": [params.strideY, params.strideX]}
    if params.padType == _SAME:
        window["auto_pad"] = "SAME_UPPER"
    elif params.padType == _EXPLICIT:
        window |= {"pads": pads, "ceil_mode": params.ceilModel}
    if kind == "AveragePool":
        as_in_caffe = params.countType == _DEFAULT_COUNT and params.padType == _EXPLICIT and not len(params.pads)
        window["count_include_pad"] = int(as_in_caffe or params.countType == _INCLUDE_PADDING)

    def compute(x: Value) -> Value:
        kernel = [params.kernelY, params.kernelX]
        for axis, size in enumerate(x.sizes[2:]):
            if isinstance(size, int) and params.padType != _SAME:
                kernel[axis] = min(kernel[axis], size + pads[axis] + pads[axis + 2])
        return g.node(kind, x, kernel_shape=kernel, **window)

    return g.as_image(op.x, compute)


@translates("Pooling3D", params="Pool3D")
def pooling_3d(g: Emitter, op: Op) -> Value:
    params, kind = op.params, choose(_POOLS, op.params.type, "pooling type")
    if params.isGlobal:
        return g.node(f"Global{kind}", op.x)
    kernel, pads = params.kernels.tolist(), params.pads.tolist()
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": params.strides.tolist()}
    if params.padType == _SAME:
        window["auto_pad"] = "SAME_UPPER"
    elif params.padType == _EXPLICIT and pads:
        window["pads"] = pads * 2 if len(pads) == len(kernel) else pads
    return g.node(kind, op.x, **window)


@translates("Interp", params="Interp")
def interpolate(g: Emitter, op: Op) -> Value:
    params = op.params
    mode = choose({1: "nearest", 2: "linear", 3: "cubic", 4: "nearest"}, params.resizeType, "resize type")
    rounding = {_NEAREST: "floor", _NEAREST_ROUNDED: "round_prefer_floor"}.get(params.resizeType)
    if params.ctm == _TENSORFLOW_HALF_PIXELS and params.resizeType == _NEAREST:
        rule, rounding = "half_pixel", "round_prefer_ceil"  # the floor of x is the nearest to x - 0.5
    else:
        rule = _coordinate_rule(op)
    attributes = {"mode": mode, "coordinate_transformation_mode": rule, "nearest_mode": rounding}
    target = _resize_target(g, op)

    def compute(x: Value) -> Value:
        if is_float(target.dtype):
            return g.node("Resize", x, None, g.node("Concat", np.ones(2, FLOAT32), target, axis=0), **attributes)
        return g.node("Resize", x, None, None, g.join(g.node("Shape", x, end=2), target), **attributes)

    return g.as_image(op.x, compute)


def _coordinate_rule(op: Op) -> str:
    params = op.params
    if op.scope.model.is_static:  # the rule is already reduced to source = position * scale + offset
        if params.heightOffset or params.widthOffset:
            return "half_pixel"
        ratios = [op.x.fixed_size(axis) / op.described().blob.dims[axis] for axis in range(2, op.x.rank)]
        plain = np.allclose(ratios, [params.heightScale, params.widthScale][: len(ratios)])
        return "asymmetric" if plain else "align_corners"
    if params.ctm:
        return choose(_COORDINATE_RULES, params.ctm, "coordinate rule")
    if params.halfPixelCenters and params.resizeType != _NEAREST:
        return "half_pixel"
    return "align_corners" if params.alignCorners else "asymmetric"


def _resize_target(g: Emitter, op: Op) -> Value:
    """The new height and width if it is of integers, and else the factors for them."""
    params, given = op.params, op.optional(1)
    if op.scope.model.is_static:
        return g.constant([*op.described().blob.dims.tolist(), 1][2:4], np.int64)
    if given is None:
        if params.outputHeight and params.outputWidth:
            return g.constant([params.outputHeight, params.outputWidth], np.int64)
        return g.constant([params.heightScale, params.widthScale or 1], FLOAT32)
    target = given if is_float(given.dtype) else g.indices(given)
    if target.fixed_size(0) == 2:
        return target
    if target.array is not None:
        return g.constant([*target.numbers(), 1][2:4], target.dtype)
    return g.node("Slice", g.node("Concat", target, np.ones(1, target.dtype), axis=0), [2], [4])


@translates("Resize", params="Resize")
def resize(g: Emitter, op: Op) -> Value:
    factors = np.array([1, 1, op.params.yScale, op.params.xScale], FLOAT32)
    method = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    return g.as_image(op.x, lambda x: g.node("Resize", x, None, factors, **method))


@translates("GridSample", params="GridSample")
def grid_sample(g: Emitter, op: Op) -> Value:
    mode = choose({0: "linear", 1: "nearest"}, op.params.mode, "sampling mode")
    padding = choose({0: "zeros", 1: "border", 2: "reflection"}, op.params.paddingMode, "padding mode")
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": op.params.alignCorners}
    return g.as_image(op.x, lambda x: g.node("GridSample", x, op.inputs[1], **attributes))


@translates("LRN", params="LRN")
def local_response(g: Emitter, op: Op) -> Value:
    params = op.params
    if params.regionType:
        raise UnsupportedError("normalisation within a channel is not supported")
    attributes = {"size": params.localSize, "alpha": params.alpha, "beta": params.beta, "bias": params.bias}
    return g.as_image(op.x, lambda x: g.node("LRN", x, **attributes))
