"""What inference states must hold at every size, as NumPy and Python show."""

import itertools

import numpy as np
import pytest

import strida
from strida.ir.dtypes import FLOAT32, INT64
from strida.ir.sizes import evaluate, symbols_in
from strida.ops.inference import AbstractValue, infer_node, open_size

N, M = open_size("n"), open_size("m")


def floats(*shape):
    return AbstractValue(FLOAT32, shape)


def ints(*values):
    return AbstractValue(INT64, (len(values),), np.array(values, INT64))


def stated(size):
    return all(atom.text in ("n", "m") for atom in symbols_in(size))


def check(result, oracle):
    """`oracle` gives the true shape for values of n and m, or raises ValueError where they do not fit."""
    accepted = 0
    for n, m in itertools.product([*range(14), 300], repeat=2):
        try:
            wanted = oracle(n, m)
        except ValueError:
            continue
        accepted += 1
        for size, want in zip(result.shape, wanted, strict=True):
            assert not stated(size) or evaluate(size, {"n": n, "m": m}) == want, (result.shape, n, m)
    assert accepted


def test_slices_hold_at_every_length():
    bounds = [0, 1, 5, -1, -3, 2**31 - 1]
    for start, stop, step in itertools.product(bounds, bounds, [1, 2, -1]):
        (y,) = infer_node("Slice", [floats(N, M), ints(start), ints(stop), ints(0), ints(step)], {})
        assert y.shape[1] == M
        # Going backwards from before the first element, ONNX gives that element where Python gives none.
        check(y, lambda n, m, a=start, b=stop, c=step: (len(range(n)[max(a, -n) if c < 0 else a : b : c]), m))


def test_broadcasts_hold_at_every_length():
    for a, b in itertools.product([(N,), (N, 1), (N, M), (M, 7), (3, N)], repeat=2):
        (y,) = infer_node("Add", [floats(*a), floats(*b)], {})

        def oracle(n, m, shapes=(a, b)):
            return np.broadcast_shapes(*([evaluate(size, {"n": n, "m": m}) for size in x] for x in shapes))

        check(y, oracle)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "shape"),
    [
        ("MatMul", [floats(N, M), floats(13, 4)], {}, (N, 4)),
        ("Concat", [floats(N, 2), floats(M, 2)], {"axis": 0}, (N + M, 2)),
        ("Reshape", [floats(N, 4, M, open_size()), ints(3, 4)], {}, (3, 4)),
        ("Squeeze", [floats(N, 3)], {}, None),
        ("Relu", [AbstractValue(FLOAT32, None)], {}, None),
        ("Add", [AbstractValue(FLOAT32, None)] * 2, {}, None),
        ("Reshape", [AbstractValue(FLOAT32, None), ints(2, 3)], {}, (2, 3)),
        ("ReduceSum", [AbstractValue(FLOAT32, None)], {"keepdims": 0}, ()),
        ("Reshape", [floats(N), AbstractValue(INT64, (M,))], {}, None),
    ],
)
def test_what_is_certain_is_stated(op, operands, attributes, shape):
    assert infer_node(op, operands, attributes) == [AbstractValue(FLOAT32, shape)]


def test_sizes_that_depend_on_data_are_new_each_time():
    first, second = (infer_node("NonZero", [floats(N, 3)], {})[0] for _ in range(2))
    assert first.shape[0] == 2 and not stated(first.shape[1]) and first.shape[1] != second.shape[1]
    (resized,) = infer_node("Resize", [floats(1, 2, 3, 4), None, floats(4)], {})
    assert [stated(size) for size in resized.shape] == [False] * 4


def test_only_fixed_integers_are_known():
    assert infer_node("Shape", [floats(N, 3, 4)], {"start": 1})[0].array.tolist() == [3, 4]
    assert infer_node("Shape", [floats(N, 3, 4)], {})[0].array is None
    assert infer_node("Div", [ints(-7, 7), ints(2)], {})[0].array.tolist() == [-3, 3]


def test_a_misfit_at_every_size_is_an_error():
    with pytest.raises(strida.ModelError, match=r"^Add: cannot broadcast \[n, 3\] with \[m, 4\]"):
        infer_node("Add", [floats(N, 3), floats(M, 4)], {})
