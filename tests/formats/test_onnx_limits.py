"""ONNX files that are invalid, or that ask for more than the limits allow."""

import time
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import strida
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ir.validate import validate
from tests.support import assert_same, parse, random


def returning(weight):
    """A model whose output is `weight`, which is called "w" and may be sparse."""
    model = onnx.load_from_string(parse("g () => (float[] y) { y = Cast <to=1> (w) }"))
    (model.graph.initializer if isinstance(weight, TensorProto) else model.graph.sparse_initializer).append(weight)
    return model.SerializeToString()


def sparse(indices, shape):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return returning(helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape))


def external(folder, kind, content, **entries):
    weight = TensorProto(name="w", dims=[4], data_type=kind, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": "weights", **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "weights").write_bytes(content)
    (folder / "model.onnx").write_bytes(returning(weight))
    return folder / "model.onnx"


def doubling(depth, innermost="y = Neg(x)"):
    """Local functions of which each calls the next twice."""
    header = '<ir_version: 10, opset_import: ["": 21, "m": 1]> g (float x) => (float y) { y = m.F0(x) }'
    bodies = [f"a = m.F{level + 1}(x)  y = m.F{level + 1}(a)" for level in range(depth)] + [innermost]
    functions = [
        f'<domain: "m", opset_import: ["": 21, "m": 1]> F{level} (x) => (y) {{ {body} }}'
        for level, body in enumerate(bodies)
    ]
    return onnx.parser.parse_model(" ".join([header, *functions])).SerializeToString()


def nested(depth):
    model = onnx.load_from_string(parse("g (bool c) => (bool y) { y = Identity(c) }"))
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type = "If"
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Identity", input=["c"], output=[f"y{level}"])
            graph.output.add(name=f"y{level}")
    return model.SerializeToString()


def test_every_truncation_is_refused():
    data = parse("g (float[3] x) => (float[3] y) { y = Add(x, w) }", w=random(3))
    last_entry = len(onnx.load_from_string(data).opset_import[-1].SerializeToString()) + 2
    for size in set(range(len(data))) - {len(data) - last_entry}:  # only an unused opset is missing there
        with pytest.raises(strida.ModelError):
            strida.load(data[:size])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Neg(a)", "cycle"),
        ("y = If (x) <then_branch = a () => (float y) {}, else_branch = b () => (float x) {}>", "cycle"),
        ("y = Neg(x)  y = Abs(x)", "defined twice"),
        ("y = Neg(z)", 'nothing defines its input "z"'),
        ("z = Neg(x)", 'nothing defines the output "y"'),
    ],
)
def test_invalid_wiring(body, message):
    with pytest.raises(strida.ModelError, match=message):
        strida.load(parse(f"g (float x) => (float y) {{ {body} }}"))


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax <axis=5> (x)",
        "y = Transpose <perm=[1,1]> (x)",
        "y = Cast <to=99> (x)",
        "y = Loop <body=1.0> (, , x)",
    ],
)
def test_invalid_attributes_name_the_node(body):
    with pytest.raises(strida.ModelError, match='"y"'):
        strida.load(parse(f"g (float[2,3] x) => (float[] y) {{ {body} }}"))(random(2, 3))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (21, "y = Loop <body = b (int64 i, bool c, float[2] v) => (bool c, float[2] w) { w = Neg(v) }> (two, , x)"),
        (21, "y = Scan <num_scan_inputs = 1, body = b (float v) => (float w) { w = Neg(v) }> (x)"),
        (21, "y = If <then_branch = t () => (w) { w = Neg(x) }, else_branch = e () => (w) { w = Abs(x) }> (yes)"),
        (21, "s = SequenceConstruct(x) t = SequenceMap <body = b (v) => (w) { w = Neg(v) }> (s) y = SequenceLength(t)"),
        (21, "c = Constant <value = float {1}> () y = Add(x, c)"),
        (21, "y = LeakyRelu <alpha = 0.5> (x)"),
        (10, 's = Constant <value = float[1] {0.5}> () y = Resize <mode = "nearest"> (x, s)'),
    ],
)
def test_an_attribute_of_the_wrong_type_gives_no_foreign_error(opset, body):
    data, x = parse(f"g (float[2] x) => (y) {{ {body} }}", opset=opset, two=np.int64(2), yes=np.True_), random(2)
    strida.load(data)(x)
    graph, tensor = onnx.helper.make_graph([], "empty", [], []), onnx.numpy_helper.from_array(x)
    for value in 1, 1.5, "text", tensor, graph:
        for wrong in value, [value, value]:
            for number, node in enumerate(onnx.load_from_string(data).graph.node):
                for place, attribute in enumerate(node.attribute):
                    model, changed = onnx.load_from_string(data), onnx.helper.make_attribute(attribute.name, wrong)
                    model.graph.node[number].attribute[place].CopyFrom(changed)
                    with suppress(strida.StridaError):
                        strida.load(model.SerializeToString())(x)


