import numpy as np
import pytest

from strida import ModelError
from tests.ops.tables import answers, case, check_case, check_one_plan, check_refused, floats, ints, table
from tests.support import assert_same, random

X = random(1, 2, 5, 7)
RULES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def scaled(height, width, rule="half_pixel", **options):
    return case("Resize", X, None, floats(1, 1, height, width), coordinate_transformation_mode=rule, **options)


def sized(height, width, rule="half_pixel", roi=None, **options):
    options["open_sizes"] = False  # onnxruntime refuses a list of sizes whose length is open
    return case("Resize", X, roi, None, ints(1, 2, height, width), coordinate_transformation_mode=rule, **options)


@table(
    *(scaled(2, 3, rule, nearest_mode=way) for rule in ("half_pixel", "asymmetric") for way in ROUNDINGS),
    *(scaled(1.7, 0.6, rule, mode=mode) for rule in RULES for mode in ("nearest", "linear")),
    *(sized(1, 9, rule, mode="cubic") for rule in RULES[2:4]),
    scaled(2, 1.5, "tf_half_pixel_for_nn", nearest_mode="floor", opset=13),
    scaled(0.8, 2, mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    *(sized(2, 3, mode=mode, antialias=1) for mode in ("linear", "cubic")),
    sized(4, 6, "tf_crop_and_resize", floats(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.7), mode="linear", extrapolation_value=9.0),
    *(
        case("Resize", X, None, None, ints(9, 8), axes=[3, 2], keep_aspect_ratio_policy=policy, open_sizes=False)
        for policy in ("not_larger", "not_smaller")
    ),
    case("Resize", random(1, 1, 10, 10), None, floats(1, 1, 0.7, 0.9)),
    case("Resize", random(1, 2, 1, 1), None, floats(1, 1, 3, 2), mode="linear"),
    case("Resize", random(0, 2, 3, 3), None, floats(1, 1, 2, 2), mode="linear"),
    case("Resize", random(1, 1, 3, 4, 2), None, floats(1, 1, 2, 0.5, 1.5), mode="linear"),
    case("Resize", random(1, 2, 3, 3, dtype=np.uint8), None, floats(1, 1, 2, 1.5)),
    *(case("Resize", X, floats(1, 1, 0.6, 2.5), mode=mode, opset=10) for mode in ("nearest", "linear")),
    case("Upsample", X, floats(1, 1, 2, 1.5), mode="linear", opset=9),
    case("Upsample", X, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_picture_sizes_stay_open(mode):
    pictures = [random(1, 2, 5, 7), random(1, 2, 8, 6), random(1, 2, 11, 9)]
    check_one_plan("Resize", pictures, None, floats(1, 1, 2, 0.75), mode=mode)


def test_antialiasing_to_a_fixed_size_takes_any_picture():
    pictures = [random(1, 2, 9, 7), random(1, 2, 8, 6), random(1, 2, 21, 30)]
    check_one_plan("Resize", pictures, None, None, ints(3, 4), axes=[2, 3], mode="linear", antialias=1)


def test_integers_round_and_saturate():
    x = np.array([0, 0, 255, 255], np.uint8)
    real = answers("Resize", x.astype(np.float32), None, floats(2), mode="cubic")[0][0]
    for (y,) in answers("Resize", x, None, floats(2), mode="cubic"):
        assert_same(y, real.round().clip(0, 255).astype(np.uint8))


@table(scaled(0, 1), scaled(2, 2, "corners"), scaled(2, 2, mode="area"), case("Resize", X, None, floats(2, 2)))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
