"""A format is recognised by its content, and what is not a model gets told apart."""

import gzip
import io
import pickle
import struct
import zipfile

import numpy as np
import pytest

import strida
from strida.formats.onnx import writer as onnx_writer
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder


def negation(circle):
    model = ModelBuilder(circle)
    model.main.returns(model.main.apply("NEG", [model.main.input((1,))], shape=(1,)))
    return model.to_bytes()


def torch_archive():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("checkpoint/data.pkl", pickle.dumps({}))
    return stream.getvalue()


MODELS = {
    "tflite": negation(circle=False),
    "circle": negation(circle=True),
    "onnx": onnx_writer.to_bytes(oracles.read(negation(circle=False))),
}
OTHERS = {
    "empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML": b"\n\n<!DOCTYPE html>\n<html></html>",
    "PyTorch checkpoint or": torch_archive(),
    "pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    "safetensors": struct.pack("<Q", 19) + b'{"__metadata__":{}}',
    "GGUF": b"GGUF\x03\0\0\0",
    "Keras": b"\x89HDF\r\n\x1a\n",
    "archive": gzip.compress(MODELS["onnx"]),
    "JSON": b'{"error": "Entry not found"}',
    "truncated": MODELS["tflite"][:40],
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ["model", "model.onnx", "model.tflite"])
def test_the_name_does_not_matter(kind, name, tmp_path):
    (tmp_path / name).write_bytes(MODELS[kind])
    assert strida.load(tmp_path / name)(np.float32([2])) == -2


@pytest.mark.parametrize("message", OTHERS)
def test_other_files_are_named_for_what_they_are(message):
    with pytest.raises(strida.ModelError, match=message):
        strida.load(OTHERS[message])
