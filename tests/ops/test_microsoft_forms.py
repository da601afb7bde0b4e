"""onnxruntime's forms of standard operators, and those of diffusion models. NumPy stands in for its CUDA kernels."""

import math

import numpy as np
import pytest

import strida
from tests.ops.tables import devices_for
from tests.ops.test_microsoft import microsoft
from tests.ops.test_quantization import codes, scales, weights
from tests.support import assert_same, check, onnxruntime_answers, random, single

X, IMAGE, ROW = random(2, 3, 8), random(2, 5, 3, 8), random(8)
SHORTS = (random(3, 40) * 3000).astype(np.int16)
BOXES = np.float32([[0, 0, 1, 1], [0.9, 0.2, 0.1, 0.7], [-0.3, 0.6, 0.8, 1.3]])
KEYS_AND_VALUES, HEADS = [random(2, 3, 4), random(2, 3, 6)], {"q_num_heads": 4, "kv_num_heads": 2, "outputs": 2}
QUANTIZED_CONV = [codes(1, 4, 4, 4), scales(), codes(), weights(6, 2, 3, 3), scales(6), np.int8(0), scales(), codes()]


def each(*rows):
    return pytest.mark.parametrize("row", rows, ids=[row[0] for row in rows])


@each(
    ("ExpandDims", [X, np.int32(-2)], {}),
    ("GatherND", [X, np.int32([[1, 2], [0, -1]])], {}),
    ("GridSample", [IMAGE, random(2, 4, 3, 2)], {}),
    ("GridSample", [IMAGE, random(2, 4, 3, 2)], {"mode": "bicubic", "padding_mode": "border", "align_corners": 1}),
    ("Pad", [X, np.int64([[0, 1, 2, 0, 0, -1]]), np.float32([7])], {}),
    ("Pad", [X, np.int64([0, 1, 2, 0, 2, 1])], {"mode": "reflect"}),
    ("Trilu", [X, np.int64(1)], {"upper": 0}),
    ("Range", [np.int16(2), np.int16(7)], {}),
    ("Range", [np.float32([2]), np.float32([-1]), np.float32([-0.5])], {}),
    ("Unique", [np.float32([2, 1, 1, 3, 2])], {"outputs": 3}),
    ("UnfoldTensor", [X], {"size": 3, "step": 2}),
    ("UnfoldTensor", [IMAGE], {"size": 2, "dim": 1}),
    ("MatMulInteger16", [SHORTS, SHORTS.T.copy()], {}),
    ("ConvTransposeWithDynamicPads", [IMAGE, random(5, 8, 3, 3), np.int64([1, 0, 2, 1]), ROW], {"strides": [2, 1]}),
    ("QLinearConv", QUANTIZED_CONV, {"group": 2, "channels_last": 1, "pads": [1, 0, 0, 1]}),
    ("QLinearConv", QUANTIZED_CONV, {"group": 2}),
    ("CDist", [X[0], random(5, 8)], {"metric": "sqeuclidean"}),
    ("CDist", [X[0], random(5, 8)], {"metric": "euclidean"}),
    ("Inverse", [random(2, 3, 4, 4)], {}),
    ("Inverse", [np.float32([[0, 2], [4, 0]])], {}),
    ("CropAndResize", [IMAGE, BOXES, np.int32([1, 0, 1]), np.int32([4, 7])], {"extrapolation_value": 9.0}),
    ("CropAndResize", [IMAGE, BOXES, np.int32([0, 0, 1]), np.int32([1, 3])], {"mode": "nearest"}),
    ("CausalConvWithState", [X, random(3, 1, 4)], {"outputs": 2, "ndim": 1}),
    ("CausalConvWithState", [X, random(3, 1, 3), ROW[:3], X[..., :2]], {"outputs": 2, "activation": "silu"}),
    ("LinearAttention", [X, *KEYS_AND_VALUES], HEADS | {"update_rule": "linear", "scale": 0.3}),
    ("LinearAttention", [X, *KEYS_AND_VALUES, None, -(X[..., :2] ** 2), random(2, 3, 2)], HEADS),
    ("LinearAttentionGate", [X, ROW, -ROW, X * X], {"outputs": 2}),
    ("ScaledSiLU", [X], {"alpha": 0.5}),
    ("ScaledSiLU", [X, np.float32(-2)], {}),
    ("GatedAdd", [X, X * X, random(2, 3, 1)], {}),
    ("GatedRMSNorm", [X, ROW[:4], X * X], {}),
    ("GatedRMSNorm", [X, ROW, -X], {"activation": "sigmoid", "epsilon": 0.1}),
)
def test_against_onnxruntime(row):
    op, inputs, attributes = row
    model, feeds = microsoft(op, *inputs, open_sizes=True, **attributes)
    check(model, feeds, devices=devices_for(len(model)))


@pytest.mark.parametrize("op", ["MemcpyFromHost", "MemcpyToHost"])
def test_copies_between_devices_change_nothing(op):
    assert_same(strida.load(single(op, X)[0], device="reference")(X), X)


def check_values(op, inputs, attributes, *expected, **tolerances):
    model, feeds = microsoft(op, *inputs, open_sizes=True, outputs=len(expected), **attributes)
    for device in devices_for(len(model)):
        for got, want in zip(strida.load(model, device=device).run(feeds).values(), expected, strict=True):
            assert_same(got, want, **tolerances)


def standard(op, *inputs, **attributes):
    return onnxruntime_answers(*single(op, *inputs, **attributes))[0]


def first(image):
    return np.moveaxis(image, -1, 1)


