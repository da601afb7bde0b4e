import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import strida
from strida.runtime import cache
from strida.runtime.model import session_of
from tests.support import assert_same, parse, random

X = random(5, 32)
GRAPH = "g (float[n, 32] x) => (float[n, 40] y) { p = MatMul(x, w) y = Relu(p) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")
    return tmp_path / "cache"


def save(path, seed=0, **options):
    weights = random(32, 40, seed=seed)
    onnx.save(onnx.load_from_string(parse(GRAPH, w=weights)), path, **options)
    return np.maximum(X @ weights, 0)


def from_cache(model):
    """Whether the model has run without reading its graph."""
    return not session_of(model).compiled.is_read


def start_process(path):
    code = f"""
import sys, numpy as np, strida
model = strida.load({str(path)!r})
total = model(np.ones((3, 32), "float32")).sum()
heavy = sys.modules.keys() & ("onnx", "ml_dtypes", "google.protobuf", "strida.ops", "strida.passes")
print(total, model.last_run.kernels_compiled, len(heavy))"""
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


def test_a_new_process_compiles_nothing_and_imports_no_compiler(tmp_path):
    save(tmp_path / "m.onnx")
    racing = [start_process(tmp_path / "m.onnx") for _ in range(2)]
    cold = [process.communicate()[0].split() for process in racing]
    warm = start_process(tmp_path / "m.onnx").communicate()[0].split()
    assert max(int(kernels) for _, kernels, _ in cold) > 0
    assert warm == [cold[0][0], "0", "0"]
    assert cold[0][0] == cold[1][0]


def test_a_warm_model_still_takes_new_shapes_and_saves(tmp_path):
    want = save(tmp_path / "m.onnx")
    strida.load(tmp_path / "m.onnx")(X)
    model = strida.load(tmp_path / "m.onnx")
    assert_same(model(X[:3]), want[:3])
    assert from_cache(model)
    assert_same(model(X[:1]), want[:1])
    assert_same(strida.load(model.to_bytes())(X), want)


@pytest.mark.parametrize("external", [False, True])
def test_the_key_follows_the_weights(tmp_path, external):
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0} if external else {}
    for seed in (0, 1, 0):
        (tmp_path / "w.bin").unlink(missing_ok=True)
        want = save(tmp_path / "m.onnx", seed, **options)
        assert_same(strida.load(tmp_path / "m.onnx")(X), want)


def test_the_key_follows_the_options(tmp_path):
    want = save(tmp_path / "m.onnx")
    strida.load(tmp_path / "m.onnx")(X)
    inner = strida.load(tmp_path / "m.onnx", outputs=["p"])(X)
    assert inner.min() < 0
    assert_same(np.maximum(inner, 0), want)


def test_a_loaded_model_outlives_its_file(tmp_path):
    want = save(tmp_path / "m.onnx")
    strida.load(tmp_path / "m.onnx")(X)
    model = strida.load(tmp_path / "m.onnx")
    save(tmp_path / "m.onnx", seed=1)
    assert_same(model(X[:1]), want[:1])


def flip(data):
    return bytes(byte ^ (index % 97 == 5) for index, byte in enumerate(data))


@pytest.mark.parametrize("damage", [flip, lambda data: data[: len(data) // 2], lambda data: b"", None])
@pytest.mark.parametrize("pattern", ["*/interface", "*/*.plan", "*/*.blocks"])
def test_a_damaged_entry_is_rebuilt(tmp_path, folder, pattern, damage):
    want = save(tmp_path / "m.onnx")
    strida.load(tmp_path / "m.onnx")(X)
    (path,) = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_same(strida.load(tmp_path / "m.onnx")(X), want)
    mended = strida.load(tmp_path / "m.onnx")
    assert_same(mended(X), want)
    assert from_cache(mended)


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path, monkeypatch):
    want = save(tmp_path / "m.onnx")
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path / "m.onnx" / "below-a-file"))
    assert_same(strida.load(tmp_path / "m.onnx")(X), want)


def test_the_oldest_entries_go_first_and_other_files_stay(tmp_path, folder, monkeypatch):
    save(tmp_path / "m.onnx")
    strida.load(tmp_path / "m.onnx")(X)
    (oldest,) = folder.iterdir()
    os.utime(oldest, (0, 0))
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setenv("STRIDA_CACHE_LIMIT", str(limit := cache.usage()[1] * 5 // 2))
    for seed in (1, 2):
        save(tmp_path / "m.onnx", seed)
        strida.load(tmp_path / "m.onnx")(X)
    entries, size = cache.usage()
    assert (entries, size <= limit, oldest.exists()) == (2, True, False)
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_every_plan_of_a_model_with_data_dependent_sizes_is_kept():
    data = parse("g (float[n] x) => (float[k] y) { z = NonZero(x) f = Cast<to=1>(z) y = ReduceSum(f, a) }", a=[0])
    x = np.float32([0, 3, 0, 1, 2])
    strida.load(data)(x)
    model = strida.load(data)
    session_of(model).compiled.backend.compile = None
    assert model(x).tolist() == [[1, 3, 4]]


def test_pages_that_change_places_count_as_damage(folder):
    data, x = parse("g (float[n,256] x) => (float[n,256] y) { y = MatMul(x, w) }", w=random(256, 256)), random(4, 256)
    want = strida.load(data)(x)
    (path,) = folder.glob("*/*.blocks")
    pages = np.frombuffer(path.read_bytes(), np.uint8).copy()
    pages[65536:73728] = np.roll(pages[65536:73728], 4096)
    path.unlink()
    path.write_bytes(pages)
    assert_same(strida.load(data)(x), want, 0, 0)


def test_weights_overwritten_after_loading_do_not_reach_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("strida.formats.files._LARGEST_READ", 0)
    for name in ("live", "pristine"):
        (tmp_path / name).mkdir()
        want = save(tmp_path / name / "m.onnx", save_as_external_data=True, location="w.bin")
    live = strida.load(tmp_path / "live/m.onnx")
    with (tmp_path / "live/w.bin").open("r+b") as file:
        file.write(random(32, 40, seed=1).tobytes())
    with pytest.raises(strida.StridaError, match="overwritten"):
        live(X)
    assert_same(strida.load(tmp_path / "pristine/m.onnx")(X), want)


def test_what_a_killed_writer_left_is_removed(tmp_path, folder):
    save(tmp_path / "m.onnx")
    model = strida.load(tmp_path / "m.onnx")
    (entry,) = (path.parent for path in folder.glob("*/interface"))
    for name in ("old.tmp", "new.tmp"):
        (entry / name).touch()
    os.utime(entry / "old.tmp", (0, 0))
    model(X)
    assert [path.name for path in entry.glob("*.tmp")] == ["new.tmp"]
