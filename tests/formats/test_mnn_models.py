"""Whole .mnn files: weights, quantisation, control flow, state, names, and what is refused."""

import json

import numpy as np
import pytest

import strida
from strida.errors import InputError, ModelError, UnsupportedError
from strida.formats import mnn
from strida.formats.files import ModelFile
from strida.formats.onnx import writer as onnx_writer
from tests.formats.test_mnn_oracle import (
    check,
    const,
    from_onnx,
    from_ops,
    ints,
    normal,
    op,
    placeholder,
    read,
    subgraph,
    with_quantised_tensors,
)

PICTURE = {"x": normal(1, 3, 8, 8)}
NETWORK = """
    a = Conv <pads=[1,1,1,1]> (x, first, bias)  b = Relu(a)  c = Conv <group=64> (b, depthwise)  d = Mul(c, table)
    e = ConvTranspose <strides=[2,2]> (c, up)  z = BatchNormalization(d, bias, bias, bias, variance)
    f = GlobalAveragePool(e)  g = Flatten(f)  h = LayerNormalization(g, bias, bias)  y = MatMul(h, dense)
"""
WEIGHTS = {
    "first": normal(64, 3, 3, 3),
    "bias": normal(64),
    "variance": abs(normal(64)) + 1,
    "depthwise": normal(64, 1, 3, 3),
    "table": normal(64, 6, 6),
    "up": normal(64, 64, 2, 2),
    "dense": normal(64, 32),
}


def network(folder, flags="", weights=WEIGHTS):
    return from_onnx(folder, NETWORK, PICTURE, weights, flags.split())


@pytest.mark.parametrize(
    ("flags", "stored_as"),
    [
        ("", "float32"),
        ("--fp16", "float16"),
        *[(f"--weightQuantBits {bits}", "int4" if bits <= 4 else "int8") for bits in range(2, 9)],
        ("--weightQuantBits 8 --weightQuantAsymmetric=0", "int8"),
        ("--weightQuantBits 4 --weightQuantBlock 32", "int4"),
        ("--weightQuantBits 4 --weightQuantBlock 32 --weightQuantAsymmetric=0", "int4"),
        ("--weightQuantBits 4 --weightQuantScaleBit 16", "int4"),
        ("--saveExternalData", "float32"),
        ("--saveExternalData --fp16", "float16"),
        ("--saveExternalData --weightQuantBits 4 --weightQuantBlock 32 --weightQuantScaleBit 16", "int4"),
    ],
)
def test_weights_stay_compressed(flags, stored_as, tmp_path):
    path = network(tmp_path, flags)
    assert {array.dtype.name for array in read(path).initializers.values() if array.size == 64 * 32} == {stored_as}
    check(path, PICTURE)


@pytest.mark.parametrize(
    "flags", ["--weightQuantBits 8", "--weightQuantBits 8 --weightQuantAsymmetric=0", "--detectSparseSpeedUp"]
)
def test_sparse_weights(flags, tmp_path):
    sparse = {name: WEIGHTS[name] * (abs(WEIGHTS[name]) > 1.8) for name in ("first", "dense")}
    check(network(tmp_path, flags, WEIGHTS | sparse), PICTURE)


def test_batch_and_picture_size_are_open(tmp_path):
    path = from_onnx(tmp_path, "c = Conv <strides=[2,2]> (x, first) y = GlobalMaxPool(c)", PICTURE, WEIGHTS)
    graph = read(path)
    assert graph.inputs[0].shape == ("x_0", 3, "x_2", "x_3")
    assert json.loads(graph.metadata["strida.size_hints"]) == {"x_0": 1, "x_2": 8, "x_3": 8}
    check(path, PICTURE, {"x": normal(3, 3, 5, 11)}, PICTURE)


def test_shapes_replace_the_declared_ones(tmp_path):
    """The converter computes the sizes of the product, and the axis, from the input's."""
    body = "p = MatMul(x, w)  last = Gather <axis=1> (p, end)  y = Softmax(last)  z = Flatten <axis=2> (p)"
    path = from_onnx(tmp_path, body, {"x": normal(2, 6, 4)}, {"w": normal(4, 5), "end": -1})
    shapes = {"x": ["batch", "length", 4]}
    assert json.loads(read(path, shapes).metadata["strida.size_hints"]) == {"batch": 2, "length": 6}
    check(path, {"x": normal(3, 9, 4)}, {"x": normal(1, 2, 4)}, shapes=shapes)
    check(path, {"x": normal(5, 3, 4)}, shapes={"x": [5, 3, 4]})
    with pytest.raises(InputError, match="2 axes"):
        strida.load(path, shapes={"x": [3, 4]})


