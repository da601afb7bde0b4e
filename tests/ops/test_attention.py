import numpy as np
import pytest

import strida
from tests.ops.test_quantization import codes, scales
from tests.support import DEVICES, assert_same, check, onnxruntime_answers, parse, random, single

MICROSOFT = {"domain": "com.microsoft"}
COS, SIN = np.cos(random(40, 8)), np.sin(random(40, 8))


def check_calls(op, calls, **options):
    """Runs one model with open sizes on each list of inputs."""
    models = [single(op, *inputs, open_sizes=True, **options) for inputs in calls]
    return check(models[0][0], *(feeds for _, feeds in models))


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.4}])
def test_attention_with_a_growing_cache(attributes):
    def inputs(length, past):
        new = [random(2, heads, length, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
        return *new, random(length, past + length), random(2, 2, past, 8, seed=3), random(2, 2, past, 8, seed=4)

    calls = [inputs(3, 0), inputs(1, 3), inputs(1, 4), inputs(1, 7)]
    model = check_calls("Attention", calls, outputs=3, opset=23, **attributes)
    assert model.last_run.resize == "resized"


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((2, 3, 5, 16), {}), ((2, 5, 48), {"num_heads": 3}), ((2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16})],
)
def test_rotary_embedding(shape, attributes, interleaved):
    x, positions = random(*shape), random(2, 5, dtype=np.int64)
    attributes = {"interleaved": interleaved, **attributes}
    check(*single("RotaryEmbedding", x, COS, SIN, positions, constants=[1, 2], opset=23, **attributes))
    check(*single("RotaryEmbedding", x, positions, COS, SIN, **attributes, **MICROSOFT))
    check(*single("RotaryEmbedding", x, np.int64([4]), COS, SIN, **attributes, **MICROSOFT))


PADDINGS = [None, np.int32([5, 2]), np.int32([[1, 1, 0, 1, 0], [0] * 5]), random(2, 3, 5, dtype=np.int32) % 2]


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
def test_multi_head_attention(padding, causal):
    q, k, v, *past = (random(*shape, seed=i) for i, shape in enumerate([(2, 3, 8)] * 3 + [(2, 2, 2, 4)] * 2))
    inputs = q, k, v, random(24), padding, random(1, 2, 3, 5), *past
    model, feeds = single("MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=causal, **MICROSOFT)
    check(model, feeds, atol=2e-3)  # a row that is all padding keeps only what survives adding -10000


@pytest.mark.parametrize(
    "inputs",
    [
        (random(2, 3, 8), random(2, 6, 8), random(2, 6, 10), random(26)),
        (random(2, 1, 8), random(2, 2, 6, 4), random(2, 2, 6, 4, seed=1), random(24)),
    ],
)
def test_cross_attention(inputs):
    check(*single("MultiHeadAttention", *inputs, num_heads=2, scale=0.3, open_sizes=True, **MICROSOFT))


def test_multi_head_attention_shows_its_scores():
    text = """g (float[2,3,8] x, float[2,2,3,3] bias) => (float[2,3,8] y, float[2,2,3,3] scores) {
        y, k, v, scores = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", "", bias)
    }"""
    check(parse(text), {"x": random(2, 3, 8), "bias": random(2, 2, 3, 3)})


def test_packed_projections_equal_separate_ones():
    """onnxruntime takes the packed forms only on a GPU."""
    packed = random(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, part].reshape(2, 3, 8) for part in range(3))
    (want,) = onnxruntime_answers(*single("MultiHeadAttention", q, k, v, num_heads=2, **MICROSOFT))
    for inputs in ([packed], [q, packed[:, :, :, 1:]]):
        model, feeds = single("MultiHeadAttention", *inputs, num_heads=2, **MICROSOFT)
        for device in DEVICES:
            assert_same(strida.load(model, device=device).run(feeds)["out0"], want)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("padding", [*PADDINGS[:2], np.int32([5, 4, 1, 2]), np.int32([[1, 1, 0, 1, 0]] * 2)])
def test_attention_with_its_projection(padding, causal):
    options = {"outputs": 2, "num_heads": 2, "unidirectional": causal, **MICROSOFT}
    past = random(2, 2, 2, 2, 4)
    check(*single("Attention", random(2, 3, 6), random(6, 24), random(24), padding, past, **options))
    inputs = codes(2, 3, 6), codes(6, 24), random(24), scales(), scales() / 4, padding, np.uint8(120), np.uint8(131)
    check(*single("QAttention", *inputs, past, **options))


def test_attention_with_wider_values():
    inputs = random(2, 3, 6), random(6, 28), random(28), None, None, random(2, 1, 3, 3)
    check(*single("Attention", *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], **MICROSOFT))


