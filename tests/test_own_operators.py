"""`operators=` of `strida.load`, and calls of Python during a run."""

import pickle

import numpy as np
import onnx
import pytest

import strida
from strida import expr as E
from strida.runtime.model import session_of
from strida.tools import export
from tests.support import DEVICES, assert_same, onnxruntime_answers, parse, random

X, W = random(3, 8), random(8, 8)


def model_with(text, **weights):
    model = onnx.load_from_string(parse(text, 17, **weights))
    model.opset_import.add(domain="my", version=1)
    return model.SerializeToString()


SCALED = model_with("g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w) y = my.Scale<by = 2.0>(p, w) }", w=W)


def test_a_definition_fuses_saves_pickles_and_exports(tmp_path):
    operators = {"my::Scale": lambda x, w, by: x * by + w[0] * float(w.numpy().max())}
    wanted = X @ W * 2 + W[0] * W.max()
    models = [strida.load(SCALED, operators=operators, device=device) for device in DEVICES]
    for model in [*models, pickle.loads(pickle.dumps(models[0]))]:
        assert_same(model(X), wanted)
        assert model.last_run.host_steps == 0
    assert len(strida.tools.profile(models[0], {"x": X}, runs=1).steps) == 1
    saved = models[0].to_bytes()
    assert_same(onnxruntime_answers(saved, {"x": X})[0], wanted)
    assert [list(x.dims) for x in onnx.load_from_string(saved).graph.initializer].count([8, 8]) == 1
    export(models[0], tmp_path)
    assert list(tmp_path.glob("*.h"))


def test_a_definition_sees_the_shapes_that_the_model_computes():
    seen = []

    def halves(x, omitted, shift):
        seen.append((x.shape, omitted))
        return E.split(x + shift, 2, -1)

    text = """g (float[n, 8] x) => (float[n, 2, 1] y) {
        size = Shape<end = 1>(x)
        shape = Concat<axis = 0>(size, rest)
        heads = Reshape(x, shape)
        a, b = my.Halves(heads, "", one)
        c = Mul(a, b)
        d = Reshape(c, shape)
        e, y = my.Halves(d, "", one) }"""
    model = strida.load(model_with(text, rest=[2, -1], one=np.float32(1)), operators={"my::Halves": halves})
    assert seen == [(("n", 2, 4), None), (("n", 2, 2), None)]
    a, b = np.split(X.reshape(3, 2, 4) + 1, 2, -1)
    assert_same(model(X), (a * b + 1)[..., 1:])


def test_definitions_apply_inside_subgraphs_and_to_standard_operators():
    text = """g (float[n, 8] x, int64 trips) => (float[n, 8] y) {
        t = Tanh(x)
        v = Loop(trips, "", x) <body = b (int64 i, bool c, float[n, 8] a) => (bool d, float[n, 8] b) {
            d = Identity(c)
            b = my.Mix(a, t) }>
        y = my.Mix(v, t) }"""
    operators = {"my::Mix": lambda a, b: a * 2 + b, "Tanh": lambda x: E.op("Tanh", x) + 1}
    assert_same(strida.load(model_with(text), operators=operators)(X, 2), X * 8 + (np.tanh(X) + 1) * 7)


@pytest.mark.parametrize(
    ("nodes", "rank", "wanted"),
    [
        ("s = SequenceConstruct(x, x) c = ConcatFromSequence<axis = 0>(s) y = my.Twice(c)", 2, np.r_[X, X] * 2),
        ("s = SplitToSequence<axis = 1, keepdims = 0>(x) c = SequenceAt(s, two) y = my.Twice(c)", 1, X[:, 2] * 2),
        ('y = Loop(two, "", x) <body = b (i, c, a) => (d, e) { d = Identity(c) e = my.Twice(a) }>', None, X * 4),
        ("y = Scan(x) <num_scan_inputs = 1, body = b (a) => (e) { e = my.Twice(a) }>", None, X * 2),
        (
            """s = SequenceEmpty()
            t = Loop(two, "", s) <body = b (i, c, a) => (d, e) { d = Identity(c) e = SequenceInsert(a, x) }>
            c = ConcatFromSequence<axis = 0>(t)
            y = my.Twice(c)""",
            None,
            np.r_[X, X] * 2,
        ),
    ],
    ids=["joined", "picked", "loop", "scan", "collected"],
)
def test_types_are_found_through_sequences_and_bodies_that_declare_none(nodes, rank, wanted):
    def twice(x):
        assert x.dtype == np.float32 and (rank is None or x.ndim == rank)
        return x * 2

    model = model_with(f"g (float[n, 8] x) => (float[] y) {{ {nodes} }}", two=np.int64(2))
    assert_same(strida.load(model, operators={"my::Twice": twice})(X), wanted)


