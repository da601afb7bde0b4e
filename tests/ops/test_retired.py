import strida
from tests.ops.tables import case, check_case, check_refused, ints, table
from tests.support import random

X = random(2, 3, 6, 7)


@table(
    case("Affine", X, alpha=0.5, beta=-2.0, opset=7),
    case("Scale", X, scale=-1.5, opset=7),
    case("ScaledTanh", X, alpha=1.7, beta=0.6, opset=7),
    case("ParametricSoftplus", X, alpha=0.2, beta=5.0, opset=7),
    case("ImageScaler", X, scale=0.25, bias=[1.0, -2.0, 3.0], opset=7),
    case("Crop", X, border=[1, 2, 3, 0], opset=7),
    case("Crop", X, border=[2, 1, 0, 0], scale=[3, 4], opset=7),
    case("DynamicSlice", X, ints(1, -3), ints(4, 99), ints(2, 3), opset=9),
)
def test_retired_operators(op, inputs, options):
    check_case(op, inputs, options)


@table(
    case("Crop", X, border=[4, 0, 4, 0], opset=7),
    case("Crop", X, border=[0, 4, 0, 0], scale=[3, 4], opset=7),
    case("Crop", X, border=[0, 0, -1, 0], opset=7),
    case("ImageScaler", X, bias=[1.0, 2.0], opset=7),
)
def test_what_does_not_fit_is_refused(op, inputs, options):
    check_refused(strida.StridaError, op, inputs, options)
