"""Symbolic sizes and regions, against brute force."""

import itertools
import operator
from random import Random

import numpy as np

from strida.ir import guards
from strida.ir.regions import Region, common_shape, compose
from strida.ir.sizes import evaluate, exact_quotient, hint, maximum, never_negative, product, symbol

FIRST_CALL = {"a": 4, "b": 6}
CALLS = [{"a": a, "b": b} for a, b in itertools.product([2, 3, 4, 7], [2, 5, 6])]
SYMBOLS = [symbol(name, value) for name, value in FIRST_CALL.items()]


def random_size(rng, depth):
    """A size, and its value in each call."""
    if not depth:
        size = rng.choice([*SYMBOLS, rng.randint(-3, 9), rng.randint(2, 4)])
        return size, [call.get(str(size), size) for call in CALLS]
    (a, lefts), (b, rights) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    dividing = [operator.floordiv, operator.floordiv, operator.mod] if all(rights) else []
    op = rng.choice([operator.add, operator.sub, operator.mul, max, *dividing])
    return maximum([a, b]) if op is max else op(a, b), list(map(op, lefts, rights))


def admitted(recorded):
    return [call for call in CALLS if all(guard.holds(call) for guard in recorded.guards)]


def test_arithmetic_on_sizes():
    rng = Random(0)
    for _ in range(1500):
        size, values = random_size(rng, rng.randint(1, 4))
        assert [evaluate(size, call) for call in CALLS] == values
        assert hint(size) == evaluate(size, FIRST_CALL)
        assert min(values) >= 0 or not never_negative(size)


def test_a_product_divides_by_its_factors():
    rng = Random(1)
    for _ in range(500):
        (a, _), (b, _) = random_size(rng, 2), random_size(rng, 2)
        assert b == 0 or exact_quotient(a * b, b) == a


def test_an_answer_holds_wherever_its_guards_do():
    rng = Random(2)
    questions = [(guards.equal, operator.eq), (guards.less, operator.lt), (guards.at_most, operator.le)]
    for ask, truth in questions * 300:
        (a, _), (b, _) = random_size(rng, 2), random_size(rng, 1)
        with guards.recording() as recorded:
            answer = ask(a, b)
        assert FIRST_CALL in admitted(recorded)
        assert all(truth(evaluate(a, call), evaluate(b, call)) == answer for call in admitted(recorded))


def positions(region, call):
    found = np.array([evaluate(region.offset, call)])
    for size, stride in region.axes:
        found = np.add.outer(found, np.arange(evaluate(size, call)) * evaluate(stride, call)).ravel()
    return found


def regrouped(rng, factors):
    """A shape whose sizes are products of the factors, in another order half of the time."""
    factors = rng.sample(factors, len(factors)) if rng.random() < 0.5 else factors
    cuts = [0, *sorted(rng.randint(0, len(factors)) for _ in range(rng.randint(0, 3))), len(factors)]
    return [product(factors[start:stop]) for start, stop in itertools.pairwise(cuts)]


def random_view(rng, shape):
    axes, offset = [], 0
    for size, stride in Region.dense(shape).axes:
        whole = (size, 0, 1)
        parts = [(size - 1, 1, 1), (size - 1, 0, 1), (size // 2, 1, 2), (1, size - 1, 0)] if size != 1 else []
        count, start, step = rng.choice([whole] * 8 + [(size, size - 1, -1), (2, 0, 0), *parts])
        axes.append((count, stride * step))
        offset += start * stride
    return Region.of(rng.sample(axes, len(axes)), offset)


def test_an_offset_that_is_zero_only_in_the_first_call():
    inner, outer = Region.dense((2, 9)).permuted([1, 0]), Region((), (), SYMBOLS[0] - 4)
    with guards.recording() as recorded:
        both = compose(outer, inner)
    assert all(guard.holds({"a": 5}) for guard in recorded.guards) and evaluate(both.offset, {"a": 5}) == 9


def test_regions():
    rng, composed = Random(3), 0
    for _ in range(1000):
        inner = random_view(rng, [rng.choice([2, 3, 4, 6, *SYMBOLS]) for _ in range(rng.randint(1, 3))])
        factors = [part for size in inner.shape for part in {4: [2, 2], 6: [2, 3]}.get(size, [size])]
        shape = regrouped(rng, factors)
        outer, size = random_view(rng, shape), product(shape)
        with guards.recording() as recorded:
            both, back, reshaped = compose(outer, inner), outer.inverse(size), inner.reshaped(shape)
            if (common := common_shape([inner], tuple(shape))) is not None:
                assert inner.reshaped(common) and Region.dense(shape).reshaped(common)
        composed += both is not None
        for call in admitted(recorded):
            visited, picked = positions(inner, call), positions(outer, call)
            assert np.array_equal(positions(inner.merged(), call), visited)
            assert reshaped is None or np.array_equal(positions(reshaped, call), visited)
            assert both is None or np.array_equal(positions(both, call), visited[picked])
            assert back is None or np.array_equal(picked[positions(back, call)], np.arange(visited.size))
    assert composed > 500


def test_deeply_nested_sizes_stay_small():
    size, number = symbol("n", 1000), 777
    for _ in range(200):
        size, number = size // 2 + size // 3 + 50, number // 2 + number // 3 + 50
    assert len(str(size)) < 500
    assert evaluate(size, {"n": 777}) == number
