import pytest

from strida import ModelError
from tests.ops.tables import case, check_case, check_one_plan, check_refused, table
from tests.support import random

X = random(2, 4, 7, 6)


@table(
    case("Conv", X, random(6, 2, 3, 2), random(6), group=2, strides=[2, 1], dilations=[1, 2], pads=[0, 1, 2, 0]),
    case("Conv", X, random(8, 1, 3, 3), group=4, auto_pad="SAME_LOWER", strides=[2, 2]),
    case("Conv", random(1, 3, 1), random(5, 3, 3), pads=[1, 1]),
    case("Conv", random(1, 2, 3, 4, 5), random(3, 2, 2, 1, 3), auto_pad="VALID"),
    case("Conv", random(0, 4, 3, 3), random(2, 4, 1, 1)),
    case(
        "ConvTranspose",
        X,
        random(4, 3, 3, 2),
        random(6),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 2, 1],
        output_padding=[1, 2],
    ),
    case("ConvTranspose", X, random(4, 1, 2, 3), strides=[3, 2], dilations=[2, 2]),
    case("ConvTranspose", X, random(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", random(1, 2, 1), random(2, 3, 4), strides=[2], output_shape=[3]),
    # With many outputs, each phase is a convolution of its own.
    case("ConvTranspose", X, random(4, 17, 3, 3), random(17), strides=[2, 2], pads=[1, 0, 2, 1], output_padding=[1, 0]),
    case("ConvTranspose", random(1, 3, 5), random(3, 16, 3), strides=[4], dilations=[2], pads=[5, 0]),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_picture_sizes_stay_open(op):
    pictures = [random(1, 4, 7, 6), random(1, 4, 5, 9), random(1, 4, 10, 12)]
    check_one_plan(op, pictures, random(4, 4, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1])


@table(
    case("Conv", X, random(2, 3, 1, 1)),
    case("Conv", X, random(2, 4, 9, 9)),
    case("Conv", X, random(2, 4, 1, 1), strides=[0, 1]),
    case("ConvTranspose", X, random(3, 2, 1, 1)),
)
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
