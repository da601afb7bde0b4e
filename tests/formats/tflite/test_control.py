"""Branches, loops, calls and variables, against LiteRT and onert."""

import numpy as np
import pytest

import strida
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options, scaled, table

both_formats = pytest.mark.parametrize("circle", [False, True], ids=["tflite", "circle"])


def floats(*values):
    return [np.array(value, "float32") for value in values]


def binary(graph, name, x, y, shape=(1,), dtype="float32"):
    settings = options(name.title()) if name in ("ADD", "MUL", "SUB") else None
    return graph.apply(name, [x, y], settings, shape, dtype)


def add_while(graph, operands, cond, body, types):
    outputs = [graph.tensor(*kind) for kind in types]
    settings = options("While", condSubgraphIndex=cond.index, bodySubgraphIndex=body.index)
    graph.operator("WHILE", operands, outputs, settings)
    return outputs


def branches(then, otherwise):
    return options("If", thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)


def below(model, limit, *other_types):
    """A condition: whether the first operand is less than `limit`."""
    cond = model.subgraph()
    first, *_ = [cond.input(*kind) for kind in [((1,),), *other_types]]
    cond.returns(binary(cond, "LESS", first, cond.constant([limit]), dtype="bool"))
    return cond


def handle(graph, name="total"):
    return graph.apply("VAR_HANDLE", [], options("VarHandle", container="", sharedName=name), dtype="resource")


def accumulate(graph, variable, x):
    total = binary(graph, "ADD", graph.apply("READ_VARIABLE", [variable], shape=(1,)), x)
    graph.operator("ASSIGN_VARIABLE", [variable, total], [])
    return total


def with_variable(computed=False):
    """A model whose variable "total" starts at 5."""
    model = ModelBuilder()
    setup = model.subgraph()
    start = binary(setup, "ADD", setup.constant([2.0]), setup.constant([3.0])) if computed else setup.constant([5.0])
    setup.operator("ASSIGN_VARIABLE", [handle(setup), start], [])
    model.main.operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=setup.index))
    return model


@both_formats
def test_if(circle):
    model = ModelBuilder(circle)
    main, then, otherwise = model.main, model.subgraph(), model.subgraph()
    then.returns(binary(then, "MUL", then.input((1,)), then.constant([-2.0])))
    otherwise.returns(binary(otherwise, "ADD", otherwise.input((1,)), otherwise.constant([100.0])))
    x = main.input((1,))
    negative = binary(main, "LESS", x, main.constant([0.0]), dtype="bool")
    main.returns(main.apply("IF", [negative, x], branches(then, otherwise), (1,)))
    oracles.check_model(model, [floats([-3]), floats([4]), floats([-1])])


def test_branches_of_different_sizes():
    model = ModelBuilder()
    main, then, otherwise = model.main, model.subgraph(), model.subgraph()
    then.returns(then.apply("TILE", [then.input((2,)), then.constant([3])], shape=(6,)))
    otherwise.returns(otherwise.input((2,)))
    main.returns(main.apply("IF", [main.input((), "bool"), main.input((2,))], branches(then, otherwise), (-1,)))
    oracles.check_model(model, [[np.array(flag), *floats([1, 2])] for flag in (True, False, True)])


@both_formats
def test_while_updates_its_values_together(circle):
    model = ModelBuilder(circle)
    main, body = model.main, model.subgraph()
    a, b = body.input((1,)), body.input((1,))
    body.returns(binary(body, "ADD", a, b), binary(body, "MUL", a, body.constant([1.0])))
    operands = [main.input((1,)), main.input((1,))]
    main.returns(*add_while(main, operands, below(model, 50.0, ((1,),)), body, [((1,),)] * 2))
    oracles.check_model(model, [floats([1], [1]), floats([70], [1]), floats([3], [40])])


def test_while_with_a_growing_value():
    model = ModelBuilder()
    main, body = model.main, model.subgraph()
    count, seen = body.input((1,)), body.input((-1,))
    longer = body.apply("CONCATENATION", [seen, count], options("Concatenation"), (-1,))
    body.returns(binary(body, "ADD", count, body.constant([1.0])), longer)
    operands = [main.input((1,)), main.constant([-1.0])]
    main.returns(*add_while(main, operands, below(model, 4.0, ((-1,),)), body, [((1,),), ((-1,),)]))
    oracles.check_model(model, [floats([0]), floats([9]), floats([2])])


