"""Exported models whose sizes depend on data, and state that they update in place."""

import subprocess

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.tools import export
from tests.support import assert_same, onnxruntime_answers, parse, random
from tests.tools.export_support import Library, Program, link

ZERO = np.float32(0)
MIXED = [{"x": x} for x in (random(40), -abs(random(40)), abs(random(7)), np.float32([1, -1]))]


def nonzero():
    text = "g (float[n, 5] x) => (y, picked) { r = Relu(x) y = NonZero(r) t = Transpose(y) picked = GatherND(x, t) }"
    return parse(text), [{"x": x} for x in (random(9, 5), -abs(random(3, 5)), abs(random(300, 5)))]


def suppression():
    text = """g (float[1, n, 4] boxes, float[1, 3, n] scores) => (kept, corners) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        numbers = Gather<axis = 1>(kept, two)  corners = Gather<axis = 1>(boxes, numbers) }"""
    model = parse(text, most=[2**63 - 1], overlap=np.float32([0.5]), least=np.float32([0]), two=2)
    starts = random(1, 700, 2) * 30
    boxes, scores = np.concatenate([starts, starts + 2], -1), random(1, 3, 700)
    calls = [(boxes, scores), (boxes, -abs(scores)), (boxes, abs(scores)), (boxes[:, :2], scores[..., :2])]
    return model, [{"boxes": boxes, "scores": scores} for boxes, scores in calls]


def compress():
    text = (
        "g (float[n] x) => (y, total) { m = Greater(x, zero) p = Compress(x, m) y = Softmax(p) total = ReduceSum(p) }"
    )
    return parse(text, zero=ZERO), MIXED


def unique():
    text = "g (float[n] x) => (y, first, inverse, counts) { r = Round(x) y, first, inverse, counts = Unique(r) }"
    return parse(text), [{"x": x} for x in (random(50) + 5, np.ones(9, np.float32), np.arange(2000, dtype=np.float32))]


def slice_up_to_the_largest():
    return parse("g (float[n] x) => (y) { end = ArgMax(x) y = Slice(x, start, end) }", start=[1]), MIXED


def slice_between_inputs():
    model = parse("g (float[12] x, int64[1] start, int64[1] end) => (y) { y = Slice(x, start, end) }")
    ends = (0, 3), (5, 2), (-3, 100)
    return model, [{"x": random(12), "start": np.array([start]), "end": np.array([end])} for start, end in ends]


def best_survivor():
    text = "g (float[n] x) => (y) { m = Greater(x, zero) p = Compress(x, m) y = ArgMin(p) }"
    return parse(text, zero=ZERO), [feeds for feeds in MIXED if feeds["x"].max() > 0]


def branches():
    text = """g (float[n] x) => (y) { total = ReduceSum(x)  positive = Greater(total, zero)
        r = If (positive) <then_branch = p () => (a) { a = Concat<axis = 0>(x, x) },
                           else_branch = q () => (b) { b = ReduceMax(x) }>
        y = Neg(r) }"""
    return parse(text, zero=ZERO), MIXED


def growing_loop():
    text = """g (int64 n, float[2] x) => (y, sums) <bool yes = {1}> {
        y, sums = Loop (n, yes, x) <body = b (int64 i, bool go, float[m] v) => (on, u, s) {
            on = Identity(go)  s = ReduceMax(v)  next = Add(s, x)  u = Concat<axis = 0>(v, next) }> }"""
    return parse(text), [{"n": np.array(n), "x": abs(random(2))} for n in (3, 1, 500)]


def products_of_the_survivors():
    """Large enough for the threads to share."""
    text = """g (float[n, 128] x) => (y) {
        first = Gather<axis = 1>(x, z)  m = Greater(first, zero)
        rows = Compress<axis = 0>(x, m)  y = MatMul(rows, w) }"""
    calls = random(600, 128), -abs(random(5, 128)), abs(random(3, 128))
    return parse(text, z=0, zero=ZERO, w=random(128, 128) / 16), [{"x": x} for x in calls]


CASES = [nonzero, suppression, compress, unique, best_survivor]
CASES += [slice_up_to_the_largest, slice_between_inputs, branches, growing_loop]


def load(source):
    return strida.load(source, device="reference")


