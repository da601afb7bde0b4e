"""Operators that reshape, move and index, against LiteRT."""

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    OPEN,
    Case,
    boolean,
    constant,
    each,
    f32,
    fed,
    i32,
    int8_weights,
    quantized,
    weights,
)
from tests.formats.tflite.test_layers import MISLABELLED

MARGINS = [[0, 1], [2, 0], [1, 2]]


def strided(begin, end, steps, **masks):
    return Case("STRIDED_SLICE", [f32(OPEN, 5, 6), begin, end, steps], options("StridedSlice", **masks))


SHAPES = [
    Case("SHAPE", [f32(2, OPEN)], options("Shape", outType=2), out="int32"),
    Case("RANK", [f32(2, 3, 1)], out="int32"),
    Case("RESHAPE", [f32(OPEN, 6), [2, -1, 3]]),
    Case("RESHAPE", [f32(4, 6), fed([-1, 8])]),
    Case("RESHAPE", [f32(4, 6)], options("Reshape", newShape=[3, 8])),
    Case("RESHAPE", [f32(1, 1), []]),
    Case("SQUEEZE", [f32(1, 3, 1, 1)], options("Squeeze", squeezeDims=[0, -1])),
    Case("SQUEEZE", [f32(1, 3, 1)], options("Squeeze")),
    Case("EXPAND_DIMS", [f32(2, 3), -1]),
    Case("BROADCAST_TO", [f32(3, 1), fed([2, 3, 4])]),
    Case("BROADCAST_ARGS", [fed([2, 1, 5]), fed([4, 1])]),
    Case("FILL", [fed([2, 3]), f32()], out="float32"),
    Case("ZEROS_LIKE", [i32(OPEN, 2)]),
    Case("RANGE", [fed(9), fed(-2), fed(-3)]),
    Case("RANGE", [fed(0.5, "float32"), 3.0, 0.75]),
]

MOVING = [
    Case("TRANSPOSE", [f32(2, 3, OPEN), [2, 0, 1]]),
    Case("CONCATENATION", [f32(2, OPEN), f32(2, 3)], options("Concatenation", axis=-1)),
    Case("PACK", [f32(2, 3)] * 3, options("Pack", valuesCount=3, axis=-2)),
    Case("PACK", [i32(), 5], options("Pack", valuesCount=2)),
    Case("UNPACK", [f32(2, 3, OPEN)], options("Unpack", num=3, axis=1), out=["float32"] * 3),
    Case("SPLIT", [-1, f32(2, 6)], options("Split", numSplits=3), out=["float32"] * 3),
    *(
        Case("SPLIT_V", [f32(OPEN, 2), sizes, 0], options("SplitV", numSplits=3), out=["float32"] * 3)
        for sizes in ([1, -1, 2], fed([-1, 2, 1]))
    ),
    Case("SLICE", [f32(OPEN, 5), [1, 2], [-1, 2]]),
    Case("SLICE", [f32(4, 5), fed([1, 2]), fed([2, -1])]),
    strided([1, -4, 0], [3, 99, -1], [1, 2, 3]),
    strided([0, 3, 0], [0, 0, 0], [-1, -2, -1], beginMask=0b101, endMask=0b011 | 0b100),
    strided([-1, 2], [0, 3], [1, 1], shrinkAxisMask=0b11),
    strided(fed([-1, 1]), fed([0, 4]), [1, 1], shrinkAxisMask=0b01),
    strided([0, 0, 1], [0, 0, 2], [1, 1, 1], ellipsisMask=0b001, newAxisMask=0b010, shrinkAxisMask=0b100),
    strided([0, 1, 0, 2], [0, 3, 0, 5], [1, 1, 1, 2], newAxisMask=0b0001, ellipsisMask=0b0100),
    strided([1, 2, 0], [2, 2, 3], [1, 1, 1], offset=True),
    strided([-2, 2, -6], [2, 2, 3], [1, 1, 1], offset=True),
    strided([-6, 0, 0], [0, 5, 6], [-1, 1, 1], endMask=0b001),
    Case("PAD", [f32(2, OPEN, 3), MARGINS]),
    Case("PADV2", [f32(2, 3, 3), fed(MARGINS), [7.5]]),
    *(Case("MIRROR_PAD", [f32(2, OPEN, 3), MARGINS], options("MirrorPad", mode=mode)) for mode in (0, 1)),
    Case("TILE", [f32(2, OPEN), fed([2, 3])]),
    Case("REVERSE_V2", [f32(2, OPEN, 3), [1]]),
    Case("REVERSE_SEQUENCE", [f32(4, 2, 3), fed([4, 1, 3])], options("ReverseSequence", seqDim=0, batchDim=2)),
    Case("DEPTH_TO_SPACE", [f32(1, 2, OPEN, 8)], options("DepthToSpace", blockSize=2)),
    Case("SPACE_TO_DEPTH", [f32(1, 4, 6, 3)], options("SpaceToDepth", blockSize=2)),
    Case("SPACE_TO_BATCH_ND", [f32(OPEN, 5, 4, 2), [2, 3], [[1, 0], [0, 2]]]),
    Case("SPACE_TO_BATCH_ND", [f32(2, 5, 3), [3], fed([[1, 0]])]),
    Case("BATCH_TO_SPACE_ND", [f32(12, OPEN, 2, 2), [2, 3], [[1, 0], [0, 2]]]),
    Case("DILATE", [f32(3, 4), [2, 3], 1.5]),
]

