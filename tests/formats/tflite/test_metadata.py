"""What a file says about itself and its quantised ends, and that converting keeps it."""

import io
import json
import zipfile

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import strida
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, scaled, table

EXPECTED = {
    "name": "Pets",
    "description": "Tells them apart",
    "version": "v1",
    "author": "Zoë",
    "license": "MIT",
    "labels": "cat\n\nchien d'arrêt",
    "mean": "[123.675, 116.28, 103.53]",
    "std": "[127.5]",
}


def packed(builder, value):
    """A table is a dict by slot, in which a whole number is a byte."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [packed(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {slot: packed(builder, field) for slot, field in value.items() if not isinstance(field, int)}
    builder.StartObject(max(value, default=0) + 1)
    for slot, field in value.items():
        add = builder.PrependUOffsetTRelativeSlot if slot in offsets else builder.PrependUint8Slot
        add(slot, offsets.get(slot, field), 0)
    return builder.EndObject()


def description():
    def normalized(content, mean):
        return {3: {0: content, 1: {}}, 4: [{0: 1, 1: {0: np.float32(mean), 1: np.float32([127.5])}}]}

    inputs = [normalized(1, [9]), normalized(2, json.loads(EXPECTED["mean"]))]  # features, and then the picture
    files = [{0: "readme.txt", 2: 1}, {0: "labels.txt", 2: 2}, {0: "labels_de.txt", 2: 2, 3: "de"}]
    texts = dict(zip((0, 1, 2, 4, 5), EXPECTED.values(), strict=False))
    builder = flatbuffers.Builder()
    builder.Finish(packed(builder, texts | {3: [{2: inputs, 3: [{0: "boxes"}, {6: files}]}]}), b"M001")
    return bytes(builder.Output())


def described_model(flatbuffer):
    model = ModelBuilder()
    main, steps = model.main, {"dtype": "uint8", "quantization": scaled(0.1, 128)}
    x = main.apply("TRANSPOSE", [main.input((2, 3), **steps), main.constant([1, 0])], None, (3, 2), **steps)
    main.returns(main.apply("QUANTIZE", [x], None, (3, 2), "int8", quantization=scaled(0.3, -5)))
    model.table.buffers.append(table("Buffer", data=np.frombuffer(flatbuffer, np.uint8)))
    model.table.metadata = [table("Metadata", name="TFLITE_METADATA", buffer=len(model.table.buffers) - 1)]
    file = io.BytesIO(model.to_bytes())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("readme.txt", "hello")
        archive.writestr("labels_de.txt", "Katze\n\nHund")
        archive.writestr("labels.txt", "\ufeffcat\r\n\r\nchien d'arrêt\r\n")
    return file.getvalue()


def steps_of(graph):
    return [(info.scale, info.zero_point) for info in graph.inputs + graph.outputs]


def test_metadata_and_quantization_are_read_and_survive_converting(tmp_path):
    data = described_model(description())
    strida.load(data).save(tmp_path / "model.onnx")
    interpreter = Interpreter(model_content=data)
    details = interpreter.get_input_details() + interpreter.get_output_details()
    for graph in map(oracles.read, (data, tmp_path / "model.onnx")):
        assert graph.metadata == EXPECTED
        assert steps_of(graph) == [detail["quantization"] for detail in details]


def test_damaged_metadata_does_not_stop_a_model():
    whole, rng = description(), np.random.default_rng(0)
    for position in range(0, len(whole), 7):
        for damaged in (whole[:position], whole[:position] + rng.bytes(1) + whole[position + 1 :]):
            assert oracles.read(described_model(damaged)).metadata.keys() <= EXPECTED.keys()
    without_zip = oracles.read(described_model(whole)[:-30]).metadata
    assert without_zip == {key: text for key, text in EXPECTED.items() if key != "labels"}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("r = DequantizeLinear(x, half, three) y = QuantizeLinear(r, two)", [(0.5, 3), (2, 0)]),
        ("r = DequantizeLinear(x, each) y = QuantizeLinear(r, two, three)", [(None, None), (2, 3)]),
        (
            "a = DequantizeLinear(x, half) b = DequantizeLinear(x, two) y = QuantizeLinear(a, b)",
            [(None, None), (None, None)],
        ),
    ],
)
def test_onnx_ends_take_the_scale_of_the_conversion_beside_them(body, expected):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> g (uint8[1, 2] x) => (uint8[1, 2] y) '
        f"<float half = {{0.5}}, float two = {{2}}, float[2] each = {{1, 2}}, uint8 three = {{3}}> {{ {body} }}"
    )
    assert steps_of(oracles.read(model.SerializeToString())) == expected


def test_scales_come_back_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")
    data = described_model(description())
    first = steps_of(strida.load(data))
    assert any(tmp_path.iterdir())
    assert steps_of(strida.load(data)) == first == [(np.float32(0.1), 128), (np.float32(0.3), -5)]