def test_a_static_model_keeps_its_shapes(tmp_path):
    with pytest.raises(InputError, match="saveStaticModel"):
        strida.load(network(tmp_path, "--saveStaticModel"), shapes={"x": ["batch", 3, 8, 8]})


def test_integer_ends_have_their_scales(tmp_path):
    ops = [
        op("Int8ToFloat", "x", "real", "QuantizedFloatParam", tensorScale=[0.25], zeroPoint=3),
        op("FloatToInt8", "real", "codes", "QuantizedFloatParam", tensorScale=[2.0], zeroPoint=-5),
        op("ConvertTensor", "codes", "y", "TensorConvertInfo", dest="NHWC"),
        op("FloatToInt8", "real", "z", "QuantizedFloatParam", tensorScale=[2.0, 4.0, 8.0]),
    ]
    model = strida.load(from_ops(tmp_path, ops, {"x": np.zeros((1, 3, 2, 2), np.int8)}))
    assert [(end.scale, end.zero_point) for end in (*model.inputs, *model.outputs)] == [
        (0.25, 3),
        (0.5, -5),
        (None, None),
    ]


def test_quantised_activations(tmp_path):
    body = "a = Conv <strides=[2,2]> (x, first, bias)  b = Relu(a)  y = Conv <group=64> (b, depthwise)"
    source = from_onnx(tmp_path, body, PICTURE, WEIGHTS, ["--weightQuantBits", "8", "--weightQuantAsymmetric=0"])
    grids = {
        "x": {"scale": 0.0213, "zero": 3},
        "b": {"scale": 0.0731, "zero": -128, "min": -127},
        "y": {"scale": 0.217, "min": -90, "max": 90},
    }
    path = with_quantised_tensors(source, grids)
    assert [node.op for node in read(path).nodes].count("QuantizeLinear") >= 3
    check(path, PICTURE)


def test_integer_operators(tmp_path):
    common = {"outputCount": 4, "inputCount": 3, "kernelX": 3, "kernelY": 3, "padX": 1, "padY": 1}
    integers = {
        "weight": (normal(108) * 30).astype(int).tolist(),
        "bias": [900, -70, 0, 4],
        "scale": [0.0031, 0.0043] * 2,
    }
    ops = [
        op("FloatToInt8", "x", "q", "QuantizedFloatParam", tensorScale=[30.0]),
        op("ConvInt8", "q", "c", "Convolution2D", common=common, symmetricQuan=integers),
        op("Int8ToFloat", "c", "y", "QuantizedFloatParam", tensorScale=[0.1, 0.2, 0.3, 0.4]),
    ]
    check(from_ops(tmp_path, ops, PICTURE, "NC4HW4"), PICTURE)


def test_dynamic_quantisation(tmp_path):
    ops = [op("DynamicQuant", "x", "q y z"), op("Int8ToFloat", "q", "codes", "QuantizedFloatParam", tensorScale=[1.0])]
    feeds = {"x": normal(1, 16, 1, 1)}
    check(from_ops(tmp_path, ops, feeds, outputName=["codes", "y", "z"]), feeds)


def test_if_whose_branches_differ_in_rank(tmp_path):
    body = """
        picked = If (flag) <then_branch = a () => (t) { t = ReduceMax <axes=[3], keepdims=0> (x) },
                            else_branch = b () => (e) { e = Neg(x) }>
        y = Gather <axis=-1> (picked, positions)
    """
    runs = [PICTURE | {"flag": np.array(flag, np.int32)} for flag in (1, 0, 1)]
    check(from_onnx(tmp_path, body, runs[0], {"positions": [2, 0]}), *runs)


def test_convolution_of_an_open_rank(tmp_path):
    body = """
        picked = If (flag) <then_branch = a () => (t) { t = Squeeze(x, last) },
                            else_branch = b () => (e) { e = Neg(x) }>
        y = Conv <kernel_shape=[3]> (picked, w)
    """
    runs = [{"x": normal(2, 3, 8, 1), "flag": np.array(flag, np.int32)} for flag in (1, 0)]
    check(from_onnx(tmp_path, body, runs[0], {"last": [3], "w": normal(4, 3, 3)}), *runs)


