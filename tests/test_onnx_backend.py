import numpy as np
import onnx
import pytest

import strida
from strida import onnx_backend
from tests.support import assert_same, parse, random

MODEL = onnx.load_from_string(parse("g (float[3] a, float[3] b) => (float[3] y) { y = Sub(a, b) }"))
A, B = random(3), random(3, seed=1)


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_outputs_come_by_position_and_by_name(inputs):
    outputs = onnx_backend.run_model(MODEL, inputs, threads=1)
    assert_same(outputs[0], A - B)
    assert_same(outputs["y"], A - B)


def test_a_node_may_omit_an_input():
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert_same(onnx_backend.run_node(node, [A, np.float32(0)])[0], np.minimum(A, 0))


def test_refusals():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:1")
    with pytest.raises(strida.DeviceError, match="CUDA"):
        onnx_backend.prepare(MODEL, "CUDA:1")
    with pytest.raises(strida.InputError, match="got 3"):
        onnx_backend.prepare(MODEL).run([A, B, A])
