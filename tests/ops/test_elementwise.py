import numpy as np
import pytest

from strida import ModelError
from tests.ops.tables import answers, case, check_case, check_refused, floats, ints, table
from tests.support import random

X = random(3, 1, 5) * 3
WHOLE = np.int32([7, -7, 7, -7, 0, 6])
DIVISORS = np.int32([2, 2, -2, -2, 5, -3])
ACTIVATIONS = ["Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish", "Gelu", "HardSwish", "Sigmoid", "Tanh", "Erf"]


@table(
    *(case(op, floats(-80, -9, -1e-3, 0, 0.7, 9, 80)) for op in ACTIVATIONS),
    *(case(op, X, random(4, 1)) for op in ("Sub", "Div", "Max", "Mean", "GreaterOrEqual")),
    *(case(op, WHOLE, DIVISORS) for op in ("Div", "Mod", "BitwiseXor")),
    *(case("Pow", np.abs(X), np.float32(exponent)) for exponent in (3, 0.5, -0.5, 1.7)),
    case("Pow", WHOLE, np.int64(5)),
    case("Mod", X, floats(-1.5), fmod=1),
    case("Add", random(0, 3), random(1, 3)),
    case("Mul", ints(2**40 + 1), ints(3)),
    case("Round", floats(-2.5, -0.5, 0.5, 1.5, 2.5)),
    case("Sign", WHOLE),
    case("Clip", X, None, np.float32(0.5)),
    case("Clip", X, min=-1.0, opset=10),
    case("PRelu", X, random(3, 1, 1)),
    case("Where", X > 0, random(4, 1), np.float32(2)),
    case("BitShift", np.uint8([1, 200]), np.uint8([7, 1]), direction="LEFT"),
    case("Gelu", X, approximate="tanh"),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_gives_zero(op):
    for (y,) in answers(op, WHOLE, np.int32(0)):
        assert not y.any()


@table(case("Add", X, random(4)), case("Add", X, ints(1)))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
