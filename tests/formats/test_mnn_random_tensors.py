"""Operators over tensors of any rank, with random options and sizes, against MNN.

The choices keep clear of what the manual lists as differences.
"""

import numpy as np
import pytest

from tests.formats.test_mnn_oracle import SEEDS, Dice, check, const, converted, ints, op, written


def tensor(dice, least_rank=1, least=1):
    return dice.normal(*dice.several(dice.between(least_rank, 5), least, least + 3))


def axis_of(dice, x):
    return dice.between(-x.ndim, x.ndim - 1)


def layer(dice, kind, x, *arrays, table=None, outputs="y", **params):
    """One operator on `x` and some constants."""
    names = [f"c{n}" for n in range(len(arrays))]
    ops = [*map(const, names, arrays), op(kind, " ".join(["x", *names]), outputs, table, **params)]
    return written(ops, {"x": x}, dice.pick("NCHW", "NHWC"))


def broadcastable(dice, shape):
    return [dice.pick(size, size, 1) for size in shape[dice.between(0, len(shape)) :]]


def binary(dice):
    shape = tensor(dice).shape
    a, b = (dice.normal(*broadcastable(dice, shape)) * 4 for _ in "ab")
    kinds = "ADD SUB MUL REALDIV FLOORDIV FLOORMOD MOD MINIMUM MAXIMUM SquaredDifference GREATER EQUAL LESS_EQUAL"
    if dice.flip():
        a, b = np.int32(a), np.int32(b + np.sign(b))
    kind = dice.pick(*kinds.split())
    fused = dice.flip() and kind in ("ADD", "SUB", "MUL")
    ops = [op("BinaryOp", "a b", "y", "BinaryOp", opType=kind, activationType=int(fused))]
    return written(ops, {"a": np.asarray(a), "b": np.asarray(b)}, dice.pick("NCHW", "NHWC"))


def unary(dice):
    x = np.round(tensor(dice) * 8) / 4 + 0  # without negative zeros, which MNN takes for true
    return dice.pick(
        layer(dice, "UnaryOp", x, table="UnaryOp", opType=dice.pick("ROUND", "FLOOR", "CEIL", "SIGN", "HARDSWISH")),
        layer(dice, "UnaryOp", np.int32(x), table="UnaryOp", opType=dice.pick("ABS", "NEG", "SQUARE", "SIGN")),
        layer(dice, "Cast", x, table="CastParam", dstT=dice.pick("DT_INT32", "DT_INT64", "DT_BOOL")),
        layer(dice, "ReLU6", x, table="Relu6", minValue=-0.5, maxValue=1.5),
        layer(dice, "ReLU", x, table="Relu", slope=dice.pick(0, 0.3, -2)),
    )


def select(dice):
    shape = tensor(dice).shape
    condition, a, b = (dice.normal(*dice.pick(shape, shape, ())) for _ in range(3))
    return written([op("Select", "c a b", "y")], {"c": np.asarray(condition > 0, np.int32), "a": a, "b": b})


def reduction(dice):
    x, kind = tensor(dice), dice.pick("SUM", "MEAN", "MAXIMUM", "MINIMUM", "PROD", "ANY", "ALL")
    if kind in ("ANY", "ALL"):
        x = np.int32(x > 0)
    elif dice.flip() and kind not in ("PROD", "MEAN"):
        x = np.int32(x * 5)
    axes = [dice.pick(axis, axis - x.ndim) for axis in dice.shuffled(range(x.ndim))[: dice.between(0, x.ndim)]]
    params = {"table": "ReductionParam", "operation": kind, "keepDims": dice.flip()}
    if axes and dice.flip():
        return layer(dice, "Reduction", x, ints(*axes), **params)
    return layer(dice, "Reduction", x, **params, **({"dim": axes} if axes else {}))


def along_an_axis(dice):
    x = tensor(dice, least=2)
    axis = axis_of(dice, x)
    return dice.pick(
        layer(dice, "Softmax", x, table="Axis", axis=axis),
        layer(dice, "CumSum", x, ints(axis), table="CumSum", exclusive=dice.flip(), reverse=dice.flip()),
        layer(dice, dice.pick("ArgMax", "ArgMin"), x, table="ArgMax", axis=axis, topK=1),
        layer(dice, "TopKV2", x, ints(2), ints(axis), table="TopKV2", outputs="y z", largest=dice.flip()),
        layer(dice, "Reverse", x, ints(axis % x.ndim)),
    )


