"""Kinds of model that inference engines are known to get wrong."""

import numpy as np
import pytest

import strida
from tests.support import DEVICES, assert_same, check, onnxruntime_answers, parse, random


def model(inputs, outputs, body, opset=21, **weights):
    """Each output is a name, after its type unless that is float. Python's floats become float32."""
    declared = ", ".join(
        f"{kind or 'float'}[] {name}" for kind, _, name in (x.rpartition(":") for x in outputs.split())
    )
    weights = {name: np.float32(x) if isinstance(x, float) else x for name, x in weights.items()}
    return parse(f"g ({inputs}) => ({declared}) {{ {body} }}", opset, **weights)


def pictures(*shapes):
    return [{"x": random(*shape)} for shape in shapes]


def test_activations_far_out_in_their_tails():
    body = """a = Gelu(x)  b = Gelu <approximate="tanh"> (x)  c = Tanh(x)  d = Sigmoid(x)  e = Softplus(x)
              f = Mish(x)  g = Elu(x)"""
    sizes = np.float32([0, 9, 17, 45, 87, 89, 104, 1e3, 1e5, 1e12, 3])
    check(model("float[n] x", "a b c d e f g", body), {"x": np.concatenate([sizes, -sizes])})


def test_a_vector_after_a_convolution_is_not_always_a_bias():
    body = "c = Conv(x, w)  a = Add(c, row)  d = Conv(x, v)  b = Sub(column, d)  e = Conv(a, w)  f = Mul(row, e)"
    weights = {"w": random(4, 4, 1, 1), "v": random(4, 4, 1, 1, seed=1), "row": random(4), "column": random(4, 1)}
    check(model("float[1,4,4,4] x", "b f", body, **weights), *pictures((1, 4, 4, 4)))


@pytest.mark.parametrize("extra", ["[1,0]", "[1,2]"])
def test_transposed_convolution_with_output_padding(extra):
    body = f"c = ConvTranspose <strides=[2,3], pads=[0,2,1,0], output_padding={extra}> (x, w, b)  y = Relu(c)"
    graph = model("float[1,3,h,w] x", "y", body, w=random(3, 5, 3, 3), b=random(5))
    check(graph, *pictures((1, 3, 4, 5), (1, 3, 1, 2)))


def test_a_threshold_that_keeps_nothing():
    body = """keep = Greater(scores, limit)  kept = Compress <axis=0> (x, keep)  c = Conv(kept, w)
              y = Concat <axis=0> (c, c)  total = ReduceSum(y, first)"""
    graph = model("float[4,2,3,3] x, float[4] scores", "y total", body, limit=0.5, w=random(3, 2, 2, 2), first=[0])
    scores = np.float32([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]])
    check(graph, *({"x": random(4, 2, 3, 3), "scores": row} for row in scores))


def test_branches_of_different_shapes():
    body = """z = If (flag) <then_branch = a () => (float[] p) { p = Conv <strides=[2,2]> (x, w) },
                             else_branch = b () => (float[] q) { q = Neg(x) }>
              y = Relu(z)"""
    graph = model("bool flag, float[1,2,6,6] x", "y", body, w=random(5, 2, 3, 3))
    check(graph, *({"flag": np.array(flag), "x": random(1, 2, 6, 6)} for flag in (True, False, True)))


def test_integer_division_and_remainders():
    body = "a = Div(x, y)  b = Mod(x, y)  c = Mod <fmod=1> (x, y)  d = Div(x, eight)  e = Mod(x, eight)"
    graph = model("int32[n] x, int32[n] y", "int32:a int32:b int32:c int32:d int32:e", body, eight=np.int32(8))
    check(graph, {"x": np.arange(-18, 18, dtype=np.int32), "y": np.resize(np.int32([3, -3, 4, -8, 1]), 36)})


def test_ids_that_differ_only_in_their_high_bits():
    body = "slot = Mod(ids, prime)  y = Gather(table, slot)  same = Equal(ids, five)"
    graph = model("int64[n] ids", "y bool:same", body, prime=13, five=5, table=random(13, 3))
    check(graph, {"ids": np.array([5, 5 + 2**32, 5 + 2**40, 2**62 + 1, 2**53 + 1, -(2**35)])})


def test_a_carried_list_that_grows_until_a_stop_token():
    body = """y = Loop (most, yes, start) <body = b (int64 i, bool go, int64[n] ids) => (bool more, int64[] longer) {
                  sum = ReduceSum(ids)  next = Mod(sum, seven)  longer = Concat <axis=0> (ids, next)
                  last = Squeeze(next)  more = Less(last, six) }>"""
    graph = model("int64[m] start", "int64:y", body, most=5, yes=True, seven=7, six=6)
    check(graph, *({"start": np.array(start)} for start in ([1], [3], [2, 4], [1])))


