"""ONNX files as hubs and exporters lay them out: external weights and local functions."""

import numpy as np
import onnx
import pytest

import strida
from tests.support import assert_same, check, parse, random

X, W = random(2, 16), random(16, 8)


def save_with_weights_file(folder, location="model.onnx_data"):
    """The weights really lie in `model.onnx_data`; `location` is what the model claims."""
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx.load_from_string(parse("g (float[n, 16] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=W))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_hub_cache_links_both_files_to_blobs(tmp_path, symbolic_links):
    save_with_weights_file(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1f0a"), ("model.onnx_data", "9c2e")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_same(strida.load(snapshot / "model.onnx")(X), X @ W)


def test_missing_and_short_weights_are_explained(tmp_path):
    path = save_with_weights_file(tmp_path)
    with pytest.raises(strida.ModelError, match="load it by its path"):
        strida.load(path.read_bytes())
    (tmp_path / "model.onnx_data").write_bytes(W.tobytes()[:-4])
    with pytest.raises(strida.ModelError, match='"w" does not hold'):
        strida.load(path)
    (tmp_path / "model.onnx_data").unlink()
    with pytest.raises(strida.ModelError, match=r'"model\.onnx_data", which is missing'):
        strida.load(path)


@pytest.mark.parametrize("location", ["../other.bin", "..\\other.bin", "{folder}/other.bin", "link.bin"])
def test_weights_cannot_lie_outside_the_models_folder(tmp_path, location, symbolic_links):
    (tmp_path / "other.bin").write_bytes(W.tobytes())
    path = save_with_weights_file(tmp_path / "model", location.format(folder=tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(strida.ModelError, match="outside its own folder"):
        strida.load(path)


def test_nested_local_functions_with_attributes():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "mine": 1]>
        g (float[n, 16] x) => (float[n, 16] y) { a = mine.Twice<slope=0.5>(x) y = mine.Leak<slope=3.0>(a) }

        <domain: "mine", opset_import: ["": 21]>
        Leak <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }

        <domain: "mine", opset_import: ["": 21, "mine": 1]>
        Twice <slope> (x) => (y) {
            once = mine.Leak<slope: float = @slope>(x)
            y = mine.Leak<slope: float = @slope>(once)
        }
    """)
    assert_same(check(model.SerializeToString(), {"x": X})(X), np.where(X < 0, X * 0.75, X))


def test_local_functions_keep_their_own_opsets():
    """Softmax flattens the later axes before opset 13, and the axes of ReduceMax are an attribute before 18."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "mine": 1]>
        g (float[2, 4, 4] x) => (float[2, 4] y) { a = Softmax<axis = 1>(x) y = mine.Outer(a) }

        <domain: "mine", opset_import: ["": 11]>
        Inner (x) => (y) { y = Softmax<axis = 1>(x) }

        <domain: "mine", opset_import: ["": 16, "mine": 1]>
        Outer (x) => (y) { negative = Neg(x) a = mine.Inner(negative) y = ReduceMax<axes = [2], keepdims = 0>(a) }
    """)
    x = X.reshape(2, 4, 4)
    powers = np.exp(-np.exp(x) / np.exp(x).sum(1, keepdims=True))
    want, loaded = (powers / powers.sum((1, 2), keepdims=True)).max(2), strida.load(model)
    assert_same(loaded(x), want)
    assert_same(check(loaded.to_bytes(), {"x": x})(x), want)


def test_a_local_function_falls_back_on_its_default_attribute():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "mine": 1]>
        g (float[n, 16] x) => (float[n, 16] y) { y = mine.Leak(x) }

        <domain: "mine", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    """)
    assert_same(check(model.SerializeToString(), {"x": X})(X), np.where(X < 0, X * 0.25, X))


def test_an_omitted_attribute_that_is_handed_on_is_refused():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "mine": 1]>
        g (float[n, 16] x) => (float[n, 16] y) { y = mine.Outer(x) }

        <domain: "mine", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }

        <domain: "mine", opset_import: ["mine": 1]>
        Outer <tilt> (x) => (y) { y = mine.Leak<slope: float = @tilt>(x) }
    """)
    with pytest.raises(strida.UnsupportedError, match="tilt"):
        strida.load(model.SerializeToString())


def test_a_model_proto_is_loaded_as_it_is_at_that_moment():
    proto = onnx.load_from_string(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    model = strida.load(proto, shapes={"x": ["n"]})
    proto.graph.node[0].op_type = "Abs"
    assert model([1, -2, 3]).tolist() == [-1, 2, -3]
    assert strida.load(proto)([1, -2]).tolist() == [1, 2]
    with pytest.raises(strida.InputError, match="not a GraphProto"):
        strida.load(proto.graph)
