"""Pictures of any size, through their preparation, a network and what follows it."""

import numpy as np
import pytest

import strida
from examples.detect_objects import detector
from strida import expr as E
from strida import vision
from strida.tools import export
from tests.support import assert_same, parse, random
from tests.tools.export_support import Program, exported


def photo(height, width):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_the_usual_recipe_takes_any_photograph_in_one_plan(mode, tmp_path):
    picture = E.input("photo", ("height", "width", 3), "uint8")
    result = {"y": vision.as_batch(vision.normalize(vision.crop(vision.resize(picture, 32, mode), 28)))}
    program, reference = Program(strida.build(result), tmp_path), strida.build(result, device="reference")
    assert program.export.plans == ["photo [height, width, 3]"]
    for size in (32, 32), (2, 9), (200, 33), (31, 500), (32, 64):
        assert_same(program.run({"photo": photo(*size)})["y"], reference(photo(*size)))


def network():
    """As YOLOv8 is made: two scales that meet, and anchors from a float range over each size."""
    images = E.input("images", (1, 3, "height", "width"))
    fine = E.silu(E.conv(images - 0.5, random(8, 3, 4, 4), stride=4))
    coarse = E.silu(E.conv(fine, random(8, 8, 3, 3) / 8, stride=2, padding=1))
    doubled = E.op("Resize", coarse, None, E.const([1, 1, 2, 2], "float32"), mode="nearest")
    head = E.conv(E.concat([fine, doubled], 1), random(7, 16, 1, 1) / 3)[0]
    zero, one = E.const(0, "float32"), E.const(1, "float32")
    rows, columns = (E.op("Range", zero, size * one, one) for size in head.shape[1:])
    centres = E.stack([(head[0] + columns) * 4, (head[1] + rows[:, None]) * 4])
    return strida.build(
        {"found": E.concat([centres, abs(head[2:4]) * 9 + 9, E.sigmoid(head[4:] - 3)]).reshape(1, 7, -1)}
    )


@pytest.mark.parametrize("cpu", ["native", "neon", "armv7", "simd128"])
def test_a_detector_gives_pythons_boxes_at_any_size(cpu, tmp_path):
    model = detector(network(), 64)
    program = exported(model, tmp_path, cpu)
    assert program.export.plans == ["photo [height, width, 3]"]
    for size in (48, 64), (90, 61), (20, 30):
        wanted = model.run(feeds := {"photo": photo(*size)})
        assert len(wanted["boxes"]) > 2
        for got, want in zip(program.run(feeds).values(), wanted.values(), strict=True):
            assert_same(got, want, atol=1e-3)


def test_a_float_range_over_a_size_is_known_ahead(tmp_path):
    program = Program(network(), tmp_path, capacity=1)  # which would refuse any size that had to be measured
    assert program.run({"images": random(1, 3, 24, 40)})["found"].shape == (1, 7, 60)
    assert program.export.plans[0].count("is a multiple of 8 plus 0 to 3") == 2


@pytest.mark.parametrize(
    ("nodes", "example", "words"),
    [
        ("y = Slice(x, zero, ten)", 4, "x [n], z [m] where n is at most 9"),
        ("y = Slice(x, zero, ten)", 40, "x [n], z [m] where n is at least 10"),
        ("y = Slice(x, zero, many)", 40, "x [n], z [m] where n is at most 99999"),
        ("y = Reshape(x, rows)", 40, "x [n], z [m] where n is a multiple of 4"),
        ("y = Add(x, z)", 4, "x [n], z [m] where m is equal to n"),
    ],
)
def test_what_a_plan_covers_is_said_in_words(nodes, example, words, tmp_path):
    constants = {"zero": [0], "ten": [10], "many": [100_000], "rows": [-1, 4]}
    source = parse(f"g (float[n] x, float[m] z) => (y, w) {{ {nodes} w = Neg(z) }}", **constants)
    assert export(source, tmp_path, sizes=[{"n": example, "m": example}]).plans == [words]
