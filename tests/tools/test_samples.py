import numpy as np
import onnx
import pytest

import strida
from strida.tools import make_inputs
from tests.support import assert_same, parse


def model_taking(inputs, **metadata):
    proto = onnx.load_from_string(parse(f"g ({inputs}) => (float[1] y) {{ y = Identity(w) }}", w=np.float32([0])))
    onnx.helper.set_model_props(proto, {f"strida.{key}": value for key, value in metadata.items()})
    return strida.load(proto.SerializeToString(), device="reference")


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("n, 3, h, w", (1, 3, 224, 224)),
        ("n, h, w, 3", (1, 224, 224, 3)),
        ("n, c, h, w", (1, 3, 224, 224)),
        ("batch, length", (1, 128)),
        ("2, n, 64", (2, 1, 64)),
        ("batch, 3, past_length, 64", (1, 3, 0, 64)),
    ],
)
def test_usual_sizes(declared, shape):
    assert make_inputs(model_taking(f"float[{declared}] x"))["x"].shape == shape


def test_given_inputs_then_sizes_then_hints_settle_a_size():
    model = model_taking("float[a, b, c] x, float[a] z", size_hints='{"a": 9, "b": 9, "c": 9}')
    assert make_inputs(model, {"z": np.zeros(2)}, sizes={"a": 5, "b": 5})["x"].shape == (2, 5, 9)


def test_text_inputs_are_plausible_and_seeded():
    model = model_taking("int64[1, 4] ids, int64[1, 4] attention_mask, int64[1, 4] token_type_ids, int64[4] positions")
    made = make_inputs(model)
    assert made["attention_mask"].all() and not made["token_type_ids"].any()
    assert made["positions"].tolist() == [0, 1, 2, 3]
    assert_same(made["ids"], make_inputs(model)["ids"])
    assert (made["ids"] != make_inputs(model, seed=1)["ids"]).any()
