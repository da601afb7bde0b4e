"""Building, state, names, and models called on expressions."""

import numpy as np
import onnx
import pytest

import strida
from strida import expr as E
from tests.expr_support import check_built
from tests.support import DEVICES, onnxruntime_answers, parse, random, single


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("updated", [False, True])
def test_a_parameter_that_the_graph_updates(device, packed, saved, updated):
    def through(tensor, layout):
        return E.convert(tensor, layout) if packed else tensor

    x, y = E.input("x", ("batch", 10, 1, 1)), E.parameter(np.ones((1, 10, 1, 1), "float32"), name="y")
    loss = through(through(x, "NC4HW4") * through(y, "NC4HW4"), "NCHW").mean().named("l")
    updates = {y: through(through(y, "NC4HW4") + loss, "NCHW")} if updated else {}
    if saved:
        data = strida.build({"twice": loss * 2}, updates, device=device).to_bytes()
        onnx.checker.check_model(data, full_check=True)
        model = strida.load(data, outputs=["l"], device=device)
    else:
        model = strida.build({"twice": loss * 2}, updates=updates, outputs=["l"], device=device)
    losses = [model(np.full((batch, 10, 1, 1), 0.5, "float32")) for batch in range(1, 11)]
    np.testing.assert_allclose(losses, [0.5 * 1.5**k if updated else 0.5 for k in range(10)], 1e-5)
    assert losses[-1] == pytest.approx(19.2217 if updated else 0.5, abs=1e-4)
    assert list(model.state) == ["y"] * updated


@pytest.mark.parametrize("device", DEVICES)
def test_updates_happen_together_and_are_saved(device):
    a, b = E.parameter(0, "a"), E.parameter(1).named("b")
    model = strida.build({"a": a}, {a: b, b: a + b}, device=device)
    assert [model() for _ in range(5)] == [0, 1, 1, 2, 3]
    assert onnxruntime_answers(model.to_bytes(), {}) == [5, 8, 13]
    again = strida.load(model.to_bytes(), device=device)
    assert [again(), again()] == [5, 8]


def test_inputs_and_outputs_keep_their_order():
    late, early = E.input("late", (None,)), E.input("early", ("n", 1), "int32")
    E.input("unused", ())
    total = early + late
    a, b = random(3), random(2, 1, dtype=np.int32)
    want = b.astype("float32") + a
    outputs = {"z": total, "again": total, "late": late, "copy": early, "fixed": E.const(1)}
    model = check_built(outputs, ({"late": a, "early": b}, [want, want, a, b, 1]))
    assert [(info.name, info.shape) for info in model.inputs] == [("late", ("late_0",)), ("early", ("n", 1))]
    assert (model.outputs[0].name, model.outputs[0].shape) == ("z", ("n", "late_0"))


def test_every_name_can_be_fetched():
    x = E.input("x", ())
    y = (x + 1).named("Mul").named("other") * 2
    data = strida.build({"y": y}, device="reference").to_bytes()
    assert strida.load(data, outputs=["other", "Mul", "y"], device="reference")(1) == (2, 2, 4)


def test_numpy():
    array = random(2, 3)
    weight = E.parameter(array)
    want, array[:] = array.T @ array, 0
    np.testing.assert_allclose((weight.T @ weight).numpy(), want, 1e-5)
    weight.numpy()[:] = 0
    assert np.asarray(weight).all()
    with pytest.raises(strida.InputError, match="depends on the input 'x'"):
        (E.input("x", ()) + weight).numpy()


def test_deep_chains():
    y = E.input("x", (2,), "int64")
    for _ in range(5_000):
        y = y + 1
    assert strida.build({"y": y}, device="reference")([1, 2]).tolist() == [5_001, 5_002]


def test_mistakes():
    x, w = E.input("x", (2,)), E.parameter([1, 2], "w")
    for outputs, updates, message in [
        ({"y": x + E.input("x", (2,))}, {}, "'x' is used twice"),
        ({"x": x + 1}, {}, "'x' is used twice"),
        (x, {}, "takes a dict"),
        ({}, {}, "at least one"),
        ({"y": x}, {x: x + 1}, "expr.parameter"),
        ({"y": x}, {w: x}, "keeps its type and shape"),
        ({"y": x}, {w: w[:1]}, "keeps its type and shape"),
    ]:
        with pytest.raises(strida.StridaError, match=message):
            strida.build(outputs, updates)


