"""`shapes=` and `metadata`: what a user can ask of a file besides running it as declared."""

import numpy as np
import onnx
import pytest

import strida
from strida import InputError
from tests.support import assert_same, parse, random

FIXED = parse("g (float[1,3] x) => (float[1,2] y) { y = MatMul(x, w) }", w=random(3, 2))


def test_shapes_open_a_size_that_the_file_fixes():
    model = strida.load(FIXED, shapes={"x": ["batch", 3]})
    assert model.inputs[0].shape == ("batch", 3)
    assert model.outputs[0].shape[0] != 1
    for batch in (5, 1, 0, 9):
        assert_same(model(random(batch, 3)), random(batch, 3) @ random(3, 2))
    assert strida.load(model.to_bytes()).inputs[0].shape == ("batch", 3)


def test_a_wrong_size_points_to_shapes():
    with pytest.raises(InputError, match=r"shapes=\{'x': \['size0', 3\]\}"):
        strida.load(FIXED)(random(5, 3))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"z": [1, 3]}, "takes 'x'"), ({"x": [3]}, "1 axes"), ({"x": [-1, 3]}, "sizes and names"), ([1], "maps inputs")],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(InputError, match=message):
        strida.load(FIXED, shapes=shapes)


def test_shapes_are_part_of_the_cache_key(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")
    strida.load(FIXED)(np.ones((1, 3)))
    assert strida.load(FIXED, shapes={"x": [4, 3]}).inputs[0].shape == (4, 3)
    assert strida.load(FIXED).inputs[0].shape == (1, 3)


def test_metadata_is_shown_and_saved():
    proto = onnx.load_from_string(FIXED)
    onnx.helper.set_model_props(proto, {"labels": "cat\ndog"})
    model = strida.load(proto.SerializeToString())
    assert model.metadata == strida.load(model.to_bytes()).metadata == {"labels": "cat\ndog"}


def test_a_file_without_signatures_says_so():
    model = strida.load(FIXED)
    assert model.signatures == []
    with pytest.raises(InputError, match="no signature 'train'; it has none"):
        model.signature("train")
