"""The entry points of one file: their names, and the state that they share."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import strida
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options
from tests.formats.tflite.test_control import accumulate, add_while, below, binary, handle, with_variable


def test_a_tensor_has_all_the_names_that_the_signature_gives_it():
    model = ModelBuilder()
    main = model.main
    x = main.input((2,), name="serving_x:0")
    y = main.apply("NEG", [main.apply("EXP", [x], shape=(2,), name="again")], shape=(2,))
    main.returns(y, x)
    model.signature("serve", main, {"x": x}, {"again": y, "copy": x, "x": x, "y": y})
    data, value = model.to_bytes(), np.float32([2, 3])
    expected = Interpreter(model_content=data).get_signature_runner("serve")(x=value)
    got = strida.load(data, signature="serve").run({"x": value})
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, rtol=1e-6)


def test_an_output_that_is_named_like_another_input_gets_a_suffix():
    model = ModelBuilder()
    main = model.main
    x = main.input((2,))
    main.returns(y := main.apply("NEG", [x], shape=(2,)), z := main.apply("SQUARE", [x], shape=(2,)))
    model.signature("serve", main, {"x": x}, {"x": y, "x_1": z})
    got = strida.load(model.to_bytes(), signature="serve").run({"x": np.float32([2, 3])})
    assert {name: array.tolist() for name, array in got.items()} == {"x_2": [-2, -3], "x_1": [4, 9]}


def trainable(computed):
    """One signature reads a variable, and the other assigns it inside a loop. Only one has a tensor of its name."""
    model, resource = with_variable(computed), ((), "resource")
    infer, train, body = model.main, model.subgraph(), model.subgraph()
    x = infer.input((1,))
    infer.returns(y := binary(infer, "MUL", x, infer.apply("READ_VARIABLE", [handle(infer)], shape=(1,), name="total")))
    model.signature("infer", infer, {"x": x}, {"y": y})
    count, variable = body.input((1,)), body.input(*resource)
    accumulate(body, variable, count)
    body.returns(binary(body, "ADD", count, body.constant([1.0])), variable)
    train.operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    x = train.input((1,))
    y, _ = add_while(train, [x, handle(train)], below(model, 4.0, resource), body, [((1,),), resource])
    train.returns(y)
    model.signature("train", train, {"x": x}, {"y": y})
    return model.to_bytes()


@pytest.mark.parametrize("computed", [False, True])
def test_signatures_agree_on_their_state(computed):
    data = trainable(computed)
    interpreter = Interpreter(model_content=data)
    model = strida.load(data)
    assert model.signatures == ["infer", "train"]
    for key in model.signatures:
        np.testing.assert_equal(dict(strida.load(data, signature=key).state), dict(model.state))
    for key in ("infer", "train", "infer", "train", "infer"):
        x = np.float32([2])
        assert model.signature(key)(x) == interpreter.get_signature_runner(key)(x=x)["y"]
    assert model(x) == model.signature("infer")(x)


def test_the_layers_of_two_signatures_keep_their_own_state():
    model = ModelBuilder()
    for key, graph in [("first", model.main), ("second", model.subgraph())]:
        x, matrix = graph.input((1, 1)), graph.constant([[1.0]])
        operands = [x, matrix, matrix, graph.constant([0.0]), graph.tensor((1, 1), name="hidden", isVariable=True)]
        graph.returns(y := graph.apply("RNN", operands, options("RNN"), (1, 1)))
        model.signature(key, graph, {"x": x}, {"y": y})
    states = [list(oracles.read(model.to_bytes(), signature=key).state) for key in (None, "first", "second")]
    assert states == [["hidden"], ["hidden"], ["hidden_1"]]
