"""Each operator against MNN, in the forms that its converter writes and in hand-written ones."""

import numpy as np
import pytest

import strida
from strida import UnsupportedError
from tests.formats.test_mnn_oracle import (
    check,
    const,
    convert,
    from_onnx,
    from_ops,
    ints,
    normal,
    op,
    read,
    source_results,
)

IMAGE, CUBE, MATRIX = normal(2, 6, 9, 8), normal(3, 4, 5), normal(4, 6)
WHOLE = np.random.default_rng(0).integers(-9, 10, (4, 6)).astype(np.int32)


def recurrent(gates, directions=1):
    shapes = {"w": (4 * gates, 5), "r": (4 * gates, 4), "b": (8 * gates,), "h": (4, 4), "c": (4, 4)}
    return {name: normal(directions, *shape, seed=ord(name)) / 2 for name, shape in shapes.items()}


def resize(attributes, **target):
    return f'y = Resize <{attributes}> (x, "", {"s" if "s" in target else ", n"})', IMAGE, target


SCALES, SIZES = np.float32([1, 1, 2, 1.5]), [2, 6, 13, 5]
RULE = "coordinate_transformation_mode"
WHOLE_RNN = ["--useOriginRNNImpl"]

# ONNX text, the input x, and optionally weights and converter flags.
CONVERTED = {
    "conv": (
        "c = Conv <pads=[1,0,2,1], strides=[2,1]> (x, w, b) y = Relu(c)",
        IMAGE,
        {"w": normal(5, 6, 3, 2), "b": normal(5)},
    ),
    "conv same": ('y = Conv <auto_pad="SAME_UPPER", strides=[2,2]> (x, w)', IMAGE, {"w": normal(5, 6, 3, 3)}),
    "conv groups": (
        "y = Conv <group=2, dilations=[2,1]> (x, w)",
        IMAGE,
        {"w": normal(4, 3, 3, 3)},
        ["--groupConvNative"],
    ),
    "conv depthwise": (
        "c = Conv <group=6> (x, w) y = Clip(c, a, b)",
        IMAGE,
        {"w": normal(6, 1, 3, 3), "a": np.float32(0), "b": np.float32(6)},
    ),
    "conv 1d": ("y = Conv <pads=[1,2], strides=[2]> (x, w)", CUBE, {"w": normal(6, 4, 3)}),
    "conv 3d": (
        "y = Conv <kernel_shape=[2,3,3], strides=[1,1,2], dilations=[1,1,1], pads=[1,0,1,1,0,1]> (x, w, b)",
        normal(1, 2, 4, 5, 6),
        {"w": normal(3, 2, 2, 3, 3), "b": normal(3)},
    ),
    "conv computed weights": ("w = Tanh(x) y = Conv <pads=[1,1,1,1]> (x, w)", normal(3, 2, 3, 3)),
    "deconv": (
        "y = ConvTranspose <strides=[2,3], pads=[1,0,1,0], output_padding=[1,0]> (x, w, b)",
        IMAGE,
        {"w": normal(6, 4, 3, 3), "b": normal(4)},
    ),
    "deconv depthwise": ("y = ConvTranspose <strides=[2,2], group=6> (x, w)", IMAGE, {"w": normal(6, 1, 4, 4)}),
    "deconv to a size": (
        "y = ConvTranspose <strides=[2,2], output_shape=[20,18]> (x, w)",
        IMAGE,
        {"w": normal(6, 2, 3, 3)},
    ),
    "deconv 3d": (
        "y = ConvTranspose <kernel_shape=[3,2,2], strides=[2,1,2], dilations=[1,1,1], pads=[1,0,1,1,0,1]> (x, w)",
        normal(2, 2, 3, 4, 3),
        {"w": normal(2, 3, 3, 2, 2)},
    ),
    "max pool": ("y = MaxPool <kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1> (x)", IMAGE),
    "average pool": ("y = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (x)", IMAGE),
    "average pool with padding": (
        "y = AveragePool <kernel_shape=[3,3], strides=[1,1], pads=[1,1,1,1], count_include_pad=1> (x)",
        IMAGE,
    ),
    "pool 1d": ("y = MaxPool <kernel_shape=[2], strides=[2], pads=[1,1]> (x)", CUBE),
    "pool 3d": ("y = MaxPool <kernel_shape=[2,2,2], strides=[2,1,2], pads=[0,1,0,0,1,0]> (x)", normal(1, 2, 4, 5, 6)),
    "average 3d": (
        "y = AveragePool <kernel_shape=[3,2,3], strides=[1,1,2], pads=[1,1,1,1,1,1]> (x)",
        normal(1, 2, 4, 5, 6),
    ),
    "global pools": ("y = GlobalAveragePool(x) z = GlobalMaxPool(x)", IMAGE),
    "resize nearest": resize(f'mode="nearest", nearest_mode="floor", {RULE}="asymmetric"', s=SCALES),
    "resize rounded": resize('mode="nearest"', s=SCALES),
    "resize linear": resize('mode="linear"', n=SIZES),
    "resize corners": resize(f'mode="linear", {RULE}="align_corners"', s=SCALES),
    "resize cubic": resize(f'mode="cubic", {RULE}="asymmetric"', n=SIZES),
    "resize by a fraction": resize(f'mode="linear", {RULE}="asymmetric"', s=np.float32([1, 1, 1.5, 1.3])),
    "resize 3d": ('y = Resize <mode="nearest"> (x, "", s)', normal(1, 2, 3, 4, 2), {"s": np.float32([1, 1, 2, 1, 3])}),
    "grid sample": ("y = GridSample(x, g)", IMAGE, {"g": normal(2, 3, 4, 2) / 2}),
    "batch norm": ("y = BatchNormalization(x, s, b, b, s)", IMAGE, {"s": abs(normal(6)), "b": normal(6, seed=1)}),
    "instance norm": ("y = InstanceNormalization(x, s, s)", IMAGE, {"s": normal(6)}),
    "layer norm": (
        "y = LayerNormalization(x, s, s) z = LayerNormalization <axis=1> (x, t, t)",
        CUBE,
        {"s": normal(5), "t": normal(4, 5)},
    ),
    "lrn": ("y = LRN <size=3, alpha=0.5> (x)", IMAGE),
    "prelu": ("y = PRelu(x, s) z = LeakyRelu <alpha=0.2> (x)", IMAGE, {"s": normal(6, 1, 1)}),
    "elu": ("y = Elu <alpha=0.5> (x) z = Selu(x)", MATRIX),
    "softmax": ("y = Softmax <axis=1> (x) z = LogSoftmax <axis=-1> (x)", CUBE),
    "matmul": ("t = Transpose <perm=[0,2,1]> (x) y = MatMul(x, t) z = MatMul(x, w)", CUBE, {"w": normal(5, 7)}),
    "gemm": ("y = Gemm <transA=1> (x, x, b)", MATRIX, {"b": normal(6)}),
    "einsum": ('y = Einsum <equation="bij,bkj->bik"> (x, x)', CUBE),
    "reductions": ("y = ReduceMax <axes=[0,2], keepdims=0> (x) z = ReduceL2 <axes=[-1]> (x)", CUBE),
    "cumsum": ("y = CumSum <exclusive=1, reverse=1> (x, a)", CUBE, {"a": 1}),
    "arg max": ("y = ArgMax <axis=1> (x) z = ArgMin <axis=-1, keepdims=0> (x)", CUBE),
    "top k": ("y, z = TopK <axis=1, largest=0> (x, k)", CUBE, {"k": [2]}),
    "logic": ("a = Greater(x, c) b = Not(a) y = Or(a, b) z = Where(b, x, c)", MATRIX, {"c": normal(4, 6, seed=1)}),
    "casts": ("y = Cast <to=7> (x) z = Cast <to=9> (y)", MATRIX * 2),
    "slice": ("y = Slice(x, a, b, c, d)", CUBE, {"a": [-1, 1], "b": [-99, 2**62], "c": [2, 1], "d": [-2, 1]}),
    "split": ("y, z = Split <axis=2> (x, s)", CUBE, {"s": [2, 3]}),
    "split evenly": ("y, z = Split <axis=1> (x)", CUBE),
    "gather": ("y = Gather <axis=-1> (x, i)", CUBE, {"i": [[0, -1], [2, 2]]}),
    "gather nd": ("y = GatherND(x, i)", CUBE, {"i": [[0, 1], [2, 3]]}),
    "gather elements": ("y = GatherElements <axis=1> (x, i)", MATRIX, {"i": abs(WHOLE) % 6}),
    "scatter": ("y = ScatterND(x, i, u)", MATRIX, {"i": [[3], [1]], "u": normal(2, 6)}),
    "scatter elements": ('y = ScatterElements <axis=1, reduction="add"> (x, i, x)', MATRIX, {"i": abs(WHOLE) % 6}),
    "non zero": ("r = Relu(x) y = NonZero(r)", MATRIX),
    "one hot": (
        "y = OneHot <axis=1> (x, d, v) z = OneHot <axis=-1> (x, d, v)",
        abs(WHOLE),
        {"d": 10, "v": np.float32([2, 5])},
    ),
    "pad": ('y = Pad(x, p, v) z = Pad <mode="reflect"> (x, p)', CUBE, {"p": [0, 1, 2, 0, 2, 1], "v": np.float32(3)}),
    "tile and expand": ("y = Tile(x, r) z = Expand(x, s)", MATRIX, {"r": [2, 3], "s": [2, 1, 6]}),
    # Without a value, MNN's converter writes whatever its memory held.
    "sizes": (
        "s = Shape <start=1> (x) y = ConstantOfShape <value = float[1] {2.5}> (s) n = Size(x) z = Range(a, n, b)",
        CUBE,
        {"a": 1, "b": 7},
    ),
    "reshape": ("y = Reshape(x, s) z = Flatten <axis=2> (x)", IMAGE, {"s": [0, -1, 4]}),
    "depth and space": (
        'y = DepthToSpace <blocksize=2, mode="CRD"> (x) z = SpaceToDepth <blocksize=2> (x)',
        normal(1, 8, 4, 6),
    ),
    "weighted loss": (
        'y = NegativeLogLikelihoodLoss <reduction="none"> (x, t, w)',
        normal(2, 3, 2),
        {"t": [[0, 1], [2, 1]], "w": normal(3)},
    ),
    "triangle": ("y = Trilu(x)", MATRIX),
    "lstm as a loop": ("y, z, cell = LSTM <hidden_size=4> (x, w, r, b, , h, c)", CUBE, recurrent(4)),
    "lstm": (
        'y, z = LSTM <hidden_size=4, direction="bidirectional"> (x, w, r, b, , h, c)',
        CUBE,
        recurrent(4, 2),
        WHOLE_RNN,
    ),
    "gru as a loop": ("y, z = GRU <hidden_size=4, linear_before_reset=1> (x, w, r, b, , h)", CUBE, recurrent(3)),
    "gru": ("y, z = GRU <hidden_size=4> (x, w, r, b, , h)", CUBE, recurrent(3), WHOLE_RNN),
    "gru both ways": (
        'y = GRU <hidden_size=4, direction="bidirectional"> (x, w, r, b, , h)',
        CUBE,
        recurrent(3, 2),
        WHOLE_RNN,
    ),
    "rnn": ("y, z = RNN <hidden_size=4> (x, w, r, b, , h)", CUBE, recurrent(1), WHOLE_RNN),
}


