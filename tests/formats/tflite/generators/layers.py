"""Convolutions, pools, resizing and matrix products."""

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    OPEN,
    Case,
    bias,
    constant,
    f32,
    quantized,
    weights,
)
from tests.formats.tflite.generators.draw import QUANTIZED, family, least
from tests.formats.tflite.test_layers import HYBRID


def layer(draw, shape, filter_shape, axis=0, kinds=("float32", *QUANTIZED)):
    """The input, weights, bias and output of a layer whose filters lie along `axis`."""
    kind, filters = draw.choice(kinds), filter_shape[axis]
    x = draw.tensor(kind, shape)
    if kind == "float32":
        return x, weights(*filter_shape), weights(filters), kind
    scale = 0.008 if kind == "q uint8" else np.array([draw.uniform(0.002, 0.008) for _ in range(filters)])
    dtype, zero = ("uint8", draw.randint(100, 150)) if kind == "q uint8" else ("int8", 0)
    matrix = constant(quantized(*filter_shape, scale=scale, zero=zero, axis=axis, dtype=dtype))
    offsets = bias(filters, scale * x.quantization.scale, "int64" if kind == "q int16" else "int32")
    return x, matrix, offsets, draw.tensor(kind, (), reach=12)


def windows(draw, axes, dilated=True):
    """The options that place a window, its size, and sizes of the input in which it fits."""
    fields, kernel, sizes = {"padding": draw.one(0, 1)}, draw.sizes(len(axes), high=4), []
    for axis, size in zip(axes, kernel, strict=True):
        fields[f"stride{axis}"], dilation = draw.one(1, 1, 2, 3, 4), draw.one(1, 1, 2, 3) if dilated else 1
        fields |= {f"dilation{axis}Factor": dilation} if dilated else {}
        needed = (size - 1) * dilation + 1 if fields["padding"] else 1
        sizes.append(OPEN if needed <= least(OPEN) and draw.flag() else needed + draw.randint(0, 6))
    return fields, kernel, sizes


