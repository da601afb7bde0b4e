import numpy as np
import pytest

from strida import InputError, ModelError
from tests.ops.tables import answers, case, check_case, check_refused, floats, ints, table
from tests.support import random

X = random(2, 4, 6, 7)
GRID = random(2, 3, 5, 2) * 1.5
BOXES = floats(0, 0, 6, 5, 1.3, 2.2, 2.1, 9, -3, -2, 12, 4, 3, 3, 3, 3).reshape(4, 4)
OWNERS = ints(0, 1, 1, 0)
BINS = {"output_height": 2, "output_width": 3}


@table(
    *(
        case("GridSample", X, GRID, mode=mode, padding_mode=padding, align_corners=corners)
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    ),
    case("GridSample", random(2, 1, 1, 3), GRID, mode="bilinear", padding_mode="reflection", opset=16),
    case("GridSample", random(1, 2, 3, 4, 2), random(1, 2, 2, 3, 3)),
    case("RoiAlign", X, BOXES, OWNERS, **BINS),
    case("RoiAlign", X, BOXES, OWNERS, mode="max", spatial_scale=0.8, **BINS),
    case("RoiAlign", X, BOXES, OWNERS, sampling_ratio=2, opset=10, **BINS),
    case("RoiAlign", X, BOXES[:0], OWNERS[:0], **BINS),
    case("MaxRoiPool", X, np.c_[OWNERS, BOXES].astype(np.float32), pooled_shape=[2, 3], spatial_scale=0.5),
    case(
        "DeformConv",
        X,
        random(6, 2, 2, 3),
        random(2, 24, 4, 3),
        random(6),
        random(2, 12, 4, 3),
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 1, 0],
        dilations=[1, 2],
    ),
    case("Col2Im", random(2, 12, 12), ints(6, 7), ints(2, 3), strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2]),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_stay_inside_the_image(padding):
    grid = floats(np.nan, 0, 1e30, -1e30, np.inf, -np.inf).reshape(1, 1, 3, 2)
    for (y,) in answers("GridSample", X[:1], grid, mode="nearest", padding_mode=padding):
        assert np.isin(y, [0, *X[0].flat]).all()


@table(case("RoiAlign", X, BOXES, OWNERS + 1))
def test_indices_out_of_range_fail_the_run(op, inputs, options):
    check_refused(InputError, op, inputs, options)


@table(
    case("GridSample", X, GRID[:1]),
    case("RoiAlign", X, BOXES, OWNERS[:3]),
    case("Col2Im", random(1, 4, 5), ints(3, 3), ints(2, 2)),
)
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
