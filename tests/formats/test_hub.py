"""hf:// addresses, offline, on a cache that is laid out as huggingface_hub does it."""

import hashlib

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

import strida
from tests.support import assert_same, parse

OLD, NEW = "a" * 40, "b" * 40
X = np.zeros(64, np.float32)


@pytest.fixture
def cache(tmp_path, monkeypatch, symbolic_links):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def publish(cache, kind, commit, ref, addend):
    """A model that adds `addend`. Its weights are in the store that all repositories share."""
    repo = cache / f"{kind}--owner--repo"
    snapshot = repo / "snapshots" / commit / "onnx"
    for folder in snapshot, repo / "blobs", (repo / "refs" / ref).parent, cache / "blobs" / "5e":
        folder.mkdir(parents=True, exist_ok=True)
    (repo / "refs" / ref).write_text(commit)
    model = onnx.load_from_string(parse("g (float[64] x) => (float[64] y) { y = Add(x, w) }", w=X + addend))
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for file in list(snapshot.iterdir()):
        blob = file.replace(repo / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(f"../../../blobs/{blob.name}")
        if file.name == "weights":
            blob.replace(cache / "blobs" / "5e" / blob.name)
            blob.symlink_to(f"../../blobs/5e/{blob.name}")
    return snapshot


@pytest.mark.parametrize(
    ("repo", "addend"),
    [
        ("owner/repo", 2),
        ("models/owner/repo@main", 2),
        (f"owner/repo@{OLD}", 1),
        ("owner/repo@refs/pr/3", 1),
        ("owner/repo@refs%2Fpr%2F3", 1),
        ("datasets/owner/repo", 3),
        ("spaces/owner/repo@v1", 4),
    ],
)
def test_an_address_names_a_type_and_a_revision(cache, repo, addend):
    publish(cache, "models", OLD, "refs/pr/3", 1)
    publish(cache, "models", NEW, "main", 2)
    publish(cache, "datasets", NEW, "main", 3)
    publish(cache, "spaces", NEW, "v1", 4)
    assert_same(strida.load(f"hf://{repo}/onnx/model.onnx", device="reference")(X), X + addend)


@pytest.mark.parametrize("address", ["owner/repo", "owner/repo/", "owner/repo@/x.onnx", "datasets/owner/repo"])
def test_an_incomplete_address_is_explained(cache, address):
    with pytest.raises(strida.ModelError, match="is not of the form"):
        strida.load(f"hf://{address}")


@pytest.mark.parametrize("hop", ["snapshot", "blob"])
def test_a_snapshot_loads_by_path_unless_its_links_leave_the_store(cache, hop):
    snapshot = publish(cache, "models", NEW, "main", 2)
    assert_same(strida.load(snapshot / "model.onnx", device="reference")(X), X + 2)
    (cache / "other").write_bytes(X.tobytes())
    link = snapshot / "weights" if hop == "snapshot" else snapshot / (snapshot / "weights").readlink()
    link.unlink()
    link.symlink_to(cache / "other")
    with pytest.raises(strida.ModelError, match="outside its own folder"):
        strida.load(snapshot / "model.onnx", device="reference")
