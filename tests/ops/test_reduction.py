import numpy as np

from strida import ModelError
from tests.ops.tables import answers, case, check_case, check_one_plan, check_refused, floats, ints, table
from tests.support import assert_same, random

X = random(3, 4, 5)
NAMES = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSumExp"]


@table(
    *(case(f"Reduce{name}", X, ints(0, -1), keepdims=0) for name in NAMES),
    *(case(f"Reduce{name}", random(3, 4, dtype=np.int32), axes=[1], opset=11) for name in ("Sum", "Max", "Mean", "L2")),
    *(case(f"Reduce{name}", random(2, 0), ints(1)) for name in ("Sum", "Prod", "Max")),
    case("ReduceLogSum", np.abs(X)),
    case("ReduceLogSumExp", X * 200, ints(1)),
    case("ReduceSum", X, ints(), noop_with_empty_axes=1),
    case("ArgMax", X.round(), axis=1, select_last_index=1),
    case("ArgMin", X.round(), axis=-1, keepdims=0),
    *(case(op, X * 30, axis=1, opset=opset) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)),
    case("Softmax", floats(-np.inf, 1, 2)),
    case("LogSoftmax", floats(2, 1, 2)),
    case("Softmax", random(0, 3)),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


def test_a_probability_close_to_one_keeps_its_digits():
    for (y,) in answers("LogSoftmax", floats(0, -20)):
        assert_same(y, floats(-np.exp(-20), -20), atol=0)


def test_the_reduced_size_stays_open():
    check_one_plan("ReduceMean", [random(2, size) for size in (3, 5, 40)], ints(1))


@table(case("ReduceSum", X, ints(3)), case("ArgMax", random(2, 0), axis=1))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