def converted(folder, body, x, weights=None, flags=()):
    return from_onnx(folder, body, {"x": x}, weights, flags), {"x": x}


@pytest.mark.parametrize("name", CONVERTED)
def test_converted(name, tmp_path):
    check(*converted(tmp_path, *CONVERTED[name]))


# MNN's engine gets these wrong, though the file holds all that is needed.
AS_IN_THE_SOURCE = {
    "cubic coefficient": resize('mode="cubic", cubic_coeff_a=-0.5', s=SCALES),
    "linear resize, channels last": resize('mode="linear"', n=[2, 9, 5, 8]),
    "resize of a matrix": ('y = Resize <mode="linear"> (x, "", s)', MATRIX, {"s": np.float32([1, 2])}),
    "batched gather of pairs": ("y = GatherND <batch_dims=1> (x, i)", CUBE, {"i": [[1, 2], [0, -1], [3, 4]]}),
    "reflected grid": ('y = GridSample <padding_mode="reflection"> (x, g)', IMAGE, {"g": normal(2, 3, 4, 2)}),
    "dilated depth": (
        "y = Conv <kernel_shape=[2,2,2], strides=[1,1,1], dilations=[2,1,1], pads=[1,0,1,1,0,1]> (x, w)",
        normal(1, 2, 5, 4, 4),
        {"w": normal(3, 2, 2, 2, 2)},
    ),
}


