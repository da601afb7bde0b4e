"""What the reader makes of a model as a whole: names, signatures, and files that are wrong."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import strida
from strida.formats import tflite
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options, scaled, table


def small_model(circle=False):
    model = ModelBuilder(circle)
    main = model.main
    x = main.input((-1, 3), name="x")
    shifted = main.apply("ADD", [x, main.constant([1.0, 2.0, 3.0], name="shift")], options("Add"), (-1, 3), name="sum")
    main.returns(main.apply("QUANTIZE", [shifted], None, (-1, 3), "int8", name="y", quantization=scaled(0.5, 1)))
    return model


def test_inputs_and_outputs_are_as_litert_reports_them():
    data = small_model().to_bytes()
    graph, interpreter = oracles.read(data), Interpreter(model_content=data)
    details = interpreter.get_input_details() + interpreter.get_output_details()
    for info, detail in zip(graph.inputs + graph.outputs, details, strict=True):
        shape = [-1 if isinstance(size, str) else size for size in info.shape]
        assert (info.name, info.dtype, shape) == (detail["name"], detail["dtype"], list(detail["shape_signature"]))


def test_intermediate_tensors_keep_their_names():
    model = strida.load(small_model().to_bytes(), outputs=["sum"])
    assert model(np.zeros((1, 3), "float32")).tolist() == [[1, 2, 3]]


def test_repeated_names_and_outputs_that_nothing_computes():
    model = ModelBuilder()
    main = model.main
    x = main.input((2,), name="x")
    y = main.apply("NEG", [main.apply("EXP", [x], shape=(2,), name="y")], shape=(2,), name="y")
    main.returns(y, y, x, main.constant([1, 2], name="x"))
    assert oracles.read(model.to_bytes()).outputs[0].name == "y"
    oracles.check_model(model, [[np.float32([1, 2])]])


def test_old_files_have_only_the_byte_sized_operator_code():
    model = ModelBuilder(circle=True)
    main, x = model.main, np.float32([[[[1, 2, 3]]]])
    operands = [main.input(x.shape), main.constant([1.0, 2.0, 3.0])]
    main.returns(main.apply("RMS_NORM", operands, options("RmsNorm"), x.shape))
    expected = oracles.onert(model.to_bytes(), [[x]])
    model.table.operatorCodes[0].builtinCode = 0
    oracles.check(model.to_bytes(), [[x]], expected)


def test_signatures():
    model = ModelBuilder()
    for key, graph, name in [("negate", model.main, "NEG"), ("square", model.subgraph(), "SQUARE")]:
        x = graph.input((2,), name=f"{key}:0")
        graph.returns(y := graph.apply(name, [x], shape=(2,), name=f"{key}:1"))
        model.signature(key, graph, {"value": x}, {"result": y})
    data, x = model.to_bytes(), np.float32([2, 3])
    listed = json.loads(oracles.read(data).metadata[tflite.SIGNATURES_KEY])
    assert listed["square"] == {"inputs": {"value": "square:0"}, "outputs": {"result": "square:1"}}
    expected = Interpreter(model_content=data).get_signature_runner("square")(value=x)
    graph = oracles.read(data, signature="square")
    assert [info.name for info in graph.inputs + graph.outputs] == ["value", "result"]
    assert oracles.converted(data, [[x]], signature="square")[0][0].tolist() == expected["result"].tolist()
    with pytest.raises(strida.InputError, match="negate, square"):
        oracles.read(data, signature="cube")


def test_everything_missing_is_listed_at_once():
    model = ModelBuilder()
    main, inner = model.main, model.subgraph()
    inner.returns(inner.apply("LSH_PROJECTION", [inner.input()]))
    x = main.apply("CALL", [main.apply("FlexErf", [main.input()])], dtype="float8_e5m2")
    main.returns(main.apply("IF", [x, x], options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)))
    with pytest.raises(strida.UnsupportedError, match="CALL, FLOAT8_E5M2 tensors, FlexErf, LSH_PROJECTION"):
        strida.load(model.to_bytes())


def call_itself(model):
    model.main.apply("WHILE", [0], options("While"))


def part(model, kind, index):
    return getattr(model.main.table, kind)[index]


FLAWS = {
    "refers to tensor 99": lambda model: part(model, "operators", 0).inputs.append(99),
    "refers to tensor -2": lambda model: model.main.returns(-2),
    "refers to buffer 7": lambda model: setattr(part(model, "tensors", 1), "buffer", 7),
    "refers to operator code 5": lambda model: setattr(part(model, "operators", 0), "opcodeIndex", 5),
    "refers to subgraph 3": lambda model: model.main.apply("IF", [0], options("If", thenSubgraphIndex=3)),
    '"shift" has 12 bytes': lambda model: model.main.resize(1, (1 << 30, 1 << 30)),
    "truncated": lambda model: model.table.buffers.insert(1, table("Buffer", offset=64, size=1 << 40)),
    "read before anything computes it": lambda model: model.main.table.operators.reverse(),
    "given a value twice": lambda model: model.main.operator("NEG", [0], [2]),
    "lacks its input 0": lambda model: model.main.apply("SOFTMAX", []),
    "2 scales": lambda model: setattr(part(model, "tensors", 3), "quantization", scaled([1, 2], axis=1)),
    "zero point": lambda model: setattr(part(model, "tensors", 3), "quantization", scaled(1, 200)),
    "no subgraph": lambda model: model.table.subgraphs.clear(),
    "calls itself": call_itself,
}


@pytest.mark.parametrize("message", FLAWS)
def test_invalid_models(message):
    model = small_model()
    FLAWS[message](model)
    with pytest.raises(strida.ModelError, match=message):
        strida.load(model.to_bytes())


@pytest.mark.parametrize(("depth", "message"), [(25, "expand"), (2000, "nested")])
def test_subgraphs_cannot_multiply_without_end(depth, message):
    model = ModelBuilder()
    for graph in [model.main, *(model.subgraph() for _ in range(depth))][:-1]:
        callee = graph.index + 1
        graph.operator("IF", [], [], options("If", thenSubgraphIndex=callee, elseSubgraphIndex=callee))
    with pytest.raises(strida.LimitError, match=message):
        strida.load(model.to_bytes())


def test_a_variable_cannot_exhaust_memory():
    model = ModelBuilder()
    model.main.returns(model.main.apply("NEG", [model.main.tensor((1 << 30, 1 << 20), isVariable=True)]))
    with pytest.raises(strida.LimitError, match="too large"):
        strida.load(model.to_bytes())


def test_damage_raises_only_our_own_errors():
    data, rng = small_model().to_bytes(), np.random.default_rng(0)
    for position in range(len(data)):
        changed = data[:position] + rng.bytes(1) + data[position + 1 :]
        for damaged in (changed, data[:position]):
            with contextlib.suppress(strida.StridaError):
                oracles.read(damaged)


def test_every_operator_is_named_in_a_test():
    text = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    words = set(text.replace('"', " ").split())
    assert sorted(set(tflite.OPERATORS) - words) == []