def test_a_dotted_name_and_an_input_that_is_no_tensor_are_explained():
    with pytest.raises(strida.InputError, match="write it as 'my::Scale'"):
        strida.load(SCALED, operators={"my.Scale": abs})
    with pytest.raises(strida.UnsupportedError, match="'s' is a sequence"):
        strida.load(model_with("g (seq(float[2]) s) => (float[2] y) { y = my.A(s) }"), operators={"my::A": abs})


def test_a_changed_definition_meets_no_cached_code_and_the_same_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")
    table = np.zeros(8, "float32")
    for value, is_new in [(1, True), (2, True), (1, False)]:
        table[-1] = value  # neither the function's code nor its closure's identity changes
        model = strida.load(SCALED, operators={"my::Scale": lambda x, w, by: x + table})
        assert_same(model(X), X @ W + table)
        assert ("executor" in vars(session_of(model).compiled)) == is_new
    for function in (np.sin, np.cos):
        model = strida.load(SCALED, operators={"my::Scale": lambda x, w, by, f=function: E.call_python(f, x, like=x)})
        assert_same(model(X), function(X @ W))


def words_and_lengths(lines):
    words = [word for line in lines for word in line.split()]
    return words, [len(word) for word in words]


def test_python_runs_as_a_host_step_on_strings_too(tmp_path):
    text = """g (string[n] x) => (string[m] words, int64[m] y) {
        words, lengths = my.Words(x)
        doubled = Add(lengths, lengths)
        y = my.Next(doubled) }"""
    operators = {
        "my::Words": lambda x: E.call_python(words_and_lengths, x, like=[([None], str), ([None], "int64")]),
        "my::Next": lambda x: x + 1,
    }
    model = strida.load(model_with(text), operators=operators)
    for each in (model, pickle.loads(pickle.dumps(model))):
        words, y = each(["a few", "words"])
        assert (words.tolist(), y.tolist(), each.last_run.host_steps) == (["a", "few", "words"], [3, 7, 11], 1)
    with pytest.raises(strida.UnsupportedError, match="calls a Python function"):
        model.save(tmp_path / "m.onnx")
    x = E.input("x", (2,))
    with pytest.raises(strida.UnsupportedError, match="CallPython"):
        export(strida.build({"y": E.call_python(np.sin, x, like=x)}), tmp_path)


def test_python_is_called_in_each_trip_and_each_run_even_on_constants():
    counter = iter(range(1, 100))
    (total,) = E.while_loop(lambda x: x < 5, lambda x: x + E.call_python(lambda _: next(counter), 0, like=x), 0)
    model = strida.build({"total": total})
    assert [model(), model()] == [1 + 2 + 3, 4 + 5]


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        (lambda x, w: x, 'Scale "y": its definition raised TypeError.*by'),
        (lambda x, w, by: None, "1 output.*returned None"),
        (lambda x, w, by: x + E.input("other", ()), "makes the input 'other'"),
        (lambda x, w, by: x @ w[:3], 'Scale "y": MatMul'),
        (lambda x, w, by: E.call_python(lambda a: a.fill(0), x, like=x), "ValueError.*read-only"),
        (lambda x, w, by: E.call_python(lambda a: a[:, :2], x, like=x), r"returned float32 \[3, 2\]"),
        (lambda x, w, by: E.call_python(np.sin, x, like=(x.shape, "int32")), "declared to return int32"),
        (lambda x, w, by: E.call_python(np.sin, x, like=(3, 8)), "like is an expression"),
        (3, "operators maps names to functions"),
    ],
)
def test_a_bad_definition_is_named(definition, words):
    with pytest.raises(strida.StridaError, match=words):
        strida.load(SCALED, operators={"my::Scale": definition})(X)


def test_the_operators_that_are_still_missing_are_listed():
    text = "g (float[2] x) => (float[2] y) { a = my.A(x) b = my.B(a) y = my.C(b) }"
    with pytest.raises(strida.UnsupportedError, match=r"my.A \(opset 1\), my.C \(opset 1\)$"):
        strida.load(model_with(text), operators={"my::B": abs})
