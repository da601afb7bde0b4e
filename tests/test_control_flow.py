"""Branches and loops: which run natively, what they give, and what they log."""

import logging

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.runtime.model import session_of
from tests.support import DEVICES, assert_same, check, parse, random, single

NESTED = parse("""
    g (int64 n, float[3] x) => (float[3] y) <bool yes = {1}, int64 one = {1}> {
        outer = Exp(x)
        y = Loop (n, yes, x) <body = b (int64 i, bool go, float[3] v) => (bool on, float[3] u) {
            on = Identity(go)  first = Less(i, one)
            u = If (first) <then_branch = p () => (float[3] a) { a = Add(v, outer) },
                            else_branch = q () => (float[3] c) { c = Mul(v, x) }> }> }""")


def trips(*counts, **feeds):
    return [{"n": np.array(count), **feeds} for count in counts]


def test_nested_flow_runs_natively():
    model = check(NESTED, *trips(3, 0, 1, 2, 5, x=random(3)))
    assert (model.last_run.host_steps, model.last_run.kernels_compiled) == (0, 0)


def test_carried_values_change_together():
    text = """g (int64 n, float[2,2] x) => (float[] p, float[] q, float[] r) <bool yes = {1}> {
        y = Neg(x)  z = Exp(x)
        p, q, r = Loop (n, yes, x, y, z) <body = b (int64 i, bool go, float[2,2] a, float[2,2] b, float[2,2] c)
            => (bool on, float[2,2] d, float[2,2] e, float[2,2] f) {
                on = Identity(go)  d = Transpose(b)  e = Identity(c)  f = MatMul(a, x) }> }"""
    assert check(parse(text), *trips(2, 3, 0, 1, 4, x=random(2, 2))).last_run.host_steps == 0


def test_a_loop_that_stops_early_stacks_only_the_trips_it_made():
    text = """g (int64 n, float x) => (float y, float[] all) <bool yes = {1}, float limit = {20}> {
        y, all = Loop (n, yes, x) <body = b (int64 i, bool go, float v) => (bool on, float u, float s) {
            u = Add(v, v)  on = Less(u, limit)  s = Neg(v) }> }"""
    check(parse(text), *trips(2, 100, 1, x=np.array(1, np.float32)))


@pytest.mark.parametrize(("limit", "host_steps"), [(0, 1), (1, 0), (5, 0)])
def test_a_carried_value_may_start_as_a_stand_in_of_another_rank(limit, host_steps):
    text = """g (float[3] x) => (y, last) <bool yes = {1}, float nothing = {0}> {
        y, last = Loop (n, yes, x, nothing) <body = b (int64 i, bool go, float[3] v, unread) => (on, u, latest) {
            on = Identity(go)  step = Cast<to = 1>(i)  u = Add(v, step)  latest = Mul(v, x) }> }"""
    assert check(parse(text, n=limit), {"x": random(3)}).last_run.host_steps == host_steps


def test_a_flag_may_be_a_scalar_or_a_vector_where_that_cannot_show():
    text = """g (int64 n, float x) => (y) <bool yes = {1}, bool start = {0}, bool[1] no = {0}, float most = {9}> {
        y, unread = Loop (n, yes, x, start) <body = b (int64 i, bool go, float v, flag) => (on, u, next) {
            u = Add(v, v)  small = Less(u, most)
            done = If (small) <then_branch = p () => (a) { a = Or(flag, no) },
                               else_branch = q () => (c) { c = Identity(yes) }>
            still = Not(done)  on = Or(still, no)  next = Or(done, no) }> }"""
    model = check(parse(text), *trips(2, 0, 1, 9, x=np.array(1, np.float32)))
    assert model.last_run.host_steps == 0


def test_branches_that_differ_in_rank_keep_it_where_it_shows():
    text = """g (float x) => (y) <float zero = {0}, float[1] one = {1}> {
        negative = Less(x, zero)
        r = If (negative) <then_branch = p () => (a) { a = Add(x, one) }, else_branch = q () => (c) { c = Neg(x) }>
        y = Mul(r, x) }"""
    check(parse(text), *({"x": np.array(x, np.float32)} for x in (-2, 3)))