def layer_norm(dice):
    x = tensor(dice, least_rank=2, least=3)
    count = dice.between(1, x.ndim - 1)
    size = int(np.prod(x.shape[-count:]))
    params = dice.pick({}, {"gamma": dice.normal(size).tolist(), "beta": dice.normal(size).tolist()})
    params |= {"axis": list(range(-count, 0)), "epsilon": 0.01, "useRMSNorm": dice.flip()}
    return layer(dice, "LayerNorm", x, table="LayerNorm", **params)


def product(dice):
    batch, (rows, inner, columns) = dice.several(dice.between(0, 3), 1, 3), dice.several(3, 1, 9)
    first, second = dice.flip(), dice.flip()
    a = dice.normal(*broadcastable(dice, batch), *[rows, inner][:: -1 if first else 1])
    b = dice.normal(*broadcastable(dice, batch), *[inner, columns][:: -1 if second else 1])
    feeds = {"a": a, "b": b} | dice.pick({}, {"bias": dice.normal(columns)})
    return written([op("MatMul", " ".join(feeds), "y", "MatMul", transposeA=first, transposeB=second)], feeds)


def compressed_weights(dice):
    inputs, outputs, side = dice.pick(3, 16, 32, 48, 64), dice.between(1, 20), dice.pick(1, 3)
    kind, flags = dice.pick("Conv", "Conv", "ConvTranspose"), ["--weightQuantBits", str(dice.between(2, 8))]
    flags += [f"--weightQuantAsymmetric={dice.between(0, 1)}", *dice.pick([], ["--weightQuantBlock", "16"])]
    flags = dice.pick(flags, flags, ["--fp16"], []) + dice.pick([], ["--saveExternalData"])
    weights = dice.normal(*[outputs, inputs][:: 1 if kind == "Conv" else -1], side, side)
    weights *= abs(weights) > dice.pick(0, 0, 1.8)
    feeds = {"x": dice.normal(1, inputs, 4, 5)}
    return converted(f"y = {kind}(x, w, b)", feeds, {"w": weights, "b": dice.normal(outputs)}, flags)


def strided_slice(dice):
    x = tensor(dice, least=2)
    count = dice.between(1, x.ndim)
    steps = [dice.pick(1, 2) * dice.pick(1, -1 if x.ndim < 3 else 1) for _ in range(count)]
    starts, ends = [], []
    for size, step in zip(x.shape, steps, strict=False):
        start, end = sorted(dice.shuffled(range(size))[:2])[:: np.sign(step)]
        starts.append(dice.pick(start, start - size))
        ends.append(dice.pick(end, end - size * (step > 0), 99 * np.sign(step)))
    masks = {f"{name}Mask": dice.between(0, 2**count - 1) * dice.flip() for name in ("begin", "end", "shrinkAxis")}
    forwards = sum(1 << entry for entry, step in enumerate(steps) if step > 0)
    masks["shrinkAxisMask"] &= forwards & ~masks["beginMask"]
    return layer(dice, "StridedSlice", x, ints(*starts), ints(*ends), ints(*steps), table="StridedSliceParam", **masks)


def cutting(dice):
    x = tensor(dice, least=3)
    axis, starts = axis_of(dice, x), dice.several(x.ndim, 0, 1)
    size, split = x.shape[axis], {"table": "Slice", "outputs": "y z", "axis": axis}
    cut, doubled = dice.between(1, size - 1), np.concatenate([x, -x], axis)
    sizes = dice.pick([cut, size - cut], [-1, cut], [cut, -1])
    return dice.pick(
        layer(dice, "SliceTf", x, ints(*starts), ints(*[dice.pick(-1, 1, 2) for _ in starts])),
        layer(dice, "Slice", x, slicePoints=[cut], **split),
        layer(dice, "Slice", x, slicePoints=sizes, sourceType=dice.pick("TENSORFLOW", "ONNX"), **split),
        layer(dice, "Slice", doubled, slicePoints=[size], sourceType="TORCH", **split),
        layer(dice, "Slice", doubled, sourceType="ONNX", **split),
        layer(dice, "Unpack", x, table="Axis", axis=axis, outputs=" ".join("yzabcd"[:size])),
    )


