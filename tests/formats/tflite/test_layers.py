"""Convolutions, pools, resizing and matrix products, against LiteRT."""

import struct
from dataclasses import replace

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import OPEN, Case, bias, constant, each, f32, fed, int8_weights, quantized, weights
from tests.formats.tflite.oracles import xnnpack

SAME, VALID = 0, 1
SCALES = np.array([0.004, 0.008, 0.006, 0.002])
WIDE = quantized(scale=0.2, zero=-7)
# LiteRT rounds a hybrid layer's input to 8 bits, and Strida does not.
HYBRID = 0.02
MISLABELLED = replace(  # signed weights, as early converters stored them
    constant(quantized(4, 16, zero=0, dtype="uint8")), value=np.arange(-96, 96, 3).astype("uint8").reshape(4, 16)
)


def window(kind, padding, strides=(1, 1), **fields):
    return options(kind, padding=padding, strideH=strides[0], strideW=strides[1], **fields)


def pool(padding, strides, size, **fields):
    return window("Pool2D", padding, strides, filterHeight=size[0], filterWidth=size[1], **fields)


def conv(x, *args, **fields):
    return Case("CONV_2D", [x, weights(4, 3, 2, 3), weights(4)], window("Conv2D", *args, **fields))


CONVOLUTIONS = [
    conv(f32(2, 7, 6, 3), VALID, (2, 1), fusedActivationFunction=3),
    conv(f32(1, 8, 7, 3), SAME, (2, 2)),
    conv(f32(1, 8, 8, 3), SAME, (4, 4)),
    conv(f32(OPEN, OPEN, OPEN, 3), SAME, (2, 2)),
    conv(f32(1, OPEN, 7, 3), SAME, dilationHFactor=2, dilationWFactor=3),
    conv(f32(1, 8, 7, 3), SAME, (2, 2), dilationHFactor=2),
    conv(f32(1, 5, 5, 6), SAME),  # two groups
    Case(
        "DEPTHWISE_CONV_2D",
        [f32(1, 6, 7, 3), weights(1, 3, 3, 6), weights(6)],
        window("DepthwiseConv2D", SAME, (2, 1), depthMultiplier=2, fusedActivationFunction=1),
    ),
    Case(
        "CONV_3D", [f32(1, 4, 5, 6, 2), weights(2, 3, 2, 2, 3), weights(3)], window("Conv3D", SAME, (2, 1), strideD=1)
    ),
    Case(
        "CONV_3D_TRANSPOSE",
        [[1, 4, 6, 3, 3], weights(2, 3, 2, 3, 2), f32(1, 2, 3, 3, 2), weights(3)],
        window("Conv3D", SAME, (2, 1), strideD=2),
    ),
    *(
        Case(
            "TRANSPOSE_CONV",
            [shape, weights(2, 3, 4, 3), f32(1, 3, 4, 3), weights(2)],
            window("TransposeConv", padding, (2, 2), fusedActivationFunction=1),
            out="float32",
        )
        for padding, sizes in [(SAME, (6, 8)), (SAME, (5, 7)), (VALID, (7, 10)), (VALID, (8, 11))]
        for shape in ([1, *sizes, 2], fed([1, *sizes, 2]))
    ),
    *(
        Case(
            "TRANSPOSE_CONV",
            [
                fed([1, 8, 8, 2]),
                weights(2, size, size, 3),
                replace(fed(np.ones((1, 4, 4, 3)), "float32"), shape=open_x),
            ],
            window("TransposeConv", SAME, (2, 2)),
            out="float32",
        )
        for size, open_x in [(1, (1, OPEN, 4, 3)), (5, (1, OPEN, 4, 3))]
    ),
    Case(
        "Convolution2DTransposeBias",
        [f32(1, 4, 6, 3), weights(2, 2, 2, 3), weights(2)],
        struct.pack("<3i", 1, 2, 2),
        f32(1, 8, 12, 2),
        xnnpack,
    ),
]

POOLS = [
    *(
        Case(name, [x], settings)
        for name in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
        for x, settings in [
            (f32(2, 7, 6, 3), pool(VALID, (2, 1), (3, 2), fusedActivationFunction=2)),
            (f32(1, OPEN, OPEN, 3), pool(SAME, (2, 2), (3, 3))),
            (f32(1, 8, 8, 2), pool(SAME, (4, 4), (1, 2))),
        ]
    ),
    *(
        Case(name, [f32(1, 4, OPEN, 2), size], options(kind, **mode))
        for name, kind in [("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")]
        for size, mode in [([9, 3], {}), (fed([7, 11]), {"alignCorners": True}), ([8, 5], {"halfPixelCenters": True})]
    ),
    *(
        Case(
            "RESIZE_NEAREST_NEIGHBOR", [x, [length, 1]], options("ResizeNearestNeighbor"), steps=0, open_sizes=(size, 5)
        )
        for x, size, length in [
            (f32(1, 49, 1, 1), 0, 7),
            (f32(1, OPEN, 1, 1), 1080, 224),
            (quantized(1, 33, 1, 1), 0, 513),
        ]
    ),
]

