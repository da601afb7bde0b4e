"""A mask that follows from positions is computed inside the attention kernel, on every device."""

import numpy as np
import pytest

import strida
from strida.ir.sizes import evaluate
from tests.gpu.support import H100, kernels_for
from tests.support import assert_same, onnxruntime_answers, parse, random

_NUMBERS = {
    "zero": np.array(0),
    "one": np.array(1),
    "column": np.array([1]),
    "middle": np.array([1, 2]),
    "nothing": np.float32(0),
    "lowest": np.finfo(np.float32).min,
}
_POSITIONS = """length = Shape<start=2, end=3>(q) count = Squeeze(length) at = Range(zero, count, one)
    down = Unsqueeze(at, column) padding = Unsqueeze(seen, middle)"""
_SPELLED = "t = Transpose<perm=[0, 1, 3, 2]>(q) r = MatMul(q, t) m = Add(r, mask) p = Softmax(m) y = MatMul(p, q)"
BODIES = {
    "causal": "y = Attention<is_causal=1>(q, q, q)",
    "causal and padded": f"""{_POSITIONS} every = Shape<end=3>(q) shape = Concat<axis=0>(every, length)
        mask = Expand(padding, shape) y = Attention<is_causal=1>(q, q, q, mask)""",
    "compared": f"{_POSITIONS} later = Less(down, at) mask = Where(later, lowest, nothing) {_SPELLED}",
    "compared and padded": f"""{_POSITIONS} earlier = LessOrEqual(at, down) both = And(earlier, padding)
        mask = Where(both, nothing, lowest) {_SPELLED}""",
    "triangle and padded": f"""{_POSITIONS} square = Concat<axis=0>(length, length) full = Expand(lowest, square)
        upper = Trilu(full, one) mask = Where(padding, upper, lowest) {_SPELLED}""",
    "sliding window": """length = Shape<start=2, end=3>(q) batch = Shape<end=1>(q) total = Cast<to=6>(length)
        less = Sub(length, one) each = Expand(less, batch) last = Cast<to=6>(each)
        moved = Transpose<perm=[0, 2, 1, 3]>(q) x = Reshape(moved, joined)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, local_window_size=21>(
            x, x, x, "", "", last, total)""",
}


def masked(body, length="s"):
    text = f"g (float[b, 2, {length}, 16] q, bool[b, {length}] seen) => (float[] y) {{ {body} }}"
    return parse(text, opset=23, joined=np.array([0, 0, 32]), **_NUMBERS)


def call(length):
    return {"q": random(3, 2, length, 16), "seen": np.arange(length) < np.array([[length], [length // 2], [1]])}


@pytest.mark.parametrize("length", ["s", 1500])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_mask_of_positions_takes_no_memory(body, length):
    data = masked(body, length)
    model = strida.load(data, threads=2)
    for feeds in map(call, [5, 70, 1500] if length == "s" else [length]):
        assert_same(model.run(feeds)["y"], onnxruntime_answers(data, feeds)[0])
    assert model.last_run.memory_bytes < 1500 * 1500
    for half in (None, "float16"):
        groups = [group for _, group in kernels_for(H100, data, call(1500), half)]
        sizes = [x.buffer.size for group in groups for x in group.tensors]
        assert sizes and max(evaluate(size, {"b": 3, "s": 1500}) for size in sizes) < 1500 * 1500


def test_long_keys_and_values_may_be_copied_by_head():
    text = """g (float[1, 300, 32] x) => (y) {
        q = MatMul(x, a)  k = MatMul(x, b)  v = MatMul(x, c)
        y = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(q, k, v)
    }"""
    data = parse(text, opset=23, a=random(32, 64) / 6, b=random(32, 32) / 6, c=random(32, 32, seed=1) / 6)
    model, feeds = strida.load(data), {"x": random(1, 300, 32)}
    assert_same(model.run(feeds)["y"], onnxruntime_answers(data, feeds)[0])