INDEXING = [
    Case("GATHER", [f32(3, 5, 2), i32(2, 3, low=0, high=4)], options("Gather", axis=-2)),
    Case("GATHER", [f32(3, 5), 2], options("Gather")),
    Case("GATHER", [f32(2, 3, 5, 2), i32(2, 4, low=0, high=4)], options("Gather", axis=2, batchDims=1)),
    Case("GATHER", [f32(2, 5), i32(2, low=0, high=4)], options("Gather", axis=1, batchDims=1)),
    Case("GATHER_ND", [f32(3, 4, 2), i32(5, 2, low=0, high=2)]),
    Case("EMBEDDING_LOOKUP", [i32(OPEN, low=0, high=4), weights(5, 3)], out="float32"),
    *(
        Case("EMBEDDING_LOOKUP", [i32(4, low=0, high=2), int8_weights(3, 8, scale=scale)], out="float32")
        for scale in (0.1, [0.1, 0.2, 0.3])
    ),
    Case("EMBEDDING_LOOKUP", [i32(4, low=0, high=3), MISLABELLED], out="float32"),
    Case("SCATTER_ND", [fed([[1], [3], [1]]), f32(3, 2), [4, 2]], out="float32"),
    Case("SPARSE_TO_DENSE", [fed([[0, 1], [2, 0]]), [3, 2], f32(2), 0.5], options("SparseToDense"), out="float32"),
    Case("SPARSE_TO_DENSE", [fed([1, 3]), [5], f32(), 0.0], options("SparseToDense"), out="float32"),
    Case("DYNAMIC_UPDATE_SLICE", [f32(2, 6, 3), f32(2, 2, 3), i32(3, low=0, high=3)]),
    Case("DYNAMIC_UPDATE_SLICE", [f32(4, 5), f32(2, 3), fed([-1, 9])]),
    *(
        Case("ONE_HOT", [i32(2, 5, low=-2, high=4), 4, 2.0, -1.0], options("OneHot", axis=axis), out="float32")
        for axis in (-1, 1)
    ),
    Case("MATRIX_DIAG", [f32(2, OPEN)]),
    *(Case("MATRIX_SET_DIAG", [f32(2, *sides), f32(2, 3)]) for sides in [(3, 5), (5, 3)]),
]

OTHER_TYPES = [
    Case("PAD", [quantized(2, 3, 3), MARGINS], steps=0),
    Case("PADV2", [quantized(2, 3, 3), MARGINS, constant(quantized(1))], steps=0),
    Case("TRANSPOSE", [quantized(2, 3), [1, 0]], steps=0),
    Case("CONCATENATION", [quantized(2, 3)] * 2, options("Concatenation"), steps=0),
    Case(
        "CONCATENATION",
        [quantized(9, dtype="uint8"), quantized(9, scale=0.03, dtype="uint8")],
        options("Concatenation"),
    ),
    Case("SPACE_TO_BATCH_ND", [quantized(1, 3, 4, 2), [2, 2], [[1, 0], [0, 2]]], steps=0),
    Case("DEPTH_TO_SPACE", [quantized(1, 2, 2, 8)], options("DepthToSpace", blockSize=2), steps=0),
    Case("GATHER", [i32(4, 2, low=2**40, high=2**41, dtype="int64"), np.array([3, 0])], options("Gather")),
    Case("TILE", [boolean(2, 3), [2, 1]]),
]

CASES = SHAPES + MOVING + INDEXING + OTHER_TYPES


@each(CASES)
def test_operator(case):
    case.check()