def step(length, stored, lengths, *extras, packed=False, total=None):
    """The inputs of a GroupQueryAttention with four query heads and two key heads, each 16 wide."""
    batch = len(lengths)
    new = [random(batch, length, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    new = [np.concatenate(new, 2), None, None] if packed else new
    past = [random(batch, 2, stored, 16, seed=seed) for seed in (3, 4)]
    return *new, *past, np.int32(lengths) - 1, np.int32(total or max(lengths)), *extras


GROUPED = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2, **MICROSOFT}


@pytest.mark.parametrize(
    ("extras", "packed", "attributes"),
    [
        ((), False, {}),
        ((), True, {"softcap": 1.5, "scale": 0.5}),
        ((), False, {"local_window_size": 3}),
        ((), False, {"smooth_softmax": 1}),
        ((), False, {"causal": 0}),
        ((COS, SIN), False, {"do_rotary": 1}),
        ((COS, SIN), True, {"do_rotary": 1, "rotary_interleaved": 1}),
        ((None, None, None, None, random(4)), False, {}),
    ],
)
def test_group_query_attention_from_prompt_to_decoding(extras, packed, attributes):
    steps = [(5, 0, [5]), (3, 5, [8]), (1, 8, [9]), (1, 9, [10]), (1, 12, [13])]
    calls = [step(*sizes, *extras, packed=packed) for sizes in steps]
    assert check_calls("GroupQueryAttention", calls, **GROUPED, **attributes).last_run.resize == "resized"


def test_group_query_attention_on_halves():
    inputs = [x.astype(np.float16) if x.dtype == np.float32 else x for x in step(2, 3, [5], COS, SIN)]
    check(*single("GroupQueryAttention", *inputs, do_rotary=1, **GROUPED), rtol=4e-3, atol=4e-3)


def test_group_query_attention_normalises_queries_and_keys():
    """onnxruntime takes these weights only on a GPU, so it is given the normalised inputs instead."""
    q, k, *rest = step(2, 3, [5], COS, SIN)
    weights = random(16), random(16, seed=1)
    heads = [x.reshape(1, 2, -1, 16) for x in (q, k)]
    normal = [x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w for x, w in zip(heads, weights, strict=True)]
    options = {"do_rotary": 1, **GROUPED}
    want = onnxruntime_answers(*single("GroupQueryAttention", *(x.reshape(1, 2, -1) for x in normal), *rest, **options))
    model, feeds = single("GroupQueryAttention", q, k, *rest, *[None] * 5, *weights, **options)
    for device in DEVICES:
        assert_same(strida.load(model, device=device).run(feeds)["out0"], want[0])


def test_lengths_taken_from_the_attention_mask_need_one_plan():
    text = """g (float[B,S,128] x, float[B,2,P,16] k, float[B,2,P,16] v, int64[B,T] mask) => (y, k2, v2) {
        counts = ReduceSum(mask, one)
        last = Sub(counts, one)
        seqlens = Cast<to=6>(last)
        shape = Shape(mask)
        width = Gather(shape, one)
        total = Cast<to=6>(width)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(x, "", "", k, v, seqlens, total)
    }"""

    def feeds(past):
        x, _, _, k, v, *_ = step(1, past, [past + 1], packed=True)
        return {"x": x, "k": k, "v": v, "mask": np.ones((1, past + 1), np.int64)}

    run = check(parse(text, one=np.int64([1])), *map(feeds, (3, 4, 90))).last_run
    assert (run.resize, run.host_steps) == ("resized", 0)


def test_sequence_lengths_are_data():
    calls = [step(1, 12, lengths, COS, SIN, total=9) for lengths in ([9, 4], [1, 9], [6, 9])]
    assert check_calls("GroupQueryAttention", calls, do_rotary=1, **GROUPED).last_run.resize == "none"


def test_group_query_attention_with_positions_and_a_bias():
    calls = [
        step(length, past, [past + length], COS, SIN, positions, random(1, 4, length, past + length))
        for length, past, positions in [(3, 0, np.int64([[2, 7, 4]])), (2, 3, np.int64([[9, 7]]))]
    ]
    calls.append(step(2, 0, [2, 2], COS, SIN, np.int64([[1, 2], [5, 6]]), random(2, 1, 2, 2)))
    check_calls("GroupQueryAttention", calls, do_rotary=1, **GROUPED)


@pytest.mark.parametrize(
    ("inputs", "valid"),
    [
        (step(4, 0, [4, 1], COS, SIN), [4, 1]),
        (step(4, 12, [7, 3], COS, SIN, *[None] * 7, np.int32([4, 2]), total=12), [4, 2]),
    ],
)
def test_padded_queries_leave_the_valid_ones_alone(inputs, valid):
    model, feeds = single("GroupQueryAttention", *inputs, do_rotary=1, local_window_size=2, **GROUPED)
    want = onnxruntime_answers(model, feeds)[0]
    for device in DEVICES:
        got = strida.load(model, device=device).run(feeds)["out0"]
        assert np.isfinite(got).all()
        for entry, count in enumerate(valid):
            assert_same(got[entry, :count], want[entry, :count])


@pytest.mark.parametrize(("lengths", "total"), [([7], 5), ([0], 5), ([9], 9)])
def test_a_length_that_the_cache_cannot_hold_is_refused(lengths, total):
    model, feeds = single("GroupQueryAttention", *step(1, 4, lengths, total=total), **GROUPED)
    for device in DEVICES:
        with pytest.raises(strida.InputError, match="out of range"):
            strida.load(model, device=device).run(feeds)
