"""Packages of Circle models, as folders and as zip archives."""

import io
import json
import zipfile

import numpy as np
import pytest
from onert import infer

import strida
from strida.formats import nnpackage
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder

X = np.float32([1, -2, 3])


def one_operator(name):
    model = ModelBuilder(circle=True)
    model.main.returns(model.main.apply(name, [model.main.input((3,), name="x")], shape=(3,), name="y"))
    return model.to_bytes()


def package(models=("a.circle",), **more):
    versions = {"major-version": "1", "minor-version": "3", "patch-version": "0"}
    manifest = versions | {"models": models, "model-types": ["circle"] * len(models)} | more
    members = {"a.circle": one_operator("NEG"), "b.circle": one_operator("EXP")}
    return members | {"metadata/MANIFEST": json.dumps(manifest).encode()}


def chain(source="0:0:0", target="1:0:0", fed=("0:0:0",)):
    ports = {"pkg-inputs": fed, "pkg-outputs": ["1:0:0"], "model-connect": [{"from": source, "to": [target]}]}
    return package(["a.circle", "b.circle"], **ports)


def as_folder(members, tmp_path):
    for name, data in members.items():
        (tmp_path / "package" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "package" / name).write_bytes(data)
    return tmp_path / "package"


def as_zip(members, tmp_path, root=""):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(root + name, data)
    return stream.getvalue()


def as_zipped_folder(members, tmp_path):
    return as_zip(members, tmp_path, "package/")


every_form = pytest.mark.parametrize("form", [as_folder, as_zip, as_zipped_folder])


@every_form
def test_one_model(form, tmp_path):
    session = infer.session(str(as_folder(package(), tmp_path)), "cpu")
    oracles.check(form(package(), tmp_path), [[X]], [list(map(np.array, session.infer([X])))])


@every_form
def test_connected_models(form, tmp_path):
    # onert's Python binding crashes on such a package, so it runs the models in turn.
    expected = oracles.onert(one_operator("EXP"), oracles.onert(one_operator("NEG"), [[X]]))
    oracles.check(form(chain(), tmp_path), [[X]], expected)


@every_form
@pytest.mark.parametrize(
    ("members", "message"),
    [
        (package(["../a.circle"]), "outside"),
        (package(["/a.circle"]), "outside"),
        (package(["c.circle"]), "missing"),
        (package([]), '"models"'),
        (package() | {"metadata/MANIFEST": b"{"}, "not valid JSON"),
        ({"a.circle": one_operator("NEG")}, "without metadata/MANIFEST"),
        (chain(source="1:0:0"), "cycle"),
        (chain(source="0:0:1"), "none of its models"),
        (chain(fed=[]), "nothing to input 0 of model 0"),
    ],
)
def test_invalid_packages(form, members, message, tmp_path):
    (tmp_path / "a.circle").write_bytes(one_operator("NEG"))
    with pytest.raises(strida.ModelError, match=message):
        strida.load(form(members, tmp_path))


def test_a_link_cannot_leave_the_package(tmp_path, symbolic_links):
    folder = as_folder(package(["link.circle"]), tmp_path)
    (tmp_path / "outside.circle").write_bytes(one_operator("NEG"))
    (folder / "link.circle").symlink_to(tmp_path / "outside.circle")
    with pytest.raises(strida.ModelError, match="outside"):
        strida.load(folder)


def test_a_manifest_cannot_multiply_a_model_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(nnpackage, "MAX_NODES", 100)
    with pytest.raises(strida.LimitError, match="nodes in all"):
        strida.load(as_zip(package(["a.circle"] * 101, **{"pkg-outputs": ["0:0:0"]}), tmp_path))


def test_a_member_cannot_unpack_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(nnpackage, "MAX_UNPACKED", 1000)
    with pytest.raises(strida.LimitError, match="unpack the package"):
        strida.load(as_zip(package() | {"a.circle": bytes(1001)}, tmp_path))


def test_a_truncated_archive(tmp_path):
    with pytest.raises(strida.ModelError, match="truncated"):
        strida.load(as_zip(package(), tmp_path)[:-40])


@pytest.mark.parametrize(("members", "expected"), [(package(), np.negative), (chain(), lambda x: np.exp(-x))])
def test_sizes_can_be_opened(members, expected, tmp_path):
    model, x = strida.load(as_zip(members, tmp_path), shapes={"x": ["length"]}), np.tile(X, 2)
    assert isinstance(model.outputs[0].shape[0], str)
    np.testing.assert_allclose(model(x), expected(x), rtol=1e-6)