def test_a_loop_of_no_trips():
    body = """y, all = Loop (n, yes, x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] u, float[2] s) {
                  on = Identity(go)  u = Add(v, v)  s = Neg(v) }>"""
    graph = model("int64 n, float[2] x", "y all", body, yes=True)
    check(graph, *({"n": np.array(trips), "x": random(2)} for trips in (2, 0, 1, 0, 5)))


def test_negative_indices():
    body = "a = Gather(x, at)  b = Gather(x, last)  c = GatherElements <axis=1> (x, each)"
    graph = model("float[n,3] x, int64[2] at", "a b c", body, last=-1, each=np.int32([[-1, 0], [-3, -2]]))
    check(graph, *({"x": random(rows, 3), "at": np.array([-rows, -1])} for rows in (4, 7, 2)))


@pytest.mark.parametrize("device", DEVICES)
def test_normalising_rows_with_a_large_mean(device):
    x = random(3, 100) * 2 + 700
    x[1] = 512
    centred = x.astype(np.float64) - x.mean(1, np.float64, keepdims=True)
    want = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    graph = model("float[3,100] x", "y", "y = LayerNormalization(x, ones)", ones=np.ones(100, np.float32))
    assert_same(strida.load(graph, device=device)(x), want.astype(np.float32), 1e-3, 1e-4)


def test_odd_channel_counts():
    body = """a = Conv(x, w)  b = Sigmoid(x)  all = Concat <axis=1> (a, b, x)  p, q, r = Split <axis=1> (all, parts)
              s = Softmax <axis=1> (p)  e = Exp(r)  m = ReduceMin(e, channels)  t = Conv(e, v)"""
    weights = {"w": random(11, 3, 1, 1), "v": random(2, 7, 1, 1), "parts": [9, 1, 7], "channels": [1]}
    check(model("float[1,3,3,5] x", "s q m t", body, **weights), *pictures((1, 3, 3, 5)))


def test_an_old_opset():
    body = """p = Pad <pads=[0,0,1,0,0,0,0,2], value=1.5> (x)  c = Clip <min=-1.0, max=1.0> (p)  m = Mul(c, w)
              s = Slice <starts=[1], ends=[99], axes=[3]> (m)  u = Upsample <scales=[1.0,1.0,2.0,3.0]> (s)
              y = Softmax(u)"""
    check(model("float[2,2,3,3] x, float[5] w", "y", body, opset=8, w=random(5)), *pictures((2, 2, 3, 3)))


def test_every_stage_of_a_fusable_chain_is_an_output():
    body = "a = Conv(x, w)  b = BatchNormalization(a, v, v, v, v)  c = Relu(b)  d = Add(c, x)  e = Identity(d)"
    graph = model("float[1,3,4,4] x", "c e a d b", body, w=random(3, 3, 1, 1), v=abs(random(3)) + 1)
    check(graph, *pictures((1, 3, 4, 4)))


@pytest.mark.parametrize("counted", [0, 1])
def test_the_overhang_of_ceil_mode_never_counts(counted):
    window = f"kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,0], ceil_mode=1, count_include_pad={counted}"
    check(model("float[1,2,h,w] x", "y", f"y = AveragePool <{window}> (x)"), *pictures((1, 2, 6, 6), (1, 2, 7, 4)))


def test_quantising_rounds_ties_to_even_before_the_zero_point():
    body = "q = QuantizeLinear <axis=0> (x, scale, zero)  y = DequantizeLinear <axis=0> (q, scale, zero)"
    scale = np.float32([0.25, 2])
    graph = model("float[2,n] x", "int8:q y", body, scale=scale, zero=np.int8([3, -7]))
    check(graph, {"x": np.outer(scale, np.arange(-150, 150, 0.5, np.float32))})


def test_a_computed_reshape_follows_each_new_size():
    body = """c = Conv(x, w)  size = Shape <start=2> (c)  split = Concat <axis=0> (blocks, size)  r = Reshape(c, split)
              t = Transpose <perm=[2,0,3,1]> (r)  doubled = Mul(size, two)  y = Reshape(t, doubled)"""
    graph = model("float[1,3,h,w] x", "y", body, w=random(4, 3, 1, 1), blocks=[2, 2], two=2)
    check(graph, *pictures(*((1, 3, h, w) for h, w in [(2, 5), (5, 2), (9, 9), (1, 1), (2, 5)])))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_resizing_takes_coordinates_from_the_given_scale(mode):
    body = f'y = Resize <mode="{mode}"> (x, "", scales)'
    graph = model("float[1,2,h,w] x", "y", body, scales=np.float32([1, 1, 1.7, 0.65]))
    check(graph, *pictures((1, 2, 5, 7), (1, 2, 4, 10)))