def test_loop_with_a_growing_value(tmp_path):
    body = """
        y, z = Loop (trips, yes, x) <body = step (int64 i, bool going, float[n, 4] rows) => (again, more, total) {
            product = MatMul(x, w)  more = Concat <axis=0> (rows, product)
            total = ReduceMax <axes=[0]> (more)  again = Less(i, stop)
        }>
    """
    runs = [{"x": normal(2, 4), "trips": np.array(trips, np.int32)} for trips in (2, 9)]
    check(from_onnx(tmp_path, body, runs[0], {"yes": True, "w": normal(4, 4), "stop": 3}), *runs)


def test_while_with_a_condition_graph(tmp_path):
    x = np.float32([1.5])
    test = [
        placeholder("seen", x),
        placeholder("bound", x),
        op("BinaryOp", "seen bound", "go", "BinaryOp", opType="LESS"),
    ]
    step = [placeholder("old", x), op("BinaryOp", "old old", "new", "BinaryOp", opType="MUL")]
    wiring = {
        "aliases_inputs": [{"data": ["seen", "old"]}, {"data": ["bound"]}],
        "aliases_updates": [{"data": ["new", "seen"]}, {"data": ["new", "old"]}],
        "aliases_outputs": ["new"],
    }
    loop = op("While", "x limit", "y", "WhileParam", cond_graph="test", body_graph="step", **wiring)
    graphs = [subgraph("test", test, ["go"]), subgraph("step", step, ["new"])]
    path = from_ops(tmp_path, [const("limit", np.float32([100])), loop], {"x": x}, subgraphs=graphs)
    check(path, {"x": x}, {"x": x * 4})


def test_loop_that_fills_a_sequence(tmp_path):
    body = """
        empty = SequenceEmpty()
        full = Loop (trips, yes, empty) <body = step (int64 i, bool going, seq(float) old) => (again, seq(float) new) {
            again = Identity(going)  factor = Cast <to=1> (i)  row = Mul(x, factor)  new = SequenceInsert(old, row)
        }>
        joined = ConcatFromSequence <axis=0> (full)  y = MatMul(joined, w)
    """
    runs = [{"x": normal(2, 4), "trips": np.array(trips, np.int32)} for trips in (2, 5)]
    check(from_onnx(tmp_path, body, runs[0], {"yes": True, "w": normal(4, 3)}), *runs)


def test_while_over_tensor_arrays(tmp_path):
    """TensorFlow's dynamic_rnn: one array is read a row at a time, and another, of no declared shape, is written."""

    def on_array(kind, inputs, outputs):
        return op(f"TensorArray{kind}", inputs, outputs, "TensorArray", identical_element_shapes=True)

    def inputs(names):
        return [placeholder(name, ints(0)) for name in names.split()]

    test = [*inputs("seen bound"), op("BinaryOp", "seen bound", "go", "BinaryOp", opType="LESS")]
    step = [*inputs("i source old"), const("one", ints(1)), op("BinaryOp", "i one", "next", "BinaryOp", opType="ADD")]
    step += [
        on_array("Read", "source i source", "row"),
        op("TanH", "row", "t"),
        on_array("Write", "old i t old", "new"),
    ]
    wiring = {
        "aliases_inputs": [{"data": names.split()} for names in ("seen i", "bound", "source", "old")],
        "aliases_updates": [{"data": names.split()} for names in ("next seen", "next i", "new old")],
        "aliases_outputs": ["new"],
    }
    ops = [const("zero", ints(0)), const("size", ints(3)), const("all", ints(0, 1, 2))]
    ops += [
        on_array("", "size", "h blank"),
        on_array("Scatter", "h all x blank", "rows"),
        on_array("", "size", "k out"),
    ]
    ops += [op("While", "zero size rows out", "full", "WhileParam", cond_graph="test", body_graph="step", **wiring)]
    ops += [on_array("Gather", "k all full", "stack"), op("Permute", "stack", "y", "Permute", dims=[1, 0, 2])]
    graphs, feeds = [subgraph("test", test, ["go"]), subgraph("step", step, ["next", "new"])], {"x": normal(3, 2, 4)}
    path = from_ops(tmp_path, ops, feeds, "NHWC", subgraphs=graphs)
    check(path, feeds, oracle=lambda *_: [{"y": np.tanh(feeds["x"]).transpose(1, 0, 2)}])