def running_sums(step):
    """As TensorFlow writes a loop: it reads `x[:, i]` and puts each sum between `sums[:i]` and `sums[i + step:]`."""
    model = ModelBuilder()
    main, cond, body = model.main, model.subgraph(), model.subgraph()
    types = [((), "int32"), ((3,),), ((-1, 3),), ((3, 5),)]
    counter, *_ = [cond.input(*kind) for kind in types]
    cond.returns(binary(cond, "LESS", counter, cond.constant(4), (), "bool"))
    i, total, sums, x = [body.input(*kind) for kind in types]
    following, resumed = (binary(body, "ADD", i, body.constant(n), (), "int32") for n in (1, step))

    def vector(first, second):
        return body.apply("PACK", [first, second], options("Pack", valuesCount=2), (2,), "int32")

    zero, masks = body.constant(0), options("StridedSlice", beginMask=1, endMask=1, shrinkAxisMask=2)
    column = body.apply(
        "STRIDED_SLICE", [x, vector(zero, i), vector(zero, following), body.constant([1, 1])], masks, (3,)
    )
    total = binary(body, "ADD", total, column, (3,))
    count = body.apply("RESHAPE", [i, body.constant([1])], None, (1,), "int32")
    sizes = body.apply("CONCATENATION", [count, body.constant([-1])], options("Concatenation"), (2,), "int32")
    parts = [
        body.apply("SLICE", [sums, body.constant([0, 0]), sizes], None, (-1, 3)),
        body.apply("RESHAPE", [total, body.constant([1, 3])], None, (1, 3)),
        body.apply("SLICE", [sums, vector(resumed, zero), body.constant([-1, -1])], None, (-1, 3)),
    ]
    body.returns(following, total, body.apply("CONCATENATION", parts, options("Concatenation"), (-1, 3)), x)
    operands = [main.constant(0), main.constant([0.0] * 3), main.input((9, 3)), main.input((3, 5))]
    main.returns(add_while(main, operands, cond, body, types)[2])
    return model


@pytest.mark.parametrize("step", [0, 1, 2])
def test_a_loop_that_fills_a_tensor_list_stays_in_the_plan(step):
    model, feeds = running_sums(step), floats(np.arange(27).reshape(9, 3), np.arange(15).reshape(3, 5) / 4)
    oracles.check_model(model, [feeds])
    loaded = strida.load(model.to_bytes())
    loaded(*feeds)
    assert loaded.last_run.host_steps == (step != 1)  # other steps change the list's length


def test_nested_loops():
    model = ModelBuilder()
    main, outer, inner = model.main, model.subgraph(), model.subgraph()
    inner.returns(binary(inner, "MUL", inner.input((1,)), inner.constant([2.0])))
    (doubled,) = add_while(outer, [outer.input((1,))], below(model, 20.0), inner, [((1,),)])
    outer.returns(binary(outer, "ADD", doubled, outer.constant([1.0])))
    main.returns(*add_while(main, [main.input((1,))], below(model, 30.0), outer, [((1,),)]))
    oracles.check_model(model, [floats([3]), floats([25])])


def test_composite():
    model = ModelBuilder()
    main, definition = model.main, model.subgraph()
    x = definition.input((3,))
    definition.returns(binary(definition, "MUL", x, definition.apply("LOGISTIC", [x], shape=(3,)), (3,)))
    settings = table("StableHLOCompositeOptions", name="swish", decompositionSubgraphIndex=1, compositeAttributes=[0])
    main.returns(main.apply("STABLEHLO_COMPOSITE", [main.input((3,))], settings, (3,)))
    oracles.check_model(model, [floats([1, -2, 3])])


@pytest.mark.parametrize("computed", [False, True])
def test_variables_last_from_run_to_run(computed):
    model = with_variable(computed)
    main = model.main
    variable = handle(main)
    before = main.apply("READ_VARIABLE", [variable], shape=(1,))
    main.returns(before, accumulate(main, variable, main.input((1,))))
    oracles.check_model(model, [floats([1]), floats([10]), floats([100])])


def test_variables_are_the_models_state():
    builder = with_variable()
    builder.main.returns(accumulate(builder.main, handle(builder.main), builder.main.input((1,))))
    model = strida.load(builder.to_bytes())
    model(*floats([2]))
    assert model.state["total"] == 7
    model.reset_state()
    assert model(*floats([1])) == 6


def test_quantized_variable():
    model, scale = ModelBuilder(), {"dtype": "int8", "quantization": scaled(0.1, -3)}
    main, setup = model.main, model.subgraph()
    start = setup.constant(np.int8([-3, -3]), quantization=scale["quantization"])
    setup.operator("ASSIGN_VARIABLE", [handle(setup), start], [])
    main.operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=setup.index))
    variable = handle(main)
    main.returns(main.apply("READ_VARIABLE", [variable], shape=(2,), **scale))
    main.operator("ASSIGN_VARIABLE", [variable, main.input((2,), **scale)], [])
    oracles.check_model(model, [[np.int8([1, 2])], [np.int8([3, 4])]])


def test_a_branch_assigns_a_variable():
    model = with_variable()
    main, then, otherwise = model.main, model.subgraph(), model.subgraph()
    then.returns(accumulate(then, handle(then), then.input((1,))))
    otherwise.returns(otherwise.apply("NEG", [otherwise.input((1,))], shape=(1,)))
    chosen = main.apply("IF", [main.input((), "bool"), main.input((1,))], branches(then, otherwise), (1,))
    main.returns(chosen, main.apply("READ_VARIABLE", [handle(main)], shape=(1,)))
    oracles.check_model(model, [[np.array(flag), *floats([2])] for flag in (True, False, True)])


def test_a_loop_assigns_a_variable_that_it_is_handed():
    model, resource = with_variable(), ((), "resource")
    main, body = model.main, model.subgraph()
    count, variable = body.input((1,)), body.input(*resource)
    accumulate(body, variable, count)
    body.returns(binary(body, "ADD", count, body.constant([1.0])), variable)
    operands = [main.input((1,)), handle(main)]
    last, _ = add_while(main, operands, below(model, 4.0, resource), body, [((1,),), resource])
    main.returns(last, main.apply("READ_VARIABLE", [handle(main)], shape=(1,)))
    oracles.check_model(model, [floats([1]), floats([8]), floats([3])])