def rearranging(dice):
    x = tensor(dice)
    axis, order, new_axis = axis_of(dice, x), dice.shuffled(range(x.ndim)), dice.between(-x.ndim - 1, x.ndim)
    return dice.pick(
        layer(dice, "Permute", x, table="Permute", dims=order),
        layer(dice, "Transpose", x, ints(*order)),
        layer(dice, "Concat", x, -x, table="Axis", axis=axis),
        layer(dice, "Pack", x, -x, table="PackParam", axis=new_axis),
        layer(dice, "ExpandDims", x, table="ExpandDims", axis=new_axis),
        layer(dice, "Unsqueeze", x, table="SqueezeParam", squeezeDims=[new_axis]),
        layer(dice, "Squeeze", x, table="SqueezeParam"),
        layer(dice, "Flatten", x, table="Flatten", axis=axis, endAxis=dice.pick(0, -1)),
        layer(dice, "Tile", x, ints(*dice.several(x.ndim, 1, 2))),
        layer(dice, "BroadcastTo", dice.normal(*broadcastable(dice, x.shape)), ints(*x.shape)),
        layer(dice, "ConvertTensor", x[0], table="TensorConvertInfo", dest=dice.pick("NCHW", "NHWC")),
    )


def padding(dice):
    x, mode = (
        dice.normal(*dice.several(dice.between(1, 3), 3, 5)),
        dice.pick("CONSTANT", "REFLECT", "SYMMETRIC", "EDGE"),
    )
    filler = [dice.normal()] * (mode == "CONSTANT" and dice.flip())
    pads = ints(*dice.several(2 * x.ndim, 0, 2)).reshape(dice.pick((-1,), (-1, 2)))
    return layer(dice, "Padding", x, pads, *filler, table="PadParam", mode=mode)


def indices_below(dice, limits, *shape):
    return np.asarray(dice.uniform(*shape) * limits).astype(np.int32)


def gathering(dice):
    x = tensor(dice)
    axis, depth, outer = axis_of(dice, x), dice.between(1, x.ndim), dice.several(dice.between(0, 2), 1, 3)
    hot = {"table": "OneHotParam", "axis": dice.between(-1, len(outer))}
    return dice.pick(
        layer(dice, "GatherV2", x, indices_below(dice, x.shape[axis], *outer), ints(axis % x.ndim)),
        layer(dice, "GatherND", x, indices_below(dice, x.shape[:depth], *outer, depth)),
        layer(dice, "GatherElements", x, indices_below(dice, x.shape[axis], *x.shape), ints(axis)),
        layer(dice, "OneHot", indices_below(dice, 5, *outer), ints(5), dice.normal(), dice.normal(), **hot),
        converted("y = NonZero(x)", {"x": np.append(np.int32(x), np.int32(x) + 5, axis)}),
    )


def batched_gather(dice):
    batch_rank, inner = dice.between(1, 2), dice.several(dice.between(1, 3), 2, 4)
    x = dice.normal(*dice.several(batch_rank, 2, 3), *inner)
    indices = indices_below(dice, inner[0], *x.shape[:batch_rank], *dice.several(dice.between(0, 1), 1, 3), 1)
    return converted(f"y = GatherND <batch_dims={batch_rank}> (x, i)", {"x": x, "i": indices})


def scattering(dice):
    x, reduction = tensor(dice, least=2), dice.pick("none", "add", "mul")
    axis, rows = axis_of(dice, x), dice.shuffled(range(len(x)))[:2]
    by_rows = {"x": x, "i": np.int32(rows)[:, None], "u": dice.normal(2, *x.shape[1:])}
    by_elements = {"x": x, "i": np.int32(np.argsort(dice.normal(*x.shape), axis)), "u": dice.normal(*x.shape)}
    return dice.pick(
        converted(f'y = ScatterND <reduction="{reduction}"> (x, i, u)', by_rows),
        converted(f'y = ScatterElements <axis={axis}, reduction="{reduction}"> (x, i, u)', by_elements),
        layer(dice, "ScatterNd", by_rows["i"], by_rows["u"], ints(*x.shape)),
    )


