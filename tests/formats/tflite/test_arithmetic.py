"""Elementwise operators, reductions and normalisations, against LiteRT and onert."""

from dataclasses import replace

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import OPEN, Case, boolean, constant, each, f32, fed, i32, positive, quantized, weights
from tests.formats.tflite.oracles import onert

UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH"
BINARY = "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB"
COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
REDUCTIONS = ["MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"]
UNSORTED = "UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM"
DIVISORS = fed([-4, 3, -1, 5])
PROBABILITY = quantized(scale=1 / 256, zero=-128)
WIDE = quantized(scale=6e-8, zero=0, dtype="int32")
KEEP = options("Reducer", keepDims=True)

ELEMENTWISE = [
    *(Case(name, [f32(3, 5)]) for name in UNARY.split()),
    *(Case(name, [positive(3, 5)]) for name in ("LOG", "RSQRT", "SQRT")),
    *(Case(name, [f32(2, 1, 4), f32(3, 4)]) for name in BINARY.split()),
    *(Case(name, [i32(3, 4), DIVISORS]) for name in BINARY.split()),
    *(Case(name, [i32(3, 4, low=-1, high=1), i32(4, low=-1, high=1)], out="bool") for name in COMPARISONS.split()),
    *(Case("ADD", [f32(9, high=8), f32(9)], options("Add", fusedActivationFunction=kind)) for kind in (1, 2, 3)),
    Case("ADD", [i32(9), i32(9)], options("Add", fusedActivationFunction=1)),
    Case("ADD_N", [f32(2, 3)] * 3),
    Case("ATAN2", [f32(4, 5)] * 2),
    Case("ATAN2", [fed([0, 0, 1, -1, 0], "float32"), fed([0, -1, 0, 0, 1], "float32")]),
    Case("ATAN2", [fed([1, -0.0, 0, -0.0], "float32"), fed([-0.0, -1, -0.0, -0.0], "float32")]),
    Case(
        "ADD",
        [replace(quantized(9, scale=0.5, zero=0, dtype="int32"), low=-99, high=99)] * 2,
        options("Add"),
        WIDE,
        steps=0,
    ),
    Case("BITCAST", [i32(6)], out="uint32"),
    Case("BITWISE_XOR", [i32(2, 3), i32(3)]),
    Case("BUCKETIZE", [i32(4, 5)], options("Bucketize", boundaries=[-2.0, 0.5, 3.0])),
    Case("BUCKETIZE", [f32(4, 5)], options("Bucketize", boundaries=[-2.0, 0.5]), out="int32"),
    *(Case("CAST", [f32(7)], out=dtype) for dtype in ("int32", "int64", "bool")),
    *(
        Case("CAST", [fed([-np.inf, -3e9, -129, -1.5, 256.2, 32768, 2**31, 1e19, np.inf], "float32")], out=dtype)
        for dtype in ("uint8", "int16", "int32", "int64")
    ),
    Case("FLOOR_DIV", [fed([-127, 127, -128, 126], "int8"), fed([5, -5, 3, 9], "int8")]),
    Case("CAST", [boolean(7)], out="float32"),
    Case("FAKE_QUANT", [f32(20)], options("FakeQuant", min=-1.3, max=2.0, numBits=6)),
    *(Case("GELU", [f32(9)], options("Gelu", approximate=rough)) for rough in (False, True)),
    Case("LEAKY_RELU", [f32(9)], options("LeakyRelu", alpha=0.3)),
    *(Case(name, [boolean(3, 4), boolean(4)]) for name in ("LOGICAL_AND", "LOGICAL_OR")),
    Case("LOGICAL_NOT", [boolean(5)]),
    Case("POW", [positive(3, 4), f32(4)]),
    Case("PRELU", [f32(1, 2, 3, 4), weights(1, 1, 4)]),
    Case("RELU6", [f32(20, high=9)]),
    Case("RIGHT_SHIFT", [i32(3, 4, low=-999, high=999), fed([0, 3, 31, 7])]),
    Case("SELECT", [boolean(3), f32(3, 3), f32(3, 3)], out="float32"),
    Case("SELECT_V2", [boolean(3), f32(2, 3), f32(2, 1)], out="float32"),
    Case("SELECT_V2", [boolean(6), boolean(6), boolean(6)]),
]

