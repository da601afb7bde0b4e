import numpy as np
import pytest

from strida import InputError, ModelError
from tests.ops.tables import case, check_case, check_one_plan, check_refused, floats, ints, table
from tests.support import check, parse, random, single

X = random(4, 5, 3)
PLACES = random(3, 2, 2, dtype=np.int64) % 8 - 4
TUPLES = ints(0, 1, -1, 4, 0, 1).reshape(3, 2)


@table(
    *(case("Gather", X, index, axis=1) for index in (np.int64(-1), ints(4, 2, 0), ints(-1, 0, 1), ints(2, 2), ints())),
    case("Gather", X, ints(0, 1, 2, 1, 2, 3).reshape(2, 3).astype(np.int32)),
    case("Gather", X, PLACES, axis=-2),
    case("GatherElements", X, PLACES, axis=1),
    case("GatherND", X, TUPLES),
    case("GatherND", X, random(4, 2, 1, dtype=np.int64) % 5, batch_dims=1),
    case("GatherND", X, ints(1, 2, -1)),
    case("GatherND", X, np.zeros((0, 2), np.int64)),
    case("Scatter", random(2, 3), ints(2, 0).reshape(2, 1), random(2, 1), axis=1, opset=9),
    *(case("ScatterElements", X, PLACES, random(3, 2, 2), reduction=op) for op in ("add", "mul", "max", "min")),
    case("ScatterND", X, TUPLES, random(3, 3), reduction="add"),
    case("ScatterND", X, np.zeros((0, 1), np.int64), random(0, 5, 3)),
    case("TensorScatter", X, random(4, 2, 3), ints(0, 4, 7, 2), mode="circular", opset=24),
    case("OneHot", PLACES, np.int64(3), floats(-1, 2), axis=1),
    case("Trilu", X, np.int64(-1), upper=0),
    case("Trilu", random(1, 4)),
    case("EyeLike", random(3, 5), k=1, dtype=7),
    case("ReverseSequence", X, ints(5, 1, 3, 2), batch_axis=0, time_axis=1),
    case("NonZero", X > 0.5),
    case("NonZero", np.zeros((2, 3), np.float32)),
    case("NonZero", random(0, 3)),
    case("Compress", X, np.array([True, False, True]), axis=1),
    case("Compress", X, random(40) > 0),
    case("TopK", X.round(), ints(3), axis=1, outputs=2),
    case("TopK", X, ints(0), largest=0, outputs=2),
    case("TopK", X, k=2, outputs=2, opset=9),
    case("CumSum", X, np.int64(1), exclusive=1, reverse=1),
    case("CumSum", random(3, 1, dtype=np.int64), np.int32(-1), exclusive=1),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


def test_the_last_element_follows_an_open_size():
    check_one_plan("Gather", [random(3, 2), random(5, 2), random(8, 2)], np.int64(-1))


def test_the_number_of_matches_stays_open():
    model, _ = single("NonZero", X > 0)
    loaded = check(model, *({"in0": level < X} for level in (0, 9, X.max() - 1e-4, 1, -1, 0.5)))
    assert (loaded.last_run.host_steps, loaded.last_run.kernels_compiled) == (0, 0)


def test_a_range_of_positions_is_checked_against_its_table():
    text = """g (float[n] x) => (float[n, 5, 3] y) {
        count = Size(x)
        positions = Range(zero, count, one)
        y = Gather(table, positions)
    }"""
    model = check(parse(text, zero=np.int64(0), one=np.int64(1), table=X), *({"x": random(n)} for n in (2, 3, 4)))
    with pytest.raises(InputError):
        model.run({"x": random(5)})


@table(
    case("Gather", X, ints(4)),
    case("GatherElements", X, PLACES - 2),
    case("GatherND", X, ints(0, 5)),
    case("ScatterND", X, ints(4).reshape(1, 1), random(1, 5, 3)),
    case("TensorScatter", X, random(4, 2, 3), ints(0, 4, 0, 0), opset=24),
    case("ReverseSequence", X, ints(1, 2, 5, 1, 1)),
    case("ReverseSequence", X, ints(1, 2, -1, 1, 1)),
)
def test_indices_out_of_range_fail_the_run(op, inputs, options):
    check_refused(InputError, op, inputs, options)


@table(
    case("GatherElements", X, np.zeros((2, 6, 3), np.int64)),
    case("ScatterElements", X, PLACES, random(3, 2, 3)),
    case("ScatterND", X, TUPLES, random(3, 4)),
    case("TopK", X, ints(4), outputs=2),
)
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
