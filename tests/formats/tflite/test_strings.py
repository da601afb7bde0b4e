"""Strings and hash tables, against LiteRT."""

import numpy as np
import pytest

import strida
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options, schema

WORDS = np.array(["red", "", "grün", "red", "blue", "青"], object)


def type_of(x):
    return "string" if x.dtype == object else x.dtype.name


def as_bytes(x):
    return np.char.encode(x.astype(str)) if x.dtype == object else x


def as_text(x):
    return np.array([text.decode() for text in x.flat], object).reshape(x.shape) if x.dtype.kind in "OS" else x


def check(model, runs):
    data = model.to_bytes()
    expected = oracles.litert(data, [list(map(as_bytes, feeds)) for feeds in runs])
    for engine in (oracles.native, oracles.converted):
        for outputs, wanted in zip(engine(data, runs), expected, strict=True):
            for got, want in zip(outputs, wanted, strict=True):
                np.testing.assert_array_equal(got, as_text(want), engine.__name__, strict=True)


def check_operator(name, first, others, settings, *results, runs=()):
    model = ModelBuilder()
    main = model.main
    inputs = [main.input([-1] * first.ndim, type_of(first)), *map(main.constant, others)]
    outputs = [main.tensor([-1] * rank, dtype) for dtype, rank in results]
    main.operator(name, inputs, outputs, settings)
    main.returns(*outputs)
    check(model, [[x] for x in (first, *runs)])


@pytest.mark.parametrize(
    ("name", "others", "settings", "result"),
    [
        ("EQUAL", [["red"]], None, ("bool", 1)),
        ("NOT_EQUAL", [WORDS[::-1]], None, ("bool", 1)),
        ("GATHER", [[5, 1, 2]], options("Gather"), ("string", 1)),
        ("GATHER_ND", [[[4], [0]]], None, ("string", 1)),
        ("RESHAPE", [[2, -1]], None, ("string", 2)),
        ("SLICE", [[1], [3]], None, ("string", 1)),
        ("STRIDED_SLICE", [[-1], [0], [-2]], options("StridedSlice"), ("string", 1)),
        ("TILE", [[2]], None, ("string", 1)),
        ("SHAPE", [], options("Shape", outType=2), ("int32", 1)),
    ],
)
def test_strings_are_moved_and_compared(name, others, settings, result):
    check_operator(name, WORDS, others, settings, result)


@pytest.mark.parametrize(("length", "skip", "shorter"), [(1, 0, False), (2, 0, True), (3, 2, False), (3, 1, True)])
def test_skip_grams(length, skip, shorter):
    first, second = (np.array([text], object) for text in ("the quick  brown fox jumps over ", "one two three"))
    settings = options("SkipGram", ngramSize=length, maxSkipSize=skip, includeAllNgrams=shorter)
    check_operator("SKIP_GRAM", first, [], settings, ("string", 1), runs=[second])


@pytest.mark.parametrize("values", [WORDS[:5], np.arange(1, 11, dtype="float32").reshape(5, 2)], ids=type_of)
def test_lookup_in_sorted_keys(values):
    results = (type_of(values), values.ndim), ("uint8", 1)
    check_operator("HASHTABLE_LOOKUP", np.arange(-6, 12, dtype="int32"), [[-4, 0, 1, 7, 9], values], None, *results)


def with_table(keys, values, default, fed_default=False):
    """Looks its input up in the second of two tables."""
    model = ModelBuilder()
    main, setup = model.main, model.subgraph()
    key_type, value_type = (getattr(schema.TensorType, type_of(x).upper()) for x in (keys, values))

    def handle(graph, number):
        settings = options("Hashtable", tableId=number, keyDtype=key_type, valueDtype=value_type)
        return graph.apply("HASHTABLE", [], settings, (1,), "resource")

    for number, order in enumerate((-1, 1)):
        content = setup.constant(keys[::order]), setup.constant(values)
        setup.operator("HASHTABLE_IMPORT", [handle(setup, number), *content], [])
    main.operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=setup.index))
    table, wanted = handle(main, 1), main.input((-1, 2), type_of(keys))
    default = main.input((1,), type_of(values)) if fed_default else main.constant(default)
    found = main.apply("HASHTABLE_FIND", [table, wanted, default], None, (-1, 2), type_of(values))
    main.returns(found, main.apply("HASHTABLE_SIZE", [table], None, (1,), "int64"))
    return model


NUMBERS = np.int64([7, -3, 2**40, 7, 0, 5])


@pytest.mark.parametrize("fed_default", [False, True])
@pytest.mark.parametrize(
    ("keys", "values", "strangers"),
    [(WORDS, np.arange(6), ["Red", "re"]), (NUMBERS, WORDS[::-1], [-9, 6, 8, 2**41])],
    ids=["from strings", "to strings"],
)
def test_hash_tables(keys, values, strangers, fed_default):
    default, wanted = np.array(["?"] if values.dtype == object else [-7], values.dtype), np.append(keys, strangers)
    runs = [[x, default][: 1 + fed_default] for x in (wanted.reshape(-1, 2), wanted[None, -2:])]
    check(with_table(keys, values, default, fed_default), runs)


def test_a_table_is_no_state_and_takes_bytes_as_litert_does():
    model = strida.load(with_table(WORDS, np.arange(6), np.int64(-1)).to_bytes())
    for words in ([["grün".encode(), b"\xff"]], np.array([["grün".encode(), b"\xff"]], object)):
        assert model(words)[0].tolist() == [[2, -1]]
    assert not model.state


def test_strings_that_overrun_their_buffer():
    model = ModelBuilder()
    model.main.returns(model.main.constant(np.int32([1, 12, 99]), (1,), "string"))
    with pytest.raises(strida.ModelError, match=r"the strings of .* do not fit"):
        strida.load(model.to_bytes())