QUANTIZED = [
    *(
        Case(name, [quantized(3, 8), quantized(8, scale=0.03, zero=-9)], out=quantized(scale=0.11, zero=5))
        for name in ("ADD", "MUL", "SQUARED_DIFFERENCE", "SUB")
    ),
    Case("ADD", [quantized(9, zero=120, dtype="uint8")] * 2, options("Add", fusedActivationFunction=3)),
    Case("MUL", [quantized(9, scale=1e-4, zero=0, dtype="int16")] * 2),
    *(Case(name, [quantized(30)]) for name in ("ABS", "HARD_SWISH", "RELU", "RELU6")),
    Case("MAXIMUM", [quantized(9)] * 2),
    Case("GREATER", [quantized(30), quantized(30, scale=0.02)], out="bool"),
    Case("LOGISTIC", [quantized(30)], out=PROBABILITY),
    Case("TANH", [quantized(30)], out=quantized(scale=1 / 128, zero=0)),
    Case("SOFTMAX", [quantized(3, 7)], options("Softmax", beta=1.0), out=PROBABILITY),
    Case("MEAN", [quantized(1, 4, 5, 3), [1, 2]], KEEP, out=quantized(scale=0.02)),
    Case("QUANTIZE", [f32(30, low=-9, high=9)], out=quantized()),
    Case("QUANTIZE", [quantized(30)], out=quantized(zero=131, dtype="uint8")),
    Case("QUANTIZE", [quantized(30, scale=1e-3, zero=0, dtype="int16")], out=quantized(zero=0, dtype="int32")),
    Case("QUANTIZE", [quantized(30, scale=1.8e-4, zero=0, dtype="int16")], out=WIDE),
    Case("DEQUANTIZE", [quantized(30)], out="float32"),
    Case("DEQUANTIZE", [quantized(2, 3, scale=[0.1, 0.2, 0.3], zero=[1, 0, -5], axis=1)], out="float32"),
    Case("DEQUANTIZE", [np.linspace(-2, 2, 7, dtype="float16")], out="float32"),
    Case("ARG_MAX", [quantized(3, 7), 1], options("ArgMax", outputType=2), out="int32"),
]

REDUCING = [
    *(Case(name, [f32(2, OPEN, 4), [0, -1, 2]], options("Reducer")) for name in REDUCTIONS),
    *(Case(name, [i32(2, 3, 4), fed(1)], KEEP) for name in REDUCTIONS),
    Case("SUM", [f32(2, 3), []], KEEP),
    *(Case(name, [boolean(9, 2), [1]], options("Reducer")) for name in ("REDUCE_ALL", "REDUCE_ANY")),
    Case("ARG_MAX", [i32(5, 9, low=0, high=2), [-1]], options("ArgMax", outputType=4), out="int64"),
    Case("ARG_MIN", [f32(3, 4, 2), 1], options("ArgMin", outputType=2), out="int32"),
    Case("CUMSUM", [f32(3, 4), 0], options("Cumsum")),
    Case("CUMSUM", [f32(3, 4), -1], options("Cumsum", exclusive=True, reverse=True)),
    Case("TOPK_V2", [f32(2, 9), 3], out=["float32", "int32"]),
    Case("UNIQUE", [i32(12, low=0, high=6)], options("Unique"), out=["int32", "int32"]),
    Case("WHERE", [boolean(3, OPEN)], out="int64"),
    Case("SEGMENT_SUM", [f32(5, 2), fed([0, 0, 1, 2, 2])]),
    *(Case(name, [f32(5, 2), fed([2, 0, -1, 2, 0]), 4]) for name in UNSORTED.split()),
]

NORMALIZING = [
    *(Case("SOFTMAX", [f32(2, 3, 5)], options("Softmax", beta=beta)) for beta in (1.0, 0.4)),
    Case("LOG_SOFTMAX", [f32(3, 5)]),
    Case("L2_NORMALIZATION", [f32(2, 3, 5)], options("L2Norm")),
    Case("L2_NORMALIZATION", [fed([[0, 0], [3, 4]], "float32")], options("L2Norm")),
    Case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [f32(1, 2, 3, 7)],
        options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.6),
    ),
    Case("RMS_NORM", [f32(1, 2, 3, 8), weights(8)], options("RmsNorm", epsilon=0.01), f32(1, 2, 3, 8), onert),
    Case("ROPE", [f32(1, 2, 1, 8), *[constant(f32(1, 1, 1, 8))] * 2], options("RoPE"), f32(1, 2, 1, 8), onert),
]

CASES = ELEMENTWISE + QUANTIZED + REDUCING + NORMALIZING


@each(CASES)
def test_operator(case):
    case.check()
