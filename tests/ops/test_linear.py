import numpy as np

from strida import ModelError
from tests.ops.tables import answers, case, check_case, check_one_plan, check_refused, floats, ints, table
from tests.support import random


@table(
    case("MatMul", random(2, 1, 3, 4), random(5, 4, 2)),
    case("MatMul", random(4), random(3, 4, 2)),
    case("MatMul", random(3, 4, dtype=np.int64), random(4, dtype=np.int64)),
    case("MatMul", random(3, 0), random(0, 2)),
    case("Gemm", random(4, 3), random(5, 4), random(3, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", random(1, 3), random(3, 5), random(5), opset=7),
    case("Det", random(2, 3, 6, 6)),
    case("Det", np.eye(4, dtype=np.float32)[[1, 2, 3, 0]]),
    case("Det", floats(0, 1, 2, 0, 3, 4, 0, 5, 6).reshape(3, 3)),
    case("Det", random(3, 1, 1)),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


def test_integer_products_take_fractional_factors():
    for (y,) in answers("Gemm", ints(2, 4).reshape(1, 2), ints(3, 5).reshape(2, 1), ints(8), alpha=0.5, beta=0.25):
        assert y.tolist() == [[15]]


def test_determinants_of_any_size_share_a_plan():
    check_one_plan("Det", [random(size, size) for size in (3, 4, 7)])


@table(case("MatMul", random(2, 3), random(4, 2)), case("Det", random(2, 3)))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