def eye_like(dice):
    x = dice.normal(*dice.several(2, 1, 5))
    return layer(dice, "EyeLike", dice.pick(x, np.int32(x)), ints(dice.between(-3, 3)))


def reverse_sequence(dice):
    x = tensor(dice, least_rank=2)
    batch, time = dice.shuffled(range(x.ndim))[:2]
    lengths = ints(*dice.several(x.shape[batch], 1, x.shape[time]))
    axes = {"batchDim": batch, "seqDim": dice.pick(time, time - x.ndim)}
    return layer(dice, "ReverseSequence", x, lengths, table="ReverseSequenceParam", **axes)


def spectrum(dice):
    onesided, window = dice.flip(), dice.normal(dice.between(2, 17))
    x = dice.normal(dice.between(1, 2), dice.between(17, 50), *dice.pick([], [1]))
    return layer(dice, "Stft", x, ints(dice.between(1, 9)), window, table="StftParam", abs=onesided)


def sequence(dice):
    x = tensor(dice, least=3)
    axis = dice.between(0, x.ndim - 1)
    size = x.shape[axis]
    keepdims, lengths = dice.pick((0, None), (1, None), (1, 2), (1, [1, size - 2, 1]))
    body = f"a = SplitToSequence <axis={axis}, keepdims={keepdims}> (x{'' if lengths is None else ', lengths'})"
    body += " e = SequenceAt(a, at) z = Neg(e) b = SequenceInsert(a, z, place) c = SequenceErase(b, erased)"
    body += f" y = ConcatFromSequence <axis={axis}, new_axis={1 - keepdims}> (c)"
    weights = {"at": dice.between(0, 1), "place": dice.between(0, 2), "erased": dice.between(0, 2)}
    return converted(body, {"x": x}, weights | ({} if lengths is None else {"lengths": lengths}))


def tensor_array(dice):
    x = tensor(dice, least_rank=2, least=2)
    count, grows = len(x), dice.flip()
    params = {"dynamic_size": grows, "identical_element_shapes": True, "element_shape": x.shape[1:]}

    def step(kind, inputs, outputs):
        return op(f"TensorArray{kind}", inputs, outputs, "TensorArray", **params)

    ops = [const("size", ints(count - grows)), const("order", ints(*dice.shuffled(range(count))))]
    ops += [
        const("source", ints(dice.between(0, count - 1))),
        const("target", ints(dice.between(0, count - 1 + grows))),
    ]
    ops += [const("wanted", ints(*dice.several(4, 0, count - 1))), step("", "size", "handle empty")]
    ops += [step("Scatter", "handle order x empty", "full"), step("Read", "handle source full", "row")]
    ops += [op("TanH", "row", "new"), step("Write", "handle target new full", "changed")]
    ops += [step("Gather", "handle wanted changed", "y"), step("Size", "handle changed", "z")]
    return written(ops, {"x": x}, "NHWC")


def recurrent(dice):
    kind, gates = dice.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction = "forward" if kind == "GRU" else dice.pick("forward", "bidirectional")
    ways, (steps, batch, width, hidden) = 1 + (direction != "forward"), dice.several(4, 1, 5)
    shapes = {"w": (gates * hidden, width), "r": (gates * hidden, hidden), "b": (2 * gates * hidden,)}
    weights = {name: dice.normal(ways, *shape) / 2 for name, shape in (shapes | {"h": (batch, hidden)}).items()}
    attributes = f'hidden_size={hidden}, direction="{direction}"' + f", linear_before_reset={dice.between(0, 1)}" * (
        kind == "GRU"
    )
    body = f"y, z{', cell' * (kind == 'LSTM')} = {kind} <{attributes}> (x, w, r, b, , h{', h' * (kind == 'LSTM')})"
    flags = ["--useOriginRNNImpl"] * dice.flip()
    return converted(body, {"x": dice.normal(steps, batch, width)}, weights, flags)


FAMILIES = [binary, unary, select, reduction, along_an_axis, layer_norm, product, strided_slice, cutting, rearranging]
FAMILIES += [padding, gathering, batched_gather, scattering, eye_like, reverse_sequence, spectrum, sequence]
FAMILIES += [tensor_array, recurrent, compressed_weights]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, seed, tmp_path):
    check(*family(Dice(seed))(tmp_path))