def test_an_updated_parameter_is_state(tmp_path):
    x = normal(3)
    ops = [
        const("w", np.float32([1, 2, 3]), "TrainableParam"),
        op("BinaryOp", "w x", "y", "BinaryOp", opType="ADD"),
        op("Identity", "y", "w"),
    ]
    path = from_ops(tmp_path, ops, {"x": x})
    assert list(read(path).state) == ["w"]
    model = strida.load(path, threads=1)
    for run in range(1, 4):
        np.testing.assert_allclose(model(x), [1, 2, 3] + run * x, rtol=1e-5)


def test_tensors_keep_their_names(tmp_path):
    path = from_ops(tmp_path, [op("TanH", "x", "a"), op("Identity", "a", "b"), op("ReLU", "b", "y")], PICTURE)
    assert {"x", "a", "b", "y"} == read(path).defined()
    np.testing.assert_allclose(strida.load(path, outputs=["b"])(PICTURE["x"]), np.tanh(PICTURE["x"]), atol=1e-6)


def test_every_missing_operator_is_listed(tmp_path):
    ops = [op("Svd", "x", "a"), op("UnaryOp", "a", "y", "UnaryOp", opType="ERFINV")]
    with pytest.raises(UnsupportedError, match=r"Det, Svd, UnaryOp\.ERFINV"):
        read(from_ops(tmp_path, ops, PICTURE, subgraphs=[subgraph("inner", [op("Det", "", "d")], ["d"])]))


def branch_to(name):
    return op("If", "x", "y", "IfParam", then_graph=name, else_graph=name, aliases_inputs=[{"data": ["x"]}])


def convolution(count):
    return op("Convolution", "x", "y", "Convolution2D", common={"outputCount": 4}, weight=[1.0] * count, bias=[0.0] * 4)


REGION = [{"key": "shape", "list": {"i": [100]}}, {"key": "region", "list": {"i": [0, 0, 0, 1] * 2 + [1, 1, 200]}}]
INVALID = {
    "no tensor 7": (op("TanH", "x", "y"), {"edit": lambda net: net["oplists"][1].update(inputIndexes=[7])}),
    "no tensor -1": (op("TanH", "x", "y"), {"edit": lambda net: net["oplists"][1].update(outputIndexes=[-1])}),
    "read before": (op("TanH", "y", "y"), {}),
    "makes its output": (op("TanH", "x", "y"), {"outputName": ["other"]}),
    "stores 13 values": (convolution(13), {}),
    "for 5 channels": (convolution(20), {}),
    "does not fit 100": (op("Raster", "x", "y", "Extra", attr=REGION), {}),
    "invalid inputs": (op("Select", "x", "y"), {}),
    "outside its own folder": (
        op("Const", "", "y", "Blob", dims=[1], external=[0, 4]) | {"externalPath": "../other.weight"},
        {},
    ),
    "not a tensor array": (op("TensorArraySize", "x x", "y"), {}),
    "no subgraph": (branch_to("absent"), {}),
    "contains itself": (
        branch_to("s"),
        {"subgraphs": [subgraph("s", [placeholder("x", ints(1)), branch_to("s")], "y")]},
    ),
}


@pytest.mark.parametrize("message", INVALID)
def test_invalid_model(message, tmp_path):
    operator, fields = INVALID[message]
    with pytest.raises(ModelError, match=message):
        read(from_ops(tmp_path, [operator], PICTURE, **fields))


def test_damaged_weights_file(tmp_path):
    path = network(tmp_path, "--saveExternalData")
    weights = tmp_path / "model.mnn.weight"
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(ModelError, match="truncated"):
        read(path)
    weights.unlink()
    with pytest.raises(ModelError, match=r"model\.mnn\.weight.*missing"):
        read(path)


def test_recognition(tmp_path):
    data = network(tmp_path).read_bytes()
    assert mnn.recognises(data)
    rng = np.random.default_rng(0)
    others = [(tmp_path / "model.onnx").read_bytes(), onnx_writer.to_bytes(mnn.read(ModelFile.open(data)))]
    others += [bytes(size) for size in range(70)] + [rng.bytes(size) for size in range(300)]
    assert not any(map(mnn.recognises, others))
