import onnxruntime
import pytest

import strida
from strida.formats.onnx import writer as onnx_writer
from tests.support import assert_same, parse, random

X = random(3, 64)


def scaling(seed):
    weights = random(64, 64, seed=seed)
    return strida.load(parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weights)), X @ weights


def test_weights_past_the_limit_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "INLINE_LIMIT", 1000)
    model, want = scaling(0)
    model.save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 1000
    assert_same(strida.load(tmp_path / "m.onnx")(X), want)
    assert_same(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X})[0], want)
    with pytest.raises(strida.LimitError, match="save"):
        model.to_bytes()


@pytest.mark.parametrize("limit", [1000, onnx_writer.INLINE_LIMIT])
def test_a_failed_save_leaves_the_old_model_whole(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(onnx_writer, "INLINE_LIMIT", limit)
    (old, want), (new, _) = scaling(0), scaling(1)
    old.save(tmp_path / "m.onnx")
    files = set(tmp_path.iterdir())

    def disk_full(path, data):
        path.open("wb").close()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", disk_full)
    with pytest.raises(strida.InputError, match="No space left"):
        new.save(tmp_path / "m.onnx")
    assert set(tmp_path.iterdir()) == files
    assert_same(strida.load(tmp_path / "m.onnx")(X), want)
