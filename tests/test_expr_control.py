import logging

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.expr_support import check_built
from tests.support import DEVICES, random


def calls(name, dtype, *pairs):
    return [({name: np.array(given, dtype)}, [np.array(want, dtype)]) for given, want in pairs]


def test_if_with_branches_that_take_no_inputs():
    x = E.input("x", ())
    y = E.cond(x < 0, lambda: E.const(-100.0), lambda: E.const(100.0))
    check_built({"y": y}, *calls("x", "float32", (-1, -100), (1, 100)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("x", "want", "number", "label"), [(-1, -100, 1, "then"), (1, 100, 2, "else")])
def test_if_logs_one_call_and_one_return(device, x, want, number, label, caplog):
    y = E.cond(E.input("x", ()) < 0, lambda: E.const(-100.0), lambda: E.const(100.0))
    with caplog.at_level(logging.DEBUG, "strida.flow"):
        assert strida.build({"y": y}, device=device)(x) == want
    assert caplog.messages == [f"Call to ${number} ({label})", f"Return from ${number}"]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_add_10_while_under_100(dtype):
    (y,) = E.while_loop(lambda v: v < 100, lambda v: (v + 10,), (E.input("x", (), dtype),))
    model = check_built({"y": y}, *calls("x", dtype, (0, 100), (22, 102), (100, 100)))
    assert model.last_run.host_steps == 0


def test_an_untaken_branch_does_not_run():
    at, table = E.input("at", (), "int64"), E.const([5, 6, 7])
    y = E.cond(at < 3, lambda: table[at], lambda: -1)
    check_built({"y": y}, *calls("at", "int64", (1, 6), (9, -1)))


def test_branches_that_differ_in_shape_or_rank():
    x, array = E.input("x", (2, 3)), np.abs(random(2, 3))
    rows, same = E.cond(x.sum() > 0, lambda: (x[:1], x), lambda: (x, x))
    ragged = E.cond(x.sum() > 0, lambda: x, lambda: x.max())
    assert (rows.shape[1], type(rows.shape[0]) is int, same.shape) == (3, False, (2, 3))
    with pytest.raises(strida.ModelError, match="number of axes"):
        ragged.sum(0)
    outputs = {"rows": rows, "flat": (ragged + 1).flatten(), "total": ragged.sum()}
    up, down = {"x": array}, {"x": -array}
    least = -array.min()
    check_built(outputs, (up, [array[:1], array.ravel() + 1, array.sum()]), (down, [-array, [least + 1], least]))
    check_built({"ragged": ragged}, (up, [array]), (down, [least]), valid=False)


def test_values_that_grow_and_swap():
    n = E.input("n", (), "int64")

    def body(items, a, b):
        return E.concat([items, a[None]]), b, a + b

    items, _, _ = E.while_loop(lambda items, a, b: items.shape[0] < n, body, (E.zeros(0, "int64"), 0, 1))
    check_built({"items": items}, *calls("n", "int64", (6, [0, 1, 1, 2, 3, 5]), (0, []), (1, [0])))


def test_nested_flow_captures_outer_expressions():
    n = E.input("n", (), "int64")
    limit = n + 1

    def collatz_steps(start):
        def step(v, count):
            return E.cond(v % 2 == 0, lambda: v // 2, lambda: 3 * v + 1), count + 1

        return E.while_loop(lambda v, count: v != 1, step, (start, 0))[1]

    _, total = E.while_loop(lambda i, _: i < limit, lambda i, total: (i + 1, total + collatz_steps(i)), (1, 0))
    (first,) = E.while_loop(lambda i: collatz_steps(i) < n, lambda i: i + 1, 1)
    check_built({"total": total}, *calls("n", "int64", (0, 0), (4, 10)))
    check_built({"first": first}, *calls("n", "int64", (0, 1), (8, 6)))


def test_mistakes():
    x, leaked = E.input("x", (2,)), []
    E.cond(x[0] > 0, lambda: leaked.append(x + 1) or x, lambda: x)
    for mistake, message in [
        (lambda: leaked[0] * 2, "inside a branch"),
        (lambda: strida.build({"y": leaked[0]}), "inside a branch"),
        (lambda: E.cond(x > 0, lambda: x, lambda: x), "single value"),
        (lambda: E.cond(True, lambda: x, lambda: (x, x)), "as many"),
        (lambda: E.while_loop(lambda v: v < 9, lambda v: v + 0.5, 0), "starts as int64"),
        (lambda: E.while_loop(lambda v: v < 9, lambda v: (v, v), 0), "returns 2"),
    ]:
        with pytest.raises(strida.ModelError, match=message):
            mistake()
