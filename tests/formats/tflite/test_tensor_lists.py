"""TensorFlow's tensor lists, against NumPy: LiteRT has no Flex operators."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import strida
from strida.formats.onnx import writer as onnx_writer
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options
from tests.formats.tflite.test_control import add_while, binary

FLOAT_ITEMS = ("element_dtype", b"\x30\x01")  # each with its AttrValue message
GROWING = ("resize_if_index_out_of_bounds", b"\x28\x01")
X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f")


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def flex(graph, name, inputs, *results, attributes=()):
    """Each of `results` is a shape and a type. Without any, the operator gives a list."""
    op = name.removeprefix("Flex")
    entries = [field(5, field(1, key.encode()) + field(2, value)) for key, value in (FLOAT_ITEMS, *attributes)]
    settings = flexbuffers.Dumps([op, (field(2, op.encode()) + b"".join(entries)).decode()])
    outputs = [graph.tensor(*kind) for kind in results or [((), "variant")]]
    graph.operator(name, [x if isinstance(x, int) else graph.constant(x) for x in inputs], outputs, settings)
    return outputs if len(outputs) > 1 else outputs[0]


def floats(rank):
    return (-1,) * rank, "float32"


def recurrent_layer(item_shape, growing=False):
    """As Keras writes one: the running sums over the first axis, whose size is open, as is the batch."""
    model = ModelBuilder()
    main, cond, body = model.main, model.subgraph(), model.subgraph()
    types = [((), "int32"), ((), "int32"), ((), "variant"), ((), "variant"), floats(2)]
    i, steps, *_ = [cond.input(*kind) for kind in types]
    cond.returns(binary(cond, "LESS", i, steps, (), "bool"))
    i, steps, inputs, outputs, total = [body.input(*kind) for kind in types]
    total = binary(body, "ADD", total, flex(body, "FlexTensorListGetItem", [inputs, i, item_shape], floats(2)), (-1, 3))
    outputs = flex(body, "FlexTensorListSetItem", [outputs, i, total], attributes=[GROWING] * growing)
    body.returns(binary(body, "ADD", i, body.constant(1), (), "int32"), steps, inputs, outputs, total)
    x = main.input((-1, -1, 3))
    shape = main.apply("SHAPE", [x], options("Shape", outType=2), (3,), "int32")
    steps = main.apply("GATHER", [shape, main.constant(0)], options("Gather"), (), "int32")
    reserved = flex(main, "FlexTensorListReserve", [item_shape, np.int32(0) if growing else steps])
    zeros = main.apply("ZEROS_LIKE", [main.apply("GATHER", [x, main.constant(0)], options("Gather"), (-1, 3))])
    operands = [main.constant(0), steps, flex(main, "FlexTensorListFromTensor", [x, item_shape]), reserved, zeros]
    main.returns(
        flex(main, "FlexTensorListStack", [add_while(main, operands, cond, body, types)[3], item_shape], floats(3))
    )
    return model.to_bytes()


@pytest.mark.parametrize("item_shape", [[2, 3], [-1, 3], np.int32(-1)], ids=["known", "open batch", "open rank"])
def test_a_recurrent_layer_is_one_plan_also_once_converted(item_shape):
    data, runs = recurrent_layer(item_shape), [[X], [X[:1]], *[[X[:3, :1]]] * (-1 in np.ravel(item_shape))]
    oracles.check(data, runs, [[x.cumsum(0)] for (x,) in runs])
    for source in (data, onnx_writer.to_bytes(oracles.read(data))):
        model = strida.load(source)
        np.testing.assert_allclose(model(X), X.cumsum(0), atol=1e-6)
        assert model.last_run.host_steps == 0


def test_a_list_that_grows():
    oracles.check(recurrent_layer([-1, 3], growing=True), [[X]], [[X.cumsum(0)]])


def test_the_other_operators():
    model, shape, blank = ModelBuilder(), [-1, 3], np.zeros_like(X[0])
    main = model.main
    x = main.input(X.shape)
    whole = flex(main, "FlexTensorListFromTensor", [x, shape])
    rest, last = flex(main, "FlexTensorListPopBack", [whole, shape], ((), "variant"), floats(2))
    lists = {
        flex(main, "FlexTensorListPushBack", [flex(main, "FlexEmptyTensorList", [shape, np.int32(-1)]), last]): X[-1:],
        flex(main, "FlexTensorListResize", [rest, np.int32(4)]): [*X[:3], blank],
        flex(main, "FlexTensorListResize", [whole, np.int32(2)]): X[:2],
        flex(main, "FlexTensorListScatter", [x, [4, 0, 1, 2], shape]): [*X[1:], blank, X[0]],
        flex(main, "FlexTensorListScatterV2", [x, [3, 2, 1, 0], shape, np.int32(5)]): [*X[::-1], blank],
        flex(main, "FlexTensorListScatterIntoExistingList", [rest, x, [1, 2, 3, 4]]): [X[0], *X],
    }
    results = {
        flex(main, "FlexTensorListStack", [items, shape], floats(3)): np.array(want) for items, want in lists.items()
    }
    joined, lengths = flex(main, "FlexTensorListConcatV2", [whole, shape, np.int64([])], floats(2), ((-1,), "int64"))
    results |= {
        flex(main, "FlexTensorListConcat", [rest], floats(2), ((-1,), "int64"))[0]: X[:3].reshape(6, 3),
        joined: X.reshape(8, 3),
        lengths: np.int64([2] * 4),
        flex(main, "FlexTensorListGather", [whole, [2, 2, 0], shape], floats(3)): X[[2, 2, 0]],
        flex(main, "FlexTensorListLength", [rest], ((), "int32")): np.int32(3),
    }
    main.returns(*results)
    oracles.check(model.to_bytes(), [[X]], [list(results.values())])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_outside_the_list(index):
    model = ModelBuilder()
    main = model.main
    items = flex(main, "FlexTensorListFromTensor", [main.input(X.shape), [2, 3]])
    main.returns(flex(main, "FlexTensorListGetItem", [items, main.input((), "int32"), [2, 3]], floats(2)))
    with pytest.raises(strida.StridaError, match="index"):
        strida.load(model.to_bytes())(X, np.int32(index))
