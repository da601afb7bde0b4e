import numpy as np
import pytest

from strida import ModelError
from tests.ops.tables import answers, case, check_case, check_one_plan, check_refused, floats, ints, table
from tests.support import assert_same, random

X = random(3, 4, 5)
END = np.iinfo(np.int64).max


@table(
    case("Slice", X, ints(-1, 1), ints(-END, END), ints(2, 0), ints(-2, 1)),
    case("Slice", X, ints(3), ints(1), ints(1)),
    case("Slice", X, ints(9), ints(-9), ints(1), ints(-7)),
    case("Slice", X, starts=[1], ends=[100], axes=[2], opset=9),
    case("Split", X, ints(1, 0, 4), axis=-1, outputs=3),
    case("Split", X, axis=2, num_outputs=3, outputs=3),
    case("Split", X, axis=1, split=[3, 1], outputs=2, opset=11),
    case("Concat", X, random(3, 0, 5), random(3, 1, 5), axis=-2),
    case("Tile", X, ints(2, 1, 3)),
    case("Tile", X, ints(1, 0, 2)),
    *(case("Pad", X, ints(0, 2, 1, 1, 0, 3), mode=mode) for mode in ("constant", "edge", "reflect", "wrap")),
    case("Pad", X, ints(-1, 2, 2, -3), np.float32(7), ints(0, -1)),
    case("Pad", X, pads=[0, 0, 1, 0, 2, 0], value=1.5, opset=10),
    *(case("DepthToSpace", random(2, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("SpaceToDepth", random(1, 2, 4, 6), blocksize=2),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_may_be_wider_than_the_tensor(mode):
    for (y,) in answers("Pad", floats(1, 2, 3), ints(7, 4), mode=mode):
        assert_same(y, np.pad(floats(1, 2, 3), (7, 4), mode))


def test_slices_of_an_open_size_share_a_plan():
    check_one_plan("Slice", [random(size, 2) for size in (6, 7, 12)], ints(1), ints(-1), ints(0), ints(2))


@table(
    case("Slice", X, ints(0), ints(2), ints(0), ints(0)),
    case("Split", X, ints(1, 1), outputs=2),
    case("Concat", X, random(3, 4, 4), axis=0),
    case("Pad", floats(1, 2), ints(-2, -1)),
)
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
