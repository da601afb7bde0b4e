import numpy as np
import pytest

import strida
from tests.support import DEVICES, check, parse, random


@pytest.mark.parametrize(
    ("split", "weights"),
    [
        ("SplitToSequence <axis = 1> (x)", {}),
        ("SplitToSequence <axis = -1, keepdims = 0> (x)", {}),
        ("SplitToSequence <axis = 1> (x, parts)", {"parts": np.int64(4)}),
        ("SplitToSequence <axis = 1> (x, parts)", {"parts": np.int64([0, 5, 1])}),
    ],
)
def test_split_edit_and_join(split, weights):
    text = f"""g (float[n, 6] x, int64 at) => (y, picked, count) {{
        pieces = {split}
        picked = SequenceAt (pieces, at)
        longer = SequenceInsert (pieces, picked, at)
        shorter = SequenceErase (longer)
        same = Identity (shorter)
        count = SequenceLength (same)
        y = ConcatFromSequence <axis = -1> (same)
    }}"""
    check(parse(text, **weights), *({"x": random(n, 6), "at": np.array(at)} for n, at in [(2, 1), (1, -1), (3, 0)]))


@pytest.mark.parametrize("device", DEVICES)
def test_optionals_and_positions_are_checked(device):
    text = """g (optional(seq(float[])) maybe, int64 at) => (y) {
        items = OptionalGetElement (maybe)
        y = SequenceAt (items, at)
    }"""
    model, items = strida.load(parse(text), device=device), [random(2)]
    assert not np.shares_memory(model(items, 0), items[0])
    with pytest.raises(strida.InputError, match="position 1 is out of range"):
        model(items, 1)
    with pytest.raises(strida.InputError, match="optional is empty"):
        model(None, 0)