OLD = """g (float[n, 2, 3] x, float[3] shift) => (float[n, 1, 2, 3] y, float[n] top) {
    moved = Add (x, shift)
    scaled = Mul (moved, w)
    bounded = Clip <min = -1.0, max = 1.0> (scaled)
    shares = Softmax (bounded)
    y = Unsqueeze <axes = [1]> (shares)
    top = ReduceMax <axes = [1, 2], keepdims = 0> (shares)
}"""


def test_a_model_of_an_old_opset_is_called_twice():
    data, shift, array = parse(OLD, opset=9, w=random(2, 3)), random(3), random(4, 2, 3)
    old, x = strida.load(data, device="reference"), E.input("x", ("batch", 2, 3))
    once, _ = old(x * 2, shift)
    assert once.shape == ("batch", 1, 2, 3)
    y, top = old(shift=shift, x=once.squeeze(1))
    between = onnxruntime_answers(data, {"x": array * 2, "shift": shift})[0]
    wanted = onnxruntime_answers(data, {"x": between[:, 0], "shift": shift})
    model = check_built({"y": y, "top": top}, ({"x": array}, wanted))
    assert model.last_run.host_steps == 0
    assert model.to_bytes().count(random(2, 3).tobytes()) == 1
    with pytest.raises(strida.InputError, match="expected float32"):
        old(x[0], shift)
    with pytest.raises(strida.InputError, match="shift"):
        old(x)


@pytest.mark.parametrize(
    ("op", "opset", "weights", "attributes"),
    [
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"}),
        ("Upsample", 9, [np.float32([1, 1, 1.5, 3])], {}),
        ("Resize", 10, [np.float32([1, 1, 2, 3])], {"mode": "linear"}),
        ("Resize", 10, [np.float32([1, 1, 1.5, 3])], {}),
        ("Resize", 10, [np.float32([1, 1, 0.7, 0.6])], {}),
        ("Resize", 11, [np.float32([]), np.float32([1, 1, 2, 3])], {}),
        ("Hardmax", 11, [], {}),
        ("LogSoftmax", 11, [], {"axis": -2}),
        ("Softmax", 12, [], {"axis": 3}),
        ("Pad", 9, [], {"pads": [0, 0, 1, 2] * 2, "value": 3.0}),
        ("Slice", 9, [], {"starts": [1], "ends": [3], "axes": [2]}),
        ("Dropout", 7, [], {}),
        ("Split", 13, [], {}),
        ("BatchNormalization", 7, [np.float32([1, 2])] * 4, {"spatial": 1}),
        ("Relu", 24, [], {}),
    ],
)
def test_saving_converts_between_opsets(op, opset, weights, attributes):
    array = random(1, 2, 4, 5)
    data, _ = single(op, array, *weights, constants=range(1, len(weights) + 1), opset=opset, **attributes)
    y = strida.load(data, device="reference")(-E.input("x", array.shape))
    check_built({"y": y}, ({"x": array}, onnxruntime_answers(data, {"in0": -array})))


def test_a_model_with_host_steps_has_its_declared_shapes():
    distinct = strida.load(parse("g (int64[n] x) => (int64[m] y) { y = Unique (x) }"), device="reference")
    x = E.input("x", ("n",), "int32")
    y = E.cond(x[0] > 0, lambda: distinct(x) * 2, lambda: x)
    check_built({"y": y}, ({"x": np.int32([3, 1, 3])}, [np.int64([2, 6])]))


@pytest.mark.parametrize("device", DEVICES)
def test_each_call_of_a_model_carries_its_own_state(device):
    x, total = E.input("x", ()), E.parameter(0.0, "total")
    adder = strida.build({"sum": total + x}, {total: total + x}, device=device)
    adder(10)
    model = strida.build({"y": adder(adder(x))}, device=device)
    assert [model(1), model(1)] == [21, 33]
    assert dict(model.state) == {"total": 12, "total_1": 33}
    assert adder.state["total"] == 10
    with pytest.raises(strida.UnsupportedError, match="inside a branch"):
        E.cond(x > 0, lambda: adder(x), lambda: x)
