import numpy as np
import pytest

from strida import InputError, ModelError
from tests.ops.tables import case, check_case, check_one_plan, check_refused, ints, table
from tests.support import random

IMAGE = random(2, 3, 7, 8)
UNEVEN = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1]}


@table(
    case("MaxPool", IMAGE, outputs=2, ceil_mode=1, **UNEVEN),
    case("MaxPool", IMAGE.round(), outputs=2, storage_order=1, dilations=[1, 2], **UNEVEN),
    case("MaxPool", -random(1, 2, 9, dtype=np.int8), kernel_shape=[2], auto_pad="SAME_LOWER"),
    case("MaxPool", random(1, 2, 4, 3, 5), outputs=2, kernel_shape=[2, 2, 3], opset=8),
    case("MaxPool", random(0, 2, 4, 4), kernel_shape=[2, 2]),
    *(case("AveragePool", IMAGE, ceil_mode=ceil, count_include_pad=pad, **UNEVEN) for ceil in (0, 1) for pad in (0, 1)),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER", opset=7),
    case("AveragePool", IMAGE, kernel_shape=[2, 3], dilations=[2, 2], strides=[3, 2], ceil_mode=1, count_include_pad=1),
    case("LpPool", IMAGE, p=3, **UNEVEN),
    case("GlobalAveragePool", random(2, 5, 1, 1)),
    case("GlobalMaxPool", IMAGE),
    case("GlobalLpPool", IMAGE, p=1),
    case("MaxUnpool", random(1, 2, 2), ints(1, 2, 4, 7).reshape(1, 2, 2), kernel_shape=[2], strides=[2]),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_picture_sizes_stay_open(op):
    check_one_plan(op, [random(1, 3, 7, 8), random(1, 3, 9, 12), random(1, 3, 14, 10)], **UNEVEN)


@table(case("MaxPool", IMAGE, kernel_shape=[2]), case("AveragePool", IMAGE, kernel_shape=[12, 2]))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)


@table(case("MaxUnpool", random(1, 1, 2), ints(0, 3).reshape(1, 1, 2), kernel_shape=[2]))
def test_indices_out_of_range_fail_the_run(op, inputs, options):
    check_refused(InputError, op, inputs, options)
