"""Elementwise operators, conversions, reductions and normalisations."""

from dataclasses import replace

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    Case,
    boolean,
    f32,
    quantized,
)
from tests.formats.tflite.generators.draw import MOVABLE, QUANTIZED, family, least, like


@family
def unary(draw):
    name, kinds = draw.one(
        *((name, ["float32", *QUANTIZED]) for name in ("RELU", "RELU6", "LEAKY_RELU")),
        *((name, ["float32", "q int8", "q uint8"]) for name in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU")),
        *((name, ["float32", "int32"]) for name in ("NEG", "SIGN")),
        ("ABS", ["float32", "int32", "q int8", "q int16"]),
        ("ELU", ["float32", "q int8"]),
        ("EXP", ["q int8"]),
    )
    kind = draw.choice(kinds)
    settings = {
        "LEAKY_RELU": options("LeakyRelu", alpha=draw.uniform(-0.5, 1.5)),
        "GELU": options("Gelu", approximate=draw.flag()),
    }
    x = draw.tensor(kind, draw.shape())
    return Case(name, [x], settings.get(name), draw.tensor(kind, ()))


@family
def binary(draw):
    name, kinds = draw.one(
        *((name, ["float32", "int32", "int64", *QUANTIZED]) for name in ("ADD", "MUL", "SUB")),
        *((name, ["float32", "int32", "int64", "int16", "int8"]) for name in ("FLOOR_MOD", "MAXIMUM", "MINIMUM")),
        ("DIV", ["float32", "int32"]),
        ("FLOOR_DIV", ["float32", "int32", "int16", "int8", "q int8"]),
        ("SQUARED_DIFFERENCE", ["float32", "int32", "q int8"]),
        ("PRELU", ["float32", "q int8", "q uint8"]),
    )
    kind, shape = draw.choice(kinds), draw.shape(1, 4)
    x, y = draw.tensor(kind, shape), draw.tensor(kind, draw.broadcastable(shape))
    if "DIV" in name or "MOD" in name:
        y = draw.one(replace(y, low=1), replace(y, high=-1))
    elif draw.flag() and name != "PRELU":
        x, y = y, x
    settings = options(name.title(), **draw.activation()) if len(name) == 3 else None
    return Case(name, [x, y], settings, draw.tensor(kind, (), reach=9))


@family
def comparison(draw):
    name = draw.one("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL", "SELECT_V2")
    shape = [2, *draw.shape(0, 3)]  # LiteRT's selection among single elements keeps the declared shape
    x = draw.tensor(draw.one("float32", "int32", "int64", "q int8", "q uint8"), shape)
    other = like(x, draw.broadcastable(shape))
    if name == "SELECT_V2":
        return Case(name, [boolean(*draw.broadcastable(shape)), x, other], out=like(x, ()), steps=0)
    return Case(name, [x, other], out="bool")


@family
def conversion(draw):
    shape = draw.shape()
    if draw.flag():
        types = ("float32", "int64", "int32", "uint32", "int16", "uint16", "int8", "uint8", "bool")
        x, target = draw.tensor(draw.one("float16", "float32", "float64", *types), shape), draw.choice(types)
        if "float" in x.dtype and "int" in target:
            reach = min(3.0 * np.iinfo(target).max, float(np.finfo(x.dtype).max) / 2)
            x = replace(x, low=-reach, high=reach)
        return Case("CAST", [x], out=target)
    source, target = draw.one(
        *((a, b) for a in ("float32", "q int8", "q uint8") for b in QUANTIZED),
        *(("q int16", b) for b in ("q int8", "q int16", "q int32")),
        *(("q int32", b) for b in ("q int8", "q int16")),
    )
    wide = quantized(*shape, scale=draw.uniform(1e-8, 1e-7), zero=0, dtype="int32")
    x = replace(wide, low=-(2**27), high=2**27) if source == "q int32" else draw.tensor(source, shape)
    return Case("QUANTIZE", [x], out=like(wide, ()) if target == "q int32" else draw.tensor(target, ()))


@family
def reduction(draw):
    name = draw.one("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
    shape = draw.shape()
    kind = draw.choice(MOVABLE[:3] if name == "REDUCE_PROD" else MOVABLE)
    x = draw.tensor("bool" if name[-3:] in ("ANY", "ALL") else kind, shape)
    if name == "REDUCE_PROD":
        x = replace(x, low=-1, high=1)
    axes = draw.given([draw.axis(len(shape)) for _ in range(draw.randint(1, 3))])
    out = draw.tensor(kind, ()) if name in ("MEAN", "SUM") else None
    return Case(name, [x, axes], options("Reducer", keepDims=draw.flag()), out)


@family
def ranking(draw):
    shape = draw.shape()
    x, axis = draw.tensor(draw.one("float32", "int32", "q int8", "q uint8"), shape), draw.axis(len(shape))
    index, number = draw.one(("int32", 2), ("int64", 4))
    summed = draw.tensor(draw.choice(MOVABLE[:3]), shape)
    return draw.one(
        Case("ARG_MAX", [x, np.array([axis], index)], options("ArgMax", outputType=number), index),
        Case("ARG_MIN", [x, axis], options("ArgMin", outputType=number), index),
        Case("TOPK_V2", [x, draw.given(draw.randint(1, least(shape[-1])))], None, [like(x, ()), "int32"], steps=0),
        Case("CUMSUM", [summed, draw.given(axis)], options("Cumsum", exclusive=draw.flag(), reverse=draw.flag())),
        Case("WHERE", [draw.tensor(draw.one("bool", "int32", "int8"), shape)], out="int64"),
    )


@family
def normalization(draw):
    shape, kind = draw.shape(), draw.one("float32", "q int8", "q uint8")

    def out(scale, zero):
        return (
            kind if kind == "float32" else quantized(scale=scale, zero=zero + 128 * ("u" in kind[2:]), dtype=kind[2:])
        )

    x = draw.tensor(kind, shape)
    window = {"radius": draw.randint(0, 6), "bias": draw.uniform(1, 2), "alpha": draw.random(), "beta": draw.random()}
    return draw.one(
        Case("SOFTMAX", [x], options("Softmax", beta=draw.uniform(0.3, 2)), out(1 / 256, -128)),
        Case("LOG_SOFTMAX", [x], None, out(1 / 16, 127)),
        Case("LOGISTIC", [x], None, out(1 / 256, -128)),
        Case("TANH", [x], None, out(1 / 128, 0)),
        Case("L2_NORMALIZATION", [x], options("L2Norm"), out(1 / 128, 0)),
        Case("LOCAL_RESPONSE_NORMALIZATION", [f32(*draw.shape(4))], options("LocalResponseNormalization", **window)),
    )
