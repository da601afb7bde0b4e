"""Random one-operator models: a generator for each family draws the types, sizes and options that LiteRT accepts."""

import math
import random
from dataclasses import replace

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    OPEN,
    Case,
    Operand,
    bias,
    boolean,
    constant,
    f32,
    fed,
    i32,
    quantized,
    variable,
    weights,
)

FAMILIES = {}
QUANTIZED = ("q int8", "q uint8", "q int16")
MOVABLE = ("float32", "int32", "int64", *QUANTIZED)


def family(generator):
    FAMILIES[generator.__name__] = generator
    return generator


def drawn(name, seed):
    """The case, and what its file makes of open sizes."""
    draw = Draw(f"{name} {seed}")
    return FAMILIES[name](draw), draw.one("open", "fixed", "opened")


class Draw(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.random() < 0.5

    def sizes(self, count, low=1, high=5):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, low=1, high=4):
        return [self.one(1, 2, 3, 5, OPEN) for _ in range(self.randint(low, high))]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def tensor(self, kind, shape, reach=None):
        """`kind` is a type, with "q " before it if it is quantised. It then spans about `reach` either way."""
        dtype = kind.removeprefix("q ")
        if kind == dtype:
            low, high = {"f": (-3, 3), "b": (0, 1), "i": (-9, 9), "u": (0, 9)}[kind[0]]
            return Operand(tuple(shape), dtype, low, high)
        scale = (reach or self.uniform(1, 6)) / (32768 if dtype == "int16" else 128)
        zero = 0 if dtype == "int16" else self.randint(-40, 40) + 128 * (dtype == "uint8")
        return quantized(*shape, scale=scale, zero=zero, dtype=dtype)

    def given(self, value, dtype="int32"):
        """Known now, or only at run time."""
        return self.one(np.array(value, dtype), fed(value, dtype))

    def activation(self):
        return {"fusedActivationFunction": self.one(0, 0, 1, 2, 3)}

    def broadcastable(self, shape):
        return [self.one(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]


def like(operand, shape):
    return replace(operand, shape=tuple(shape))


def least(size):
    """What a size is at least."""
    return min(Case.open_sizes) if size == OPEN else size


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
    shape = draw.shape()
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
def strided_slice(draw):
    shape = draw.shape()
    x, entries = draw.tensor(draw.choice(MOVABLE), shape), []
    masks = dict.fromkeys(["beginMask", "endMask", "shrinkAxisMask", "newAxisMask", "ellipsisMask"], 0)
    skipped = draw.randrange(len(shape)) if draw.random() < 0.3 else None
    for axis, size in enumerate(shape[: draw.randint(1, len(shape)) if skipped is None else None]):
        if not masks["newAxisMask"] and draw.random() < 0.15:
            masks["newAxisMask"] = 1 << len(entries)
            entries.append((0, 0, 1))
        bit, reach = 1 << len(entries), least(size)
        if axis == skipped:
            masks["ellipsisMask"] = bit
            entries.append((0, 0, 1))
        elif draw.random() < 0.2:
            masks["shrinkAxisMask"] |= bit
            entries.append((draw.axis(reach), draw.axis(reach), 1))
        else:
            masks |= {mask: masks[mask] | bit for mask in ("beginMask", "endMask") if draw.random() < 0.35}
            step = draw.one(1, 1, 2, 3, -1, -2)
            entries.append((*sorted(draw.sizes(2, -reach - 2, reach + 2), key=lambda end: end % reach * step), step))
    starts, ends, steps = map(list, zip(*entries, strict=True))
    settings = options("StridedSlice", **masks)
    if draw.random() < 0.2:  # the ends are lengths, which LiteRT takes on trust
        fixed = list(map(least, shape))
        starts, steps = [draw.axis(size) for size in fixed], draw.sizes(len(shape), high=2)
        ends = [draw.randint(1, size - start % size) for start, size in zip(starts, fixed, strict=True)]
        return Case(
            "STRIDED_SLICE", [x, draw.given(starts), ends, steps], options("StridedSlice", offset=True), steps=0
        )
    return Case("STRIDED_SLICE", [x, draw.given(starts), draw.given(ends), steps], settings, steps=0)


@family
def movement(draw):
    shape = draw.shape()
    x, rank, axis = draw.tensor(draw.one("float32", "int32", *QUANTIZED), shape), len(shape), draw.axis(len(shape))
    index, count, out = draw.one("int32", "int64"), draw.randint(1, 3), like(x, ())

    def along(size):
        return like(x, [size if other == axis % rank else own for other, own in enumerate(shape)])

    starts, mode = [draw.randrange(least(size)) for size in shape], draw.one(0, 1)
    sizes = [draw.one(-1, draw.randint(0, least(size) - start)) for size, start in zip(shape, starts, strict=True)]
    margins = draw.given([draw.sizes(2, 0, 2) for _ in shape], index)
    mirrored = np.array([draw.sizes(2, 0, least(size) - 1 + mode) for size in shape], index)
    parts = draw.sizes(count, 0, 3)
    cuts = [-1 if place == 1 else part for place, part in enumerate(parts)]
    first = draw.randrange(rank)
    name, operands, settings, outputs = draw.one(
        ("TRANSPOSE", [x, [draw.one(own, own - rank) for own in draw.sample(range(rank), rank)]], None, 1),
        ("CONCATENATION", [x, *map(along, parts)], options("Concatenation", axis=axis), 1),
        ("PACK", [x] * count, options("Pack", valuesCount=count, axis=draw.axis(rank + 1)), 1),
        ("UNPACK", [along(count)], options("Unpack", num=count, axis=axis), count),
        ("SPLIT", [axis, along(2 * count)], options("Split", numSplits=count), count),
        ("SPLIT_V", [along(sum(parts)), draw.given(cuts, index), axis], options("SplitV", numSplits=count), count),
        ("SLICE", [x, draw.given(starts, index), draw.given(sizes, index)], None, 1),
        ("PAD", [x, margins], None, 1),
        ("PADV2", [x, margins, out], None, 1),
        ("MIRROR_PAD", [x, mirrored], options("MirrorPad", mode=mode), 1),
        ("TILE", [x, draw.given(draw.sizes(rank, high=3), index)], None, 1),
        ("REVERSE_V2", [x, draw.given(list(range(first, draw.randint(first + 1, rank))))], None, 1),
        ("EXPAND_DIMS", [x, np.array(draw.axis(rank + 1), index)], None, 1),
        ("SQUEEZE", [along(1)], options("Squeeze", squeezeDims=draw.one([], [axis], [axis, axis % rank])), 1),
        (
            "BROADCAST_TO",
            [like(x, draw.broadcastable(list(map(least, shape)))), draw.given(list(map(least, shape)), index)],
            None,
            1,
        ),
    )
    return Case(name, operands, settings, [out] * outputs, steps=0)


@family
def blocks(draw):
    x, count = draw.tensor(draw.one("float32", "int32", "q int8", "q uint8"), ()), draw.one(1, 2)
    block, *sizes = draw.sizes(3, high=3)
    factors, channels, batch = draw.sizes(count, high=3), draw.one(1, 3, OPEN), draw.one(1, 2, OPEN)
    margins = [draw.sizes(2, 0, factor // 2) for factor in factors]
    padded = [factor * (size + 1) - sum(ends) for factor, size, ends in zip(factors, sizes, margins, strict=False)]
    stacked = [math.prod(factors) * 2, *draw.sizes(count, 2), channels]
    name, shape, operands, kind = draw.one(
        ("DEPTH_TO_SPACE", [batch, *draw.shape(2, 2), block * block * 2], [], "DepthToSpace"),
        ("SPACE_TO_DEPTH", [batch, *(size * block for size in sizes), channels], [], "SpaceToDepth"),
        ("SPACE_TO_BATCH_ND", [batch, *padded, channels], [factors, draw.given(margins)], None),
        ("BATCH_TO_SPACE_ND", stacked, [factors, draw.given(margins)], None),
    )
    return Case(name, [like(x, shape), *operands], kind and options(kind, blockSize=block), steps=0)


@family
def indexing(draw):
    shape, index = draw.shape(), draw.one("int32", "int64")
    x, rank = draw.tensor(draw.choice(MOVABLE), shape), len(shape)
    axis, depth = draw.randrange(rank), draw.randint(1, rank)
    batch, fixed, plain = draw.randint(0, axis), list(map(least, shape)), draw.tensor(draw.choice(MOVABLE[:3]), ())
    picks = i32(*shape[:batch], *draw.shape(0, 2), low=0, high=fixed[axis] - 1, dtype=index)
    counted = draw.one(batch, batch - len(picks.shape)) if batch < len(picks.shape) else batch
    leading = draw.shape(1, 2)
    paths = i32(*leading, depth, low=0, high=min(fixed[:depth]) - 1)
    patch = like(plain, [draw.randint(1, size) for size in fixed])
    segments = i32(*shape[:depth], low=-1, high=3)
    segmented = f"UNSORTED_SEGMENT_{draw.one('MAX', 'MIN', 'SUM')}"
    return draw.one(
        Case("GATHER", [x, picks], options("Gather", axis=draw.one(axis, axis - rank), batchDims=counted), steps=0),
        Case("GATHER_ND", [x, paths], steps=0),
        Case("SCATTER_ND", [paths, like(plain, leading + fixed[depth:]), draw.given(fixed)], out=plain),
        Case("DYNAMIC_UPDATE_SLICE", [like(plain, shape), patch, i32(rank, low=-2, high=6, dtype=index)]),
        Case(
            "ONE_HOT",
            [picks, draw.given(3), plain, plain],
            options("OneHot", axis=draw.randint(-1, len(picks.shape))),
            plain,
        ),
        Case(segmented, [draw.tensor(draw.one("float32", "int32"), shape), segments, draw.given(5)]),
        Case("MATRIX_DIAG", [x], steps=0),
        Case("ZEROS_LIKE", [like(plain, shape)]),
    )


def lstm_operands(draw, x, batch, matrix, vector, offsets, states):
    """`matrix`, `vector` and `offsets` make the weights from their shapes, and `states` the two variables."""
    cells, coupled, peepholes, projected = draw.randint(2, 5), *(draw.random() < 0.3 for _ in range(3))
    width = draw.randint(2, 4) if projected else cells

    def per_gate(make, *shape):
        return [None if coupled and gate == 0 else make(*shape) for gate in range(4)]

    return [
        x,
        *per_gate(matrix, cells, x.shape[-1]),
        *per_gate(matrix, cells, width),
        *(per_gate(vector, cells)[:3] if peepholes else [None] * 3),
        *per_gate(offsets, cells),
        *([matrix(width, cells), draw.one(None, offsets(width))] if projected else [None] * 2),
        *(variable(like(state, [batch, size])) for state, size in zip(states, (width, cells), strict=True)),
    ]


@family
def recurrent(draw):
    (batch, features, cells), steps, time_major = draw.sizes(3), draw.one(1, 3, OPEN), draw.flag()
    x = f32(*([steps, batch] if time_major else [batch, steps]), features)
    activation = {"fusedActivationFunction": draw.one(4, 4, 1, 2, 3)}  # without one, LiteRT's LSTM reads stale memory
    clips = {"cellClip": draw.one(0, 0.7), "projClip": draw.one(0, 0.4)}
    lstm = lstm_operands(draw, x, batch, weights, weights, weights, [f32()] * 2)
    if draw.random() < 0.2 and lstm[16] is None:  # diagonal recurrent weights
        lstm[5:9] = [matrix and like(matrix, matrix.shape[:1]) for matrix in lstm[5:9]]
    norms = lstm[12:16] if draw.flag() and lstm[13].shape[0] > 2 else []
    rnn = [weights(cells, features), weights(cells, cells), weights(cells), variable(f32(batch, cells))]
    merged, rank, memory = draw.flag(), *draw.sizes(2, high=3)
    filters = [weights(cells * rank, features), weights(cells * rank, memory), draw.one(None, weights(cells))]
    sequence = {"timeMajor": time_major, **activation}
    case = draw.one(
        *[
            Case(
                "UNIDIRECTIONAL_SEQUENCE_LSTM",
                lstm + norms,
                options("UnidirectionalSequenceLSTM", **sequence, **clips),
                tolerance=1e-4,
            )
        ]
        * 3,
        Case("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *rnn], options("SequenceRNN", **sequence)),
        Case(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            [x, *rnn, *rnn, *draw.one([None] * 3, [x, rnn[0], rnn[0]], *[[x, None, None]] * time_major)],
            options("BidirectionalSequenceRNN", **sequence, mergeOutputs=merged),
            ["float32"] * (2 - merged),
        ),
        Case(
            "SVDF",
            [f32(batch, features), *filters, variable(f32(batch, cells * rank * memory))],
            options("SVDF", rank=rank, **activation),
        ),
    )
    return replace(case, open_sizes=(4, 4))  # LiteRT forgets the state when a size changes


@family
def integer_lstm(draw):
    """The inputs are large enough for the gates to saturate. One step a run keeps rounding from adding up."""
    batch, hidden = draw.randint(1, 3), quantized(scale=1 / 128, zero=draw.randint(-9, 9))
    x = draw.tensor("q int8", [batch, 1, draw.randint(2, 6)], reach=draw.one(2, 9))

    def matrix(*shape):
        return constant(quantized(*shape, scale=draw.uniform(0.004, 0.016), zero=0))

    def vector(size):
        return constant(quantized(size, scale=2**-15, zero=0, dtype="int16"))

    states = [hidden, quantized(scale=2.0 ** -draw.randint(10, 15), zero=0, dtype="int16")]
    operands = lstm_operands(draw, x, batch, matrix, vector, lambda size: bias(size, 1e-4), states)
    if operands[16]:
        operands[18] = replace(operands[18], quantization=quantized(scale=1 / 32, zero=5).quantization)
    clips = {"cellClip": draw.one(0, 0.7), "projClip": draw.one(0, 0.9)}
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, **clips)
    out = replace(operands[18], shape=(), role="input")
    return Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, settings, out, intermediates=[f32()] * 4 + [hidden])
