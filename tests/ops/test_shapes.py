import numpy as np

from strida import ModelError
from tests.ops.tables import case, check_case, check_one_plan, check_refused, ints, table
from tests.support import random

X = random(2, 1, 3, 4)


@table(
    case("Reshape", X, ints(0, -1, 2)),
    case("Reshape", random(0, 3), ints(3, 0), allowzero=1),
    *(case("Flatten", X, axis=axis) for axis in (0, -1, 4)),
    case("Squeeze", X),
    case("Squeeze", X, axes=[-3], opset=11),
    case("Unsqueeze", X, ints(-1, 0)),
    case("Transpose", X),
    case("Expand", X, ints(2, 1, 5, 1, 1)),
    case("Expand", X, ints(0, 1, 1)),
    case("Shape", X, start=1, end=-1),
    case("Size", X),
    case("ConstantOfShape", ints(2, 0, 3)),
    case("Range", np.int32(7), np.int32(-2), np.int32(-4)),
    case("Range", np.int64(7), np.int64(2), np.int64(1)),
    case("Range", np.float32(0.5), np.float32(2), np.float32(0.4)),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


def test_an_inferred_size_stays_open():
    check_one_plan("Reshape", [random(2, 3, 4), random(3, 5, 4), random(7, 2, 4)], ints(-1, 2, 2))


@table(
    case("Reshape", X, ints(5, -1)),
    case("Reshape", X, ints(-1, -1)),
    case("Squeeze", X, ints(0)),
    case("Unsqueeze", X, ints(1, 1)),
    case("Expand", X, ints(5)),
    case("ConstantOfShape", ints(-2)),
    case("Range", np.int64(0), np.int64(2), np.int64(0)),
)
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