@pytest.mark.parametrize("name", AS_IN_THE_SOURCE)
def test_as_in_the_source(name, tmp_path):
    check(*converted(tmp_path, *AS_IN_THE_SOURCE[name]), oracle=source_results)


STATIC = ["conv", "deconv", "global pools", "resize nearest", "resize linear", "resize corners", "matmul", "softmax"]
STATIC += ["reductions", "slice", "split", "gather", "pad", "tile and expand", "depth and space", "instance norm"]
STATIC += ["resize by a fraction", "resize 3d", "average 3d"]


@pytest.mark.parametrize("name", STATIC)
def test_static_model(name, tmp_path):
    """These hold Raster operators and loops of regions in place of data movement."""
    body, x, weights = (*CONVERTED[name], None)[:3]
    check(*converted(tmp_path, body, x, weights, ["--saveStaticModel"]))


@pytest.mark.parametrize("exclusive", [0, 1])
def test_static_loop_that_updates_in_place(exclusive, tmp_path):
    body = f"y = CumSum <exclusive={exclusive}> (x, a)"
    with pytest.raises(UnsupportedError, match="depend on each other"):
        read(converted(tmp_path, body, MATRIX, {"a": 0}, ["--saveStaticModel"])[0])


UNARY = "ABS NEG FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL LOG1P BNLL ACOSH SINH"
UNARY += " ASINH ATANH SIGN ROUND COSH ERF ERFC EXPM1 SIGMOID TANH HARDSWISH GELU GELU_STANDARD SILU"