PRODUCTS = [
    Case("FULLY_CONNECTED", [f32(OPEN, 5), weights(3, 5), weights(3)], options("FullyConnected")),
    Case("FULLY_CONNECTED", [f32(2, 2, 3), f32(4, 6), None], options("FullyConnected", fusedActivationFunction=1)),
    Case("FULLY_CONNECTED", [f32(2, OPEN, 5), weights(3, 5), weights(3)], options("FullyConnected", keepNumDims=True)),
    Case("BATCH_MATMUL", [f32(2, 1, 3, 4), f32(3, 4, 5)], options("BatchMatMul")),
    Case("BATCH_MATMUL", [f32(2, 4, 3), f32(5, 4)], options("BatchMatMul", adjX=True, adjY=True)),
]

QUANTIZED = [
    Case(
        "CONV_2D",
        [quantized(1, 6, 7, 3), int8_weights(4, 3, 3, 3, scale=SCALES), bias(4, SCALES * 0.05)],
        window("Conv2D", SAME, (2, 2), fusedActivationFunction=1),
        WIDE,
    ),
    Case(
        "CONV_2D",
        [
            quantized(1, 5, 5, 3, zero=120, dtype="uint8"),
            constant(quantized(4, 3, 3, 3, scale=0.004, zero=140, dtype="uint8")),
            bias(4, 0.004 * 0.05),
        ],
        window("Conv2D", SAME),
        quantized(scale=0.2, zero=128, dtype="uint8"),
    ),
    Case(
        "CONV_2D",
        [
            quantized(1, 5, 5, 3, scale=1e-4, zero=0, dtype="int16"),
            int8_weights(4, 3, 3, 3, scale=SCALES),
            bias(4, SCALES * 1e-4, "int64"),
        ],
        window("Conv2D", SAME),
        quantized(scale=1e-3, zero=0, dtype="int16"),
    ),
    Case(
        "DEPTHWISE_CONV_2D",
        [quantized(1, 6, 7, 4), int8_weights(1, 3, 3, 4, scale=SCALES, axis=3), bias(4, SCALES * 0.05)],
        window("DepthwiseConv2D", SAME, depthMultiplier=1),
        WIDE,
    ),
    Case(
        "TRANSPOSE_CONV",
        [[1, 6, 6, 4], int8_weights(4, 3, 3, 2, scale=SCALES), quantized(1, 3, 3, 2), bias(4, SCALES * 0.05)],
        window("TransposeConv", SAME, (2, 2)),
        WIDE,
    ),
    *(
        Case(
            "FULLY_CONNECTED",
            [quantized(2, 3, 8), int8_weights(4, 8), bias(4, 0.008 * 0.05)],
            options("FullyConnected", keepNumDims=keep),
            WIDE,
        )
        for keep in (False, True)
    ),
    Case("BATCH_MATMUL", [quantized(2, 3, 4), quantized(2, 4, 5, scale=0.01)], options("BatchMatMul"), WIDE),
    Case("BATCH_MATMUL", [quantized(2, 3, 4), quantized(5, 4)], options("BatchMatMul", adjY=True), "int32"),
    Case("AVERAGE_POOL_2D", [quantized(1, 5, 5, 2)], pool(SAME, (2, 2), (3, 3))),
    *(
        Case("MAX_POOL_2D", [quantized(1, 5, 5, 2)], pool(SAME, (2, 2), (2, 2), fusedActivationFunction=kind), steps=0)
        for kind in (0, 3)
    ),
    Case("RESIZE_BILINEAR", [quantized(1, 3, 3, 2), [6, 6]], options("ResizeBilinear", halfPixelCenters=True)),
    Case("RESIZE_NEAREST_NEIGHBOR", [quantized(1, 3, 3, 2), [6, 6]], options("ResizeNearestNeighbor"), steps=0),
    Case("CONV_2D", [f32(1, 5, 5, 4), int8_weights(4, 3, 3, 4), weights(4)], window("Conv2D", SAME), tolerance=HYBRID),
    *(
        Case("FULLY_CONNECTED", [f32(3, 16), matrix, weights(4)], options("FullyConnected"), tolerance=HYBRID)
        for matrix in (int8_weights(4, 16, scale=SCALES), MISLABELLED)
    ),
]

CASES = CONVOLUTIONS + POOLS + PRODUCTS + QUANTIZED


@each(CASES)
def test_operator(case):
    case.check()