def test_scan_along_any_axis_in_either_direction():
    text = """g (float[2] start, float[2,n] x) => (float[] y, float[] all) {
        y, all = Scan (start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[1], body = b (float[2] v, float[2] item) => (float[2] u, float[2] s) {
                t = Tanh(v)  u = Add(t, item)  s = Neg(u) }> }"""
    model = check(parse(text), *({"start": random(2), "x": random(2, n)} for n in (4, 1, 7)))
    assert (model.last_run.host_steps, model.last_run.resize) == (0, "resized")


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_run_natively(op, gates):
    model, feeds = single(op, random(6, 2, 3), random(1, 5 * gates, 3), random(1, 5 * gates, 5), hidden_size=5)
    assert check(model, feeds).last_run.host_steps == 0


def counting():
    (y,) = E.while_loop(lambda v: v < 100_000, lambda v: (v + 1,), (E.input("x", ()),))
    return strida.build({"y": y})


def test_flops_follow_the_path_taken():
    model = counting()
    for start in (0, 99_990, 100_000):
        assert model(start) == 100_000
        assert (model.last_run.flops, model.last_run.host_steps) == (100_000 - start, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_branch_that_is_never_taken_may_be_invalid(device):
    text = """g (bool flag, float[4] x) => (float[] y) <int64[1] shape = {5}> {
        y = If (flag) <then_branch = p () => (float[] a) { a = Neg(x) },
                       else_branch = q () => (float[] b) { b = Reshape(x, shape) }> }"""
    model = strida.load(parse(text), device=device)
    with pytest.raises(strida.ModelError, match="Reshape"):
        model(False, random(4))
    assert_same(model(True, random(4)), -random(4))


@pytest.mark.parametrize("device", DEVICES)
def test_the_log_shows_the_stack_of_subgraphs(device, caplog):
    model = strida.load(NESTED, device=device)
    quiet = model(2, random(3))
    assert not caplog.messages
    with caplog.at_level(logging.DEBUG, "strida.flow"):
        assert_same(model(2, random(3)), quiet)
    assert caplog.messages == [
        *["Call to $1 (body)", "  Call to $2 (then)", "  Return from $2", "Return from $1"],
        *["Call to $1 (body)", "  Call to $3 (else)", "  Return from $3", "Return from $1"],
    ]
    model(2, random(3))
    assert (model.last_run.host_steps, model.last_run.resize) == (0, "none")


def test_the_log_of_a_while_loop(caplog):
    with caplog.at_level(logging.DEBUG, "strida.flow"):
        counting()(99_999)
    assert [line.split()[-1] for line in caplog.messages if "Call" in line] == ["(cond)", "(body)", "(cond)"]


@pytest.mark.parametrize("inner", ["w", "carried"])
@pytest.mark.parametrize("trips", [0, 3])
def test_a_weight_that_a_loop_only_hands_on_is_still_a_constant(inner, trips):
    data = parse(
        f"""g (float[1, 8] x) => (float[1, 8] y, float[8, 8] same) {{
            same, y = Loop(trips, going, w, x) <body = b (int64 i, bool c, float[8, 8] {inner}, float[1, 8] v)
                => (bool again, float[8, 8] kept, float[1, 8] next)
                {{ again = Identity(c) kept = Identity({inner}) next = MatMul(v, {inner}) }}>
        }}""",
        trips=np.int64(trips),
        going=True,
        w=(w := random(8, 8)),
    )
    model, x = strida.load(data), random(1, 8)
    y, same = model(x)
    assert_same(y, x @ np.linalg.matrix_power(w, trips))
    assert_same(same, w)
    assert any(step.kernel.startswith("gemm") for p in session_of(model).compiled.programs() for step in p.steps)