def test_unary(tmp_path):
    feeds = {"x": np.linspace(0.05, 0.95, 19, dtype=np.float32), "above_one": np.float32([1.5, 2.5, 3])}
    ops = [op("UnaryOp", "above_one" if k == "ACOSH" else "x", k, "UnaryOp", opType=k) for k in UNARY.split()]
    check(from_ops(tmp_path, ops, feeds, outputName=UNARY.split()), feeds)


ARITHMETIC = "ADD SUB MUL REALDIV FLOORDIV FLOORMOD MOD MINIMUM MAXIMUM SquaredDifference"
COMPARISONS = "GREATER GREATER_EQUAL LESS LESS_EQUAL EQUAL NOTEQUAL"


@pytest.mark.parametrize(
    ("kinds", "a", "b"),
    [
        (f"{ARITHMETIC} ATAN2", MATRIX * 3, normal(6)),
        (COMPARISONS, MATRIX, abs(MATRIX[:1])),  # MNN's LESS is wrong for two negative floats
        ("POW", abs(MATRIX), normal(6)),
        (
            f"{ARITHMETIC} {COMPARISONS} LOGICALOR LOGICALXOR BITWISE_AND BITWISE_OR BITWISE_XOR",
            WHOLE,
            ints(2, -3, 4, 5, -2, 1),
        ),
        ("LEFTSHIFT RIGHTSHIFT", WHOLE, ints(0, 1, 2, 3, 4, 5)),
    ],
)
def test_binary(kinds, a, b, tmp_path):
    ops = [op("BinaryOp", "a b", kind, "BinaryOp", opType=kind) for kind in kinds.split()]
    check(from_ops(tmp_path, ops, {"a": a, "b": b}, outputName=kinds.split()), {"a": a, "b": b})


def with_constants(kind, *arrays, table=None, outputs="y", **params):
    names = [f"c{n}" for n in range(len(arrays))]
    return [*map(const, names, arrays), op(kind, " ".join(["x", *names]), outputs, table, **params)]


def packed(*ops):
    """Runs from `p` to `q` in NC4HW4, and converts the result to NHWC."""
    pack = op("ConvertTensor", "x", "p", "TensorConvertInfo", dest="NC4HW4")
    return [pack, *ops, op("ConvertTensor", "q", "y", "TensorConvertInfo", dest="NHWC")]


def convolution(kind, **common):
    common = {"outputCount": 4, "inputCount": 8, "kernelX": 3, "kernelY": 2, **common}
    weights = {"weight": normal(4 * 8 * 3 * 2).tolist(), "bias": normal(4).tolist()}
    return packed(op(kind, "p", "q", "Convolution2D", common=common, **weights))


def pool(**params):
    return packed(op("Pooling", "p", "q", "Pool", **{"kernelX": 3, "kernelY": 3, "strideX": 2, "strideY": 2, **params}))