def last(image):
    return np.moveaxis(image, 1, -1)


def group_norm(x, activation):
    groups = x.astype(np.float32).reshape(2, -1, 2, 4)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 0.25)
    y = y.reshape(x.shape) * ROW + ROW[::-1]
    return (y / (1 + np.exp(-y)) if activation else y).astype(x.dtype)


@pytest.mark.parametrize(
    ("channels_last", "activation", "skip"), [(1, 0, random(2, 1, 1, 8)), (1, 1, random(2, 8)), (0, 1, random(2, 8))]
)
def test_group_norms(channels_last, activation, skip):
    laid_out, affine = np.asarray if channels_last else first, [ROW, ROW[::-1]]
    attributes = {"groups": 2, "activation": activation, "channels_last": channels_last, "epsilon": 0.25}
    check_values("GroupNorm", [laid_out(IMAGE), *affine], attributes, laid_out(group_norm(IMAGE, activation)))
    total = IMAGE + (skip[:, None, None] if skip.ndim == 2 else skip) - ROW
    inputs = [laid_out(IMAGE), *affine, laid_out(skip), -ROW]
    check_values("SkipGroupNorm", inputs, attributes, laid_out(group_norm(total, activation)), laid_out(total))


def test_halves_are_normalised_by_float32_scales():
    x, attributes = (IMAGE * 300).astype(np.float16), {"groups": 2, "activation": 1, "epsilon": 0.25}
    check_values("GroupNorm", [x, ROW, ROW[::-1]], attributes, group_norm(x, 1), rtol=2**-9)


def test_convolutions_with_channels_last():
    w, window = random(6, 4, 3, 2), {"group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1]}
    y = last(standard("Conv", first(IMAGE), w, ROW[:6], **window))
    check_values("NhwcConv", [IMAGE, last(w), ROW[:6]], window, y)
    check_values("NhwcFusedConv", [IMAGE, w, ROW[:6], y], window | {"activation": "Tanh"}, np.tanh(2 * y))


def gelu(x):
    return x * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))) / 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum((-2, -1), keepdims=True)


def pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


Z, W, BYTES = np.fft.rfft(X), np.fft.rfft(ROW), np.uint8([[200, 3, 255], [90, 0, 17]])


@each(
    ("BiasAdd", [X, ROW, X * X], {}, X + ROW + X * X),
    ("BiasSplitGelu", [X, ROW], {}, (X + ROW)[..., :4] * gelu((X + ROW)[..., 4:])),
    ("BiasSoftmax", [IMAGE, X[:, None]], {"axis": 2, "is_inner_broadcast": 1}, softmax(IMAGE + X[:, None])),
    ("BiasSoftmax", [IMAGE, IMAGE[0]], {"axis": -2, "is_inner_broadcast": 0}, softmax(IMAGE + IMAGE[0])),
    ("GemmFastGelu", [X, np.diag(ROW), ROW], {}, standard("Gelu", X * ROW + ROW, approximate="tanh")),
    ("GatedAdd", [X, X, X, ROW[:, None]], {}, X + X / (1 + np.exp(-X @ ROW[:, None]))),
    ("SwiGLU", [X, -X], {"activation_alpha": 2.0}, X / (1 + np.exp(-2 * X)) * -X),
    ("SwiGLU", [np.float32([3, -3])], {"limit": 2.0, "activation_beta": 1.0}, np.float32([-2 / (1 + math.exp(-2))])),
    ("TorchEmbedding", [X[0], np.int64([[2, 0]]), np.int64(0)], {}, X[0][[[2, 0]]]),
    ("Rfft", [X], {}, pairs(Z)),
    ("Irfft", [pairs(Z)], {"signal_ndim": 1}, X),
    ("ComplexMul", [pairs(Z), pairs(W)], {}, pairs(Z * W)),
    ("ComplexMulConj", [pairs(Z), pairs(W)], {}, pairs(Z * W.conj())),
    ("MulInteger", [BYTES, np.uint8(9), BYTES[0]], {}, (BYTES.astype(np.int32) - 9) * BYTES[0]),
    ("ReduceSumInteger", [BYTES], {"axes": [1], "keepdims": 0}, np.uint32([458, 107])),
    ("MatMulInteger16", [np.uint16([[60000]])] * 2, {}, np.uint32([[60000**2]])),
    (
        "QLinearReduceMean",
        [BYTES, np.float32(1), np.uint8(10), np.float32(2), np.uint8(5)],
        {"axes": [1], "keepdims": 1},
        np.uint8([[76], [18]]),
    ),
)
def test_against_numpy(row):
    check_values(*row)


@each(
    ("GroupNorm", [IMAGE, ROW, ROW], {"groups": 3, "activation": 0}, "8 channels do not divide into 3 groups"),
    ("GroupNorm", [IMAGE, ROW, ROW], {"groups": 2, "activation": 2}, "0 for none or 1 for SiLU"),
    ("BiasSplitGelu", [X[..., :7], ROW[:7]], {}, "cannot halve"),
    ("UnfoldTensor", [X], {"size": 9}, "cannot cut windows of 9"),
    ("Inverse", [X], {}, "needs square matrices"),
    ("CausalConvWithState", [X, random(3, 1, 4)], {"state_window": 2}, "only the default state_window"),
)
def test_refusals(row):
    op, inputs, attributes, message = row
    model, feeds = microsoft(op, *inputs, **attributes)
    with pytest.raises(strida.StridaError, match=message):
        strida.load(model, device="reference").run(feeds)
