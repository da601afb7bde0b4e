"""Sizes that depend on data stay inside one plan."""

import numpy as np
import pytest

import strida
from strida.runtime.model import session_of
from tests.support import DEVICES, check, parse, random

ZERO, ONE = np.array([0]), np.array([1])
BRANCHES = """then_branch = t () => (float[] a) { a = Concat<axis=0>(x, x) },
    else_branch = e () => (float[] b) { b = Slice(x, zero, one) }"""
GROWTH = """body = b (int64 i, bool going, float[] old) => (bool on, float[] new) {
    on = Identity(going) last = ReduceSum(old) new = Concat<axis=0>(old, last) }"""
POSITIVE = "keep = Greater(x, nought)"
COUNT = f"{POSITIVE} ones = Cast<to=7>(keep) count = ReduceSum(ones)"
BODIES = {
    "NonZero": f"{POSITIVE} at = NonZero(keep) f = Cast<to=1>(at) y = Neg(f)",
    "Compress": f"{POSITIVE} some = Compress(x, keep) e = Exp(some) y = Concat<axis=0>(e, x)",
    "Unique": "r = Round(x) distinct = Unique(r) y = Mul(distinct, distinct)",
    "Slice": f"{COUNT} some = Slice(x, zero, count) y = CumSum(some, axis)",
    "Range": f"{COUNT} n = Squeeze(count) r = Range(axis, n, step) y = Cast<to=1>(r)",
    "Expand": f"{COUNT} total = ReduceSum(x) y = Expand(total, count)",
    "If": f"total = ReduceSum(x) c = Greater(total, nought) chosen = If(c) <{BRANCHES}> y = Neg(chosen)",
    "Loop": f"{COUNT} trips = Squeeze(count) grown = Loop(trips, yes, x) <{GROWTH}> y = Neg(grown)",
}
WEIGHTS = {"zero": ZERO, "one": ONE, "nought": np.float32(0), "axis": 0, "step": 1, "yes": True}


def check_in_one_plan(data, calls, device):
    model = check(data, *calls, devices=[device])
    if device != "reference":
        assert model.last_run.host_steps == 0 and len(session_of(model).compiled.programs()) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", ["some", "none"])
@pytest.mark.parametrize("name", BODIES)
def test_any_count_takes_the_same_plan(name, first, device):
    some, none, every, one = random(9) * 2, -abs(random(5)), abs(random(12)), np.float32([-1, 3, -2])
    calls = [some, none, every, one] if first == "some" else [none, one, every, some]
    data = parse(f"g (float[n] x) => (float[] y) {{ {BODIES[name]} }}", **WEIGHTS)
    check_in_one_plan(data, [{"x": x} for x in calls], device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_detector_gathers_what_survives(device):
    data = parse(
        """g (float[1, n, 4] boxes, float[1, 1, n] scores) => (float[] kept, float[] best) {
            picks = NonMaxSuppression(boxes, scores, most, overlap, least) at = Gather<axis=1>(picks, last)
            kept = Gather<axis=1>(boxes, at) best = Gather<axis=2>(scores, at) }""",
        most=[20],
        overlap=np.float32([0.3]),
        least=np.float32([0.1]),
        last=2,
    )
    calls = [{"boxes": random(1, n, 4), "scores": random(1, 1, n) + shift} for n, shift in [(30, 0), (9, -9), (70, 9)]]
    check_in_one_plan(data, calls, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_measured_size_that_broadcasts_only_sometimes(device):
    data = parse(f"g (float[4] x) => (float[] y) {{ {POSITIVE} some = Compress(x, keep) y = Add(some, x) }}", **WEIGHTS)
    model = check(
        data, *({"x": np.float32(x)} for x in ([1, 2, 3, 4], [-1, 5, -1, -1], [4, 3, 2, 1])), devices=[device]
    )
    with pytest.raises(strida.StridaError, match="Add"):
        model(np.float32([1, 1, -1, -1]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_convolution_over_a_measured_number_of_channels(device):
    data = parse(
        f"""g (float[4] x) => (float[] y) {{ {POSITIVE} some = Compress<axis=1>(image, keep)
            filters = Compress<axis=1>(w, keep) y = Conv<pads=[1, 1, 1, 1]>(some, filters) }}""",
        image=random(1, 4, 5, 5),
        w=random(3, 4, 3, 3),
        **WEIGHTS,
    )
    check(data, *({"x": np.float32(x)} for x in ([1, 2, -3, 4], [-1, 5, -1, -1], [4, 3, 2, 1])), devices=[device])