def assert_all_same(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("case", CASES)
def test_measured_sizes_match_onnxruntime_within_the_memory_given(case, tmp_path):
    source, calls = case()
    library = Library(load(source), tmp_path)
    for feeds in calls:
        status, results = library.call(feeds)
        assert status == "OK"
        assert_all_same(results, onnxruntime_answers(source, feeds))


@pytest.mark.parametrize(
    ("case", "cpu"),
    [(products_of_the_survivors, "native"), *((case, "neon") for case in (suppression, unique, growing_loop))],
)
def test_measured_sizes_on_threads_and_other_processors(case, cpu, tmp_path):
    source, calls = case()
    program = Program(load(source), tmp_path, cpu)
    for feeds in calls:
        assert_all_same(program.run(feeds, "-t", "3", "-r", "2").values(), onnxruntime_answers(source, feeds))


def test_a_measured_output_needs_room_only_for_what_it_holds(tmp_path):
    library = Library(load(parse("g (float[n] x) => (y) { y = NonZero(x) }")), tmp_path, capacity=2)
    feeds = {"x": [0, 5, 0, 6, 7, 0]}
    assert library.call(feeds, room=23) == ("ERROR_MEMORY", None)
    assert (library.largest, library.shapes) == ([[1, 6]], [[1, 3]])
    assert library.call(feeds, room=24)[1][0].tolist() == [[1, 3, 4]]


def test_growth_beyond_the_capacity_is_an_error(tmp_path):
    source, (feeds, *_) = growing_loop()
    library = Library(load(source), tmp_path, capacity=20)
    for trips in 10, 11, 100, 10**6:
        assert library.call(feeds | {"n": trips}) == ("ERROR_CAPACITY", None)
    feeds["n"] = np.array(9)
    assert_all_same(library.call(feeds)[1], onnxruntime_answers(source, feeds))
    assert library.largest == [[20], [20, 1]]
    assert "beyond the capacity of 20" in Program(library.model, tmp_path, capacity=20).error(feeds | {"n": 10})


def test_data_that_makes_the_model_invalid_is_an_error(tmp_path):
    text = "g (float[n] x) => (y) { m = Greater(x, zero) p = Compress(x, m) y = Add(p, x) }"
    library = Library(load(parse(text, zero=ZERO)), tmp_path)
    assert library.call({"x": [1, 2, -3]}) == ("ERROR_SIZES", None)
    assert library.call({"x": [1, 2, 3]})[1][0].tolist() == [2, 4, 6]


def test_state_is_updated_in_place_and_a_failed_run_undoes_it(tmp_path):
    first = random(500, 64)
    table, rows = E.parameter(first, name="table"), E.input("rows", (2,), "int64")
    new = table.at[rows].add(E.input("values", (2, 64)))
    looked_up = new[E.input("index", (), "int64")]
    model = strida.build({"large": looked_up[looked_up > 1]}, updates={table: new}, device="reference")
    library, wanted = Library(model, tmp_path), first.copy()

    def call(rows, index, room=None):
        status, results = library.call({"rows": rows, "values": np.full((2, 64), 2), "index": index}, room)
        if status == "OK":
            np.add.at(wanted, rows, 2)
            assert_same(results[0], wanted[index][wanted[index] > 1])
        assert_same(library.state.view(np.float32).reshape(first.shape), wanted, rtol=0, atol=0)
        return status

    assert call([3, -1], 3) == call([3, 3], 499) == "OK"
    assert library.workspace_bytes < first.nbytes / 10
    assert call([7, 500], 7) == call([7, 7], 500) == "ERROR_INDEX"
    assert call([7, 8], 7, room=8) == "ERROR_MEMORY"
    assert call([7, 8], 7) == "OK"


def test_the_header_gives_the_scale_and_zero_point(tmp_path):
    text = """g (uint8[4] x) => (y, real) { real = DequantizeLinear(x, a, b) y = QuantizeLinear(real, c, d) }"""
    export(parse(text, a=np.float32(0.1), b=np.uint8(131), c=np.float32(1e-7), d=np.int8(-5)), tmp_path)
    (tmp_path / "main.c").write_text("""
        #include "model.h"
        int main(void) {
            const model_info *x = model_inputs, *y = model_outputs, *real = y + 1;
            return !(x->scale == 0.1f && x->zero_point == 131 && y->scale == 1e-7f && y->zero_point == -5
                && real->scale == 0 && real->zero_point == 0);
        }
    """)
    assert subprocess.run(link(tmp_path, "native", "main.c"), cwd=tmp_path).returncode == 0
