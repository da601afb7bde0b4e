"""Layers against NumPy, or against a single ONNX node that onnxruntime runs."""

import math

import numpy as np
import pytest

from strida import expr as E
from tests.expr_support import check_built, check_function
from tests.support import onnxruntime_answers, random, single

X, W, B = random(2, 4, 7, 6), random(6, 2, 3, 2), random(6)
POSITIVE = np.abs(random(4)) + 1
THREE = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}

CASES = {
    "conv": (
        lambda x: E.conv(x, W, B, stride=(2, 1), padding=[1, (0, 2)], groups=2),
        ("Conv", W, B),
        {"strides": [2, 1], "pads": [1, 0, 1, 2], "group": 2},
    ),
    "conv dilated": (
        lambda x: E.conv(x, W.astype(float), padding="same", dilation=(2, 1), groups=2),
        ("Conv", W),
        {"dilations": [2, 1], "pads": [2, 0, 2, 1], "group": 2},
    ),
    "conv strided": (
        lambda x: E.conv(x, E.parameter(W), stride=2, padding="same", groups=2),
        ("Conv", W),
        {"strides": [2, 2], "auto_pad": "SAME_UPPER", "group": 2},
    ),
    "conv_transpose": (
        lambda x: E.conv_transpose(x, W[:4], B[:2], stride=2, padding=1, output_padding=1),
        ("ConvTranspose", W[:4], B[:2]),
        {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]},
    ),
    "max_pool": (lambda x: E.max_pool(x, 3, 2, 1, ceil_mode=True), ("MaxPool",), THREE | {"ceil_mode": 1}),
    "avg_pool": (lambda x: E.avg_pool(x, 3, 2, 1), ("AveragePool",), THREE | {"count_include_pad": 1}),
    "default stride": (lambda x: E.max_pool(x, 2), ("MaxPool",), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "batch_norm": (
        lambda x: E.batch_norm(x, B[:4], POSITIVE, bias=B[2:]),
        ("BatchNormalization", np.ones(4, "float32"), B[2:], B[:4], POSITIVE),
        {},
    ),
    "nearest": (lambda x: E.resize(x, scale_factor=1.5), ("Resize", None, np.float32([1, 1, 1.5, 1.5])), NEAREST),
    "bilinear": (
        lambda x: E.resize(x, (x.shape[2] * 2 if x.layout != "NHWC" else 14, 5), mode="bilinear", align_corners=True),
        ("Resize", None, None, np.int64([2, 4, 14, 5])),
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_image_layers(name):
    layer, (op, *weights), attributes = CASES[name]
    (want,) = onnxruntime_answers(*single(op, X, *weights, **attributes))

    def in_each_layout(x):
        return layer(x), layer(E.convert(x, "NC4HW4")), layer(E.convert(x, "NHWC"))

    check_function(in_each_layout, lambda x: (want, want, want.transpose(0, 2, 3, 1)), X)


def test_norms_and_activations():
    def layers(x):
        norms = E.layer_norm(x, B, B), E.layer_norm(x, axis=2), E.rms_norm(x, B), E.softmax(x, 1), E.log_softmax(x)
        plain = [f(x) for f in (E.relu, E.sigmoid, E.silu, E.softplus, E.hardsigmoid, E.hardswish, E.erf, E.gelu)]
        return [*norms, *plain, E.leaky_relu(x, 0.2), E.elu(x)]

    def oracle(x):
        def standard(axis):
            return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)

        powers, erf, hard = np.exp(x), np.vectorize(math.erf, ["float32"]), np.clip(x / 6 + 0.5, 0, 1)
        return [
            *(standard(-1) * B + B, standard((2, 3)), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * B),
            *(powers / powers.sum(1, keepdims=True), x - np.log(powers.sum(-1, keepdims=True)), np.maximum(x, 0)),
            *(powers / (1 + powers), x * powers / (1 + powers), np.log1p(powers), hard, x * hard, erf(x)),
            *(x * (1 + erf(x / math.sqrt(2))) / 2, np.where(x < 0, x * 0.2, x), np.where(x < 0, powers - 1, x)),
        ]

    check_function(layers, oracle, X)


def test_layouts():
    x = E.input("x", ("n", 7, 6, 3), layout="NHWC")
    packed = E.relu(E.convert(x * 2, "NC4HW4"))
    assert (packed.layout, packed.shape) == ("NC4HW4", ("n", 3, 7, 6))
    outputs = {"packed": packed, "back": E.convert(packed, "NHWC"), "told": E.convert(x, "NHWC", source="NCHW")}
    image = random(2, 7, 6, 3)
    want = np.maximum(image * 2, 0)
    check_built(outputs, ({"x": image}, [want.transpose(0, 3, 1, 2), want, image.transpose(0, 2, 3, 1)]))