def strided(*arrays, **masks):
    return with_constants("StridedSlice", *arrays, table="StridedSliceParam", **masks)


def space_batch(kind, a, b):
    blobs = {"blockShape": const("", ints(2, 3))["main"], "padding": const("", ints([0, 2], [0, 3]))["main"]}
    return op(kind, a, b, "SpaceBatch", **blobs)


def raster(shape, *regions):
    lists = {"shape": shape, "region": [number for region in regions for number in region]}
    attributes = [{"key": key, "list": {"i": numbers}} for key, numbers in lists.items()]
    return [op("Raster", "x " * len(regions), "y", "Extra", attr=attributes)]


# Each takes IMAGE, tagged NHWC.
WRITTEN = {
    "same convolution": convolution("Convolution", padMode="SAME", dilateX=2, relu6=True),
    "valid convolution": convolution("Convolution", padMode="VALID", strideX=2),
    "same deconvolution": convolution("Deconvolution", padMode="SAME", strideX=2, strideY=2),
    "valid deconvolution with pads": convolution("Deconvolution", padMode="VALID", padX=1, padY=1),
    "same pool": pool(type="AVEPOOL", padType="SAME"),
    "valid pool": pool(padType="VALID"),
    "caffe pool": pool(type="AVEPOOL", padX=1, padY=1),
    "oversized pool": pool(kernelY=20, type="AVEPOOL"),
    "interp by size": packed(
        op("Interp", "p", "q", "Interp", outputWidth=5, outputHeight=11, resizeType=2, halfPixelCenters=True)
    ),
    "interp by scale": packed(op("Interp", "p", "q", "Interp", widthScale=2, heightScale=3, resizeType=1)),
    "resize": packed(op("Resize", "p", "q", "Resize", xScale=2, yScale=2)),
    "packed reshape": packed(const("s", ints(2, 18, 4, 6)), op("Reshape", "p s", "q", "Reshape", dimType="NHWC")),
    "packed reshape by listed sizes": packed(op("Reshape", "p", "q", "Reshape", dims=[0, 4, -1, 2], dimType="NHWC")),
    "nearest on a tie": packed(op("Interp", "p", "q", "Interp", outputWidth=111, outputHeight=74, resizeType=1)),
    "interp by a fraction": packed(op("Interp", "p", "q", "Interp", widthScale=1.5, heightScale=1.3, resizeType=2)),
    "space to depth by channel": [op("SpaceToDepth", "x", "y", "DepthSpaceParam", blockSize=3, mode="CRD")],
    "packed shape": [*pool(), op("Shape", "q", "z")],
    "space to batch": packed(space_batch("SpaceToBatchND", "p", "q")),
    "batch to space": packed(space_batch("SpaceToBatchND", "p", "b"), space_batch("BatchToSpaceND", "b", "q")),
    "depth to space": [op("DepthToSpace", "x", "y", "DepthSpaceParam", blockSize=2)],
    "masks": strided(ints(1, 4, -1), ints(0, 0, 0), ints(1, 2, 1), beginMask=1, endMask=3, shrinkAxisMask=4),
    "ellipsis": strided(ints(0, 1), ints(0, 5), ints(1, 2), ellipsisMask=1),
    "new axis": strided(ints(0, 0, 1), ints(1, 0, 5), ints(1, 1, 2), newAxisMask=2),
    "slice assignment": strided(ints(0, 1), ints(1, 5), ints(1, 2), normal(1, 2, 9, 8)),
    "slice by size": with_constants("SliceTf", ints(1, 2, 0, 3), ints(1, -1, 4, 2)),
    "caffe split": [op("Slice", "x", "y z", "Slice", axis=2, slicePoints=[4])],
    "split with a rest": [op("Slice", "x", "y z", "Slice", axis=2, slicePoints=[-1, 2], sourceType="TENSORFLOW")],
    "torch split": [op("Slice", "x", "y z", "Slice", axis=2, slicePoints=[4], sourceType="TORCH")],
    "pack": [op("Unpack", "x", "a z", "Axis", axis=0), op("Pack", "z a", "y", "PackParam", axis=-1)],
    "flatten": [op("Flatten", "x", "y", "Flatten", axis=2, endAxis=-1)],
    "expand dims": with_constants("ExpandDims", ints(1), table="ExpandDims"),
    "symmetric padding": with_constants(
        "Padding", ints([0, 0], [2, 1], [0, 3], [0, 0]), table="PadParam", mode="SYMMETRIC"
    ),
    "reverse": with_constants("Reverse", ints(2)),
    "eltwise": [op("TanH", "x", "t"), op("Eltwise", "x t x", "y", "Eltwise", type="PROD"), op("ZerosLike", "x", "z")],
    "batch matmul": [op("BatchMatMul", "x x", "y", "BatchMatMulParam", adjX=True)],
    "rms norm": [
        op(
            "LayerNorm",
            "x",
            "y",
            "LayerNorm",
            axis=[-1],
            epsilon=1e-5,
            useRMSNorm=True,
            gamma=normal(8).tolist(),
            beta=[0.5] * 8,
        )
    ],
    "group norm": [op("LayerNorm", "x", "y", "LayerNorm", axis=[-1], epsilon=1e-5, group=3)],
    "cast like": with_constants("CastLike", ints(1)),
    "gated": [op("TanH", "x", "t"), op("BinaryOp", "t x", "y", "BinaryOp", opType="MUL_SILU")],
    "packed constant": packed(
        op("Const", "", "c", "Blob", dims=[2, 8, 6, 9], dataFormat="NC4HW4", float32s=IMAGE.ravel().tolist()),
        op("BinaryOp", "p c", "q", "BinaryOp", opType="ADD", activationType=1),
    ),
    "raster with gaps": raster([5, 8], [3, 0, 7, 2, 1, 0, 8, 2, 1, 4, 3], [50, 0, 0, -1, 32, 0, 0, 1, 1, 1, 8]),
    "raster of windows": raster([6, 4], [2, 0, 1, 1, 0, 0, 4, 1, 1, 6, 4]),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_written(name, tmp_path):
    check(from_ops(tmp_path, WRITTEN[name], {"x": IMAGE}, "NHWC"), {"x": IMAGE})


@pytest.mark.parametrize(
    "ops", [convolution("Convolution", padMode="VALID", padX=1), pool(padType="VALID", pads=[1, 1, 1, 1])]
)
def test_pads_that_contradict_the_padding_mode(ops, tmp_path):
    with pytest.raises(UnsupportedError, match="automatic padding mode"):
        read(from_ops(tmp_path, ops, {"x": IMAGE}, "NHWC"))


@pytest.mark.parametrize("mask", [normal(1, 1, 5, 5), np.zeros((), np.float32), None])
@pytest.mark.parametrize("cache", [False, True])
def test_attention(mask, cache, tmp_path):
    runs = [
        {"q": normal(1, 5, 4, 16, seed=n), "k": normal(1, 5, 2, 16, seed=n), "v": normal(1, 5, 2, 16, seed=9)}
        for n in (0, 1)
    ]
    masks = [] if mask is None else [const("m", mask)]
    attend = op("Attention", "q k v" + " m" * len(masks), "y", "AttentionParam", kv_cache=cache)
    check(from_ops(tmp_path, [*masks, attend], runs[0]), *runs)


@pytest.mark.parametrize("flags", [[], ["--saveStaticModel"]])
def test_the_number_of_detections_follows_the_scores(flags, tmp_path):
    priors = np.float32([[0, 0, 0.2, 0.2, 0.5, 0.5, 0.9, 0.9], [0.1] * 8]).reshape(1, 2, 8, 1)
    layer = op("DetectionOutput", "x s p", "y", "DetectionOutput", classCount=2, keepTopK=5, confidenceThreshold=0.5)
    feeds = {"x": np.zeros((1, 8, 1, 1), np.float32), "s": np.zeros((1, 4, 1, 1), np.float32), "p": priors}
    path = convert(from_ops(tmp_path, [layer], feeds, "NC4HW4"), *flags)
    model, rows = strida.load(path, threads=1), [[1, 0.9, 0.5, 0.5, 0.9, 0.9], [1, 0.6, 0, 0, 0.2, 0.2]]
    for count, scores in enumerate([[0, 0.1, 0, 0.1], [0, 0.1, 0, 0.9], [0, 0.6, 0, 0.9]]):
        found = model.run(feeds | {"s": np.float32(scores).reshape(1, 4, 1, 1)})["y"]
        np.testing.assert_allclose(found, np.reshape(rows[:count], (1, 1, count, 6)), atol=1e-6)