@family
def convolution(draw):
    name = draw.one("CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
    fields, kernel, sizes = windows(draw, "DHW" if name == "CONV_3D" else "HW")
    fields |= draw.activation()
    (channels, filters), shape = draw.sizes(2), [draw.one(1, 2, OPEN), *sizes]
    if name == "CONV_3D":
        operands = [f32(*shape, channels), weights(*kernel, channels, filters), draw.one(None, weights(filters))]
        return Case(name, operands[: 2 + bool(operands[2])], options("Conv3D", **fields))
    if name == "DEPTHWISE_CONV_2D":
        *operands, out = layer(draw, [*shape, channels], [1, *kernel, channels * filters], axis=3)
        return Case(name, operands, options("DepthwiseConv2D", depthMultiplier=draw.one(0, filters), **fields), out)
    groups = draw.one(1, 1, 2, 3)
    *operands, out = layer(draw, [*shape, channels * groups], [filters * groups, *kernel, channels])
    return Case(name, operands, options("Conv2D", **fields), out)


@family
def transposed_convolution(draw):
    volume = draw.random() < 0.25
    axes = "DHW" if volume else "HW"
    fields, kernel, sizes = windows(draw, axes, dilated=volume)
    sizes, shape = [least(size) for size in sizes], []
    for axis, size, length in zip(axes, sizes, kernel, strict=True):  # what the forward convolution would give
        lost = (length - 1) * fields.get(f"dilation{axis}Factor", 1) * fields["padding"]
        shape.append(-(-(size - lost) // fields[f"stride{axis}"]))
    batch, channels, filters = draw.sizes(3, high=3)
    wanted = draw.given([batch, *sizes, filters])
    if volume:
        operands = [wanted, weights(*kernel, filters, channels), f32(batch, *shape, channels), weights(filters)]
        return Case("CONV_3D_TRANSPOSE", operands, options("Conv3D", **fields, **draw.activation()), "float32")
    x, matrix, offsets, out = layer(draw, [batch, *shape, channels], [filters, *kernel, channels])
    settings = options("TransposeConv", **fields, **draw.activation())
    return Case("TRANSPOSE_CONV", [wanted, matrix, x, offsets][: draw.one(3, 4)], settings, out)


@family
def pool(draw):
    name = draw.one("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
    fields, (height, width), sizes = windows(draw, "HW", dilated=False)
    kind = "float32" if name == "L2_POOL_2D" else draw.one("float32", *QUANTIZED)
    x = draw.tensor(kind, [draw.one(1, OPEN), *sizes, draw.randint(1, 5)])
    return Case(name, [x], options("Pool2D", filterHeight=height, filterWidth=width, **fields, **draw.activation()))


@family
def resizing(draw):
    mode = draw.one({}, {}, {"alignCorners": True}, {"halfPixelCenters": True})
    if draw.random() < 0.3:
        x = draw.tensor(draw.one("float32", "q uint8"), draw.shape(4))
        return Case("RESIZE_BILINEAR", [x, draw.given(draw.sizes(2, high=12))], options("ResizeBilinear", **mode))
    mode = draw.one(mode, mode, mode, {"alignCorners": True, "halfPixelCenters": True})
    size = draw.randint(1, 300)
    lengths = [draw.one(draw.randint(1, 600), size * draw.randint(1, 9), max(size // 7, 1)), draw.randint(1, 9)]
    x = draw.tensor(draw.one("float32", *QUANTIZED), [draw.one(1, OPEN), size, draw.one(1, 3, OPEN), 2])
    settings = options("ResizeNearestNeighbor", **mode)
    return Case("RESIZE_NEAREST_NEIGHBOR", [x, draw.given(lengths)], settings, steps=0)


@family
def product(draw):
    rows, depth, columns = draw.sizes(3, high=9)
    leading = draw.shape(0, 2)
    if draw.flag():
        keep = draw.flag()
        x, matrix, offsets, out = layer(draw, [*leading, depth * (1 if keep else draw.one(1, 2))], [columns, depth])
        settings = options("FullyConnected", keepNumDims=keep, **draw.activation())
        return Case("FULLY_CONNECTED", [x, matrix, draw.one(offsets, None)], settings, out)
    kind, left, right = draw.one("float32", "q int8", "q int8", "q int16"), draw.flag(), draw.flag()
    x = draw.tensor(kind, [*draw.broadcastable(leading), *([depth, rows] if left else [rows, depth])])
    y = draw.tensor(kind, [*draw.broadcastable(leading), *([columns, depth] if right else [depth, columns])])
    out = "int32" if kind == "q int8" and draw.flag() else draw.tensor(kind, (), reach=30)
    return Case("BATCH_MATMUL", [x, y], options("BatchMatMul", adjX=left, adjY=right), out)


@family
def hybrid(draw):
    """Float layers with int8 weights. LiteRT rounds their input to 8 bits, and Strida does not."""
    depth, filters, rounding = draw.one(4, 8, 12), draw.randint(2, 5), {"asymmetricQuantizeInputs": draw.flag()}
    fields, kernel, sizes = windows(draw, "HW")

    def matrix(*shape, axis=0, per_channel=None):
        scales = [draw.uniform(0.004, 0.008) for _ in range(shape[axis] if per_channel or draw.flag() else 1)]
        return constant(quantized(*shape, scale=scales, zero=0, axis=axis))

    picture, transposed = f32(draw.one(1, 2), *sizes, depth), draw.flag()
    right = constant(quantized(*([filters, depth] if transposed else [depth, filters]), scale=0.008, zero=0))
    name, operands, settings = draw.one(
        ("CONV_2D", [picture, matrix(filters, *kernel, depth), weights(filters)], options("Conv2D", **fields)),
        (
            "DEPTHWISE_CONV_2D",
            [picture, matrix(1, *kernel, depth, axis=3, per_channel=True), weights(depth)],
            options("DepthwiseConv2D", **fields),
        ),
        ("FULLY_CONNECTED", [f32(3, 2, depth), matrix(filters, depth), None], options("FullyConnected", **rounding)),
        ("BATCH_MATMUL", [f32(2, OPEN, depth), right], options("BatchMatMul", adjY=transposed, **rounding)),
    )
    return Case(name, operands, settings, tolerance=HYBRID)