def test_a_backward_pass_starts_at_each_sequences_own_end():
    body = 'y, h, c = LSTM <hidden_size=3, direction="bidirectional"> (x, w, r, "", lengths, h0, c0)'
    weights = {"w": random(2, 12, 4), "r": random(2, 12, 3), "h0": random(2, 3, 3), "c0": random(2, 3, 3, seed=1)}
    graph = model("float[n,3,4] x, int32[3] lengths", "y h c", body, **weights)
    check(graph, *({"x": random(max(ends), 3, 4), "lengths": np.int32(ends)} for ends in ([5, 1, 3], [2, 2, 4])))


@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
def test_same_padding_changes_with_the_size(side):
    body = f'y = Conv <auto_pad="SAME_{side}", strides=[2,3]> (x, w)'
    graph = model("float[1,2,h,w] x", "y", body, w=random(3, 2, 2, 4))
    check(graph, *pictures((1, 2, 6, 6), (1, 2, 7, 8), (1, 2, 5, 7), (1, 2, 2, 1)))


def test_slices_to_the_ends_of_the_integers():
    body = "c = Conv(x, w)  a = Slice(c, top, bottom, axes, back)  y = Slice(a, low, high, axes, forth)"
    ends = {
        "top": [2**63 - 1, -1],
        "bottom": [-(2**63), -(2**31)],
        "low": [-(2**63), 1],
        "high": [2**31 - 1, 2**63 - 1],
    }
    graph = model("float[1,2,4,n] x", "y", body, w=random(7, 2, 1, 1), axes=[1, 3], back=[-2, -1], forth=[1, 3], **ends)
    check(graph, *pictures((1, 2, 4, 9), (1, 2, 4, 2)))


ATTEND = "kt = Transpose(k)  s = MatMul(q, kt)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, v)"


def test_attention_whose_leading_blocks_are_all_masked():
    mask, values = np.zeros(700, np.float32), random(700, 8, seed=1)
    mask[:600], values[:600] = -np.inf, 1e30
    feeds = {"q": random(9, 8), "k": random(700, 8), "v": values, "mask": mask}
    check(model("float[m,8] q, float[n,8] k, float[n,8] v, float[n] mask", "y", ATTEND), feeds)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_that_starts_empty_and_is_fed_back(device):
    body = f"k = Concat <axis=0> (past, q)  v = Neg(k)  {ATTEND}"
    graph = model("float[m,8] q, float[n,8] past", "y k", body, mask=0.0)
    loaded = strida.load(graph, device=device)
    for lengths in ([5, 1, 1, 4], [1, 1]):
        past = random(0, 8)
        for seed, length in enumerate(lengths):
            feeds = {"q": random(length, 8, seed=seed), "past": past}
            y, past = loaded(**feeds)
            assert_same(y, onnxruntime_answers(graph, feeds)[0])


def test_an_inner_branch_reads_what_the_top_level_has_finished_with():
    body = """early = Exp(x)  start = MatMul(early, w)  other = MatMul(start, w)
              y = Loop (n, yes, other) <body = b (int64 i, bool go, float[2,4] v) => (bool on, float[2,4] u) {
                  on = Identity(go)  first = Less(i, two)  t = Tanh(v)
                  u = If (first) <then_branch = p () => (float[2,4] a) { a = MatMul(t, w) },
                                  else_branch = q () => (float[2,4] c) { c = Add(t, early) }> }>"""
    graph = model("int64 n, float[2,4] x", "y", body, w=random(4, 4), yes=True, two=2)
    check(graph, *({"n": np.array(trips), "x": random(2, 4)} for trips in (4, 1, 3)))


@pytest.mark.parametrize(
    "body",
    [
        "p = Pad(x, pads)  y = MaxPool <kernel_shape=[2,2]> (p)",
        "p = Pad(x, pads)  y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (p)",
        'p = Pad <mode="reflect"> (x, pads)  y = Conv(p, w)',
        "p = Pad(x, pads, one)  y = Conv <pads=[1,1,1,1]> (p, w)",
        "p = BatchNormalization(x, v, v, v, v)  y = Conv <pads=[1,1,1,1]> (p, w)",
    ],
)
def test_padding_that_must_not_be_folded(body):
    weights = {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "w": random(3, 2, 3, 3), "v": abs(random(2)) + 2, "one": 1.0}
    check(model("float[1,2,4,5] x", "y", body, **weights), {"x": -abs(random(1, 2, 4, 5))})


def test_reshapes_that_cut_across_transposed_axes():
    body = """a = Transpose <perm=[2,0,1]> (x)  b = Reshape(a, wide)  c = Transpose(b)  d = Reshape(c, deep)
              y = Transpose <perm=[1,2,0]> (d)"""
    check(model("float[2,9,10] x", "y", body, wide=[12, 15], deep=[4, 5, 9]), *pictures((2, 9, 10)))


def test_an_integer_product_shallower_than_one_word():
    graph = model("uint8[40,1] x", "int32:y", "y = MatMulInteger(x, w)", w=random(1, 16, dtype=np.int8))
    check(graph, {"x": random(40, 1, dtype=np.uint8)})