@pytest.mark.parametrize("kind", ["FLOAT", "FLOAT16", "INT4", "UINT2", "FLOAT4E2M1", "FLOAT8E5M2"])
@pytest.mark.parametrize("content", [{"raw_data": bytes(4)}, {"int32_data": [0]}])
@pytest.mark.parametrize("count", [64, 2**40])
def test_weights_that_are_too_short(kind, content, count):
    with pytest.raises(strida.ModelError, match='"w" does not hold'):
        strida.load(returning(TensorProto(name="w", dims=[count], data_type=getattr(TensorProto, kind), **content)))


@pytest.mark.parametrize("entries", [{"offset": -16}, {"length": 8}, {"length": -1}, {"offset": 20}])
def test_external_weights_keep_to_their_own_bytes(tmp_path, entries):
    with pytest.raises(strida.ModelError, match='"w" does not hold'):
        strida.load(external(tmp_path, TensorProto.FLOAT, bytes(32), **entries))


@pytest.mark.parametrize(("kind", "content"), [("INT4", b"\x21\x43"), ("FLOAT8E5M2", b"\x3c\x40\x42\x44")])
def test_the_length_of_external_weights_is_optional(tmp_path, kind, content):
    path = external(tmp_path, getattr(TensorProto, kind), b"abc" + content + b"other weights", offset=3)
    assert strida.load(path, device="reference")().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("indices", [[1, 3], [[0, 1], [1, 1]]])
def test_sparse_weights(indices):
    assert_same(strida.load(sparse(indices, [2, 2]), device="reference")(), np.float32([[0, 5], [0, 7]]))
    with pytest.raises(strida.LimitError, match="too large"):
        strida.load(sparse(indices, [2**20, 2**20]))


@pytest.mark.parametrize("indices", [[-1, 0], [0, 4], [0, 1, 2], [[0, 1], [0, 2]]])
def test_invalid_sparse_indices(indices):
    with pytest.raises(strida.ModelError, match="indices of the sparse weight"):
        strida.load(sparse(indices, [2, 2]))


def test_local_functions_cannot_multiply_without_end():
    constant = f"y = Constant <value = float[10000] {{{', '.join(['1'] * 10000)}}}> ()"
    for data in (doubling(40), doubling(16, constant)):
        with pytest.raises(strida.LimitError, match="expand"):
            strida.load(data)
    with pytest.raises(strida.ModelError, match="calls itself"):
        strida.load(doubling(2, "y = m.F0(x)"))


def test_the_limit_on_nesting():
    assert strida.load(nested(32), device="reference")(True)
    for depth in (33, 200):
        with pytest.raises(strida.LimitError, match="nested"):
            strida.load(nested(depth))


def test_the_limit_on_nodes():
    with pytest.raises(strida.LimitError, match="1,000,000 nodes"):
        validate(Graph(nodes=[Node("Neg", ["x"], ["y"])] * 1_000_001))


def test_the_limit_on_a_reduction_holds_for_each_new_size():
    model = strida.load(parse("g (float x, int64[1] n) => (y) { wide = Expand(x, n) y = ReduceMax(wide) }"))
    assert model(3, [5]) == 3
    with pytest.raises(strida.LimitError, match="elements into one"):
        model(3, [2**40])


def chain(length):
    model = onnx.load_from_string(parse(f"g (float t0) => (float t{length}) {{}}"))
    for index in range(length):
        model.graph.node.add(op_type="Neg", input=[f"t{index}"], output=[f"t{index + 1}"])
    return model.SerializeToString()


def seconds(function, *arguments):
    start = time.thread_time()
    function(*arguments)
    return time.thread_time() - start


def test_loading_takes_linear_time():
    strida.load(chain(1))  # pays for the imports
    # A twentieth of the nodes would take a 400th of the time if that grew with their square.
    assert seconds(strida.load, chain(50_000)) < 100 * seconds(strida.load, chain(2_500))


def test_a_subgraph_costs_no_more_among_many_names():
    inputs = [TensorInfo(f"x{index}") for index in range(100_000)]
    empty = {"then_branch": Graph(), "else_branch": Graph()}
    branches = [Node("If", ["x0"], [f"y{index}"], empty) for index in range(1_000)]
    assert seconds(validate, Graph(inputs, nodes=branches)) < 20 * seconds(validate, Graph(inputs))
