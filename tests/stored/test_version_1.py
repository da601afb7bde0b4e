"""Files that `save` and `quantize` wrote in the first release. They are never to be written again."""

from pathlib import Path

import numpy as np
import pytest

import strida
from tests.support import DEVICES, assert_same, onnxruntime_answers, random

FOLDER = Path(__file__).with_name("version_1")


@pytest.mark.parametrize("device", DEVICES)
def test_state_and_control_flow(device):
    """It adds rows to a total, doubles that until it reaches 100, and negates every other result. It has run once."""
    model = strida.load(FOLDER / "state.onnx", device=device)
    assert (model.state["total"].tolist(), model.state["runs"]) == ([1, 2, 3], 1)
    assert model(np.ones((2, 3), "float32")).tolist() == [-96, -128, -160]
    assert model(np.ones((1, 3), "float32")).tolist() == [128, 160, 192]
    assert strida.load(model.to_bytes()).state["runs"] == 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["weights_8", "weights_4", "calibrated"])
def test_quantised_layers(name, device):
    path, feeds = FOLDER / f"{name}.onnx", {"x": random(5, 64).clip(-1, 1)}
    (want,) = onnxruntime_answers(path.read_bytes(), feeds)
    step = want.max() / 100 if name == "calibrated" else 1e-4  # a sum may round to the next code
    assert_same(strida.load(path, device=device)(**feeds), want, atol=step)
