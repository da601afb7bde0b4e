"""Every kind of kernel on processors other than this one, from C, against the reference device."""

import functools
import itertools

import numpy as np
import pytest

import strida
from strida.tools import export
from tests.support import assert_same, parse, random
from tests.tools.export_support import Program


def integers(*shape, dtype):
    """The type's whole range, where a product that saturates would show."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def products():
    text = """g (float[n, 67] x, float[2, 9, 20] a, float[2, 20, 11] b, double[5, 7] d) => (y, z, v, e) {
        m = MatMul(x, w)  s = Add(m, bias)  y = Relu(s)
        z = MatMul(a, b)
        v = Gemm<transB = 1>(x, x)
        e = Gemm<transA = 1>(d, d)
    }"""
    feeds = {"x": random(13, 67), "a": random(2, 9, 20), "b": random(2, 20, 11), "d": random(5, 7, dtype=np.float64)}
    return parse(text, w=random(67, 37), bias=random(37)), feeds


def convolutions():
    text = """g (float[1, 3, 17, 19] x, float[1, 64, 28, 28] big) => (dense, strided, deep, winograd, most, mean, all) {
        dense = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        strided = Conv<strides = [2, 2], pads = [2, 1, 2, 1]>(dense, w2)
        deep = Conv<group = 22, strides = [2, 1], pads = [1, 1, 1, 1]>(dense, w3)
        winograd = Conv<pads = [1, 1, 1, 1]>(big, w4)
        most = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(dense)
        mean = AveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>(dense)
        all = GlobalAveragePool(dense)
    }"""
    weights = {"w1": random(22, 3, 3, 3) / 5, "b1": random(22), "w2": random(9, 22, 5, 3) / 18}
    weights |= {"w3": random(22, 1, 3, 3) / 3, "w4": random(64, 64, 3, 3) / 96}
    return parse(text, **weights), {"x": random(1, 3, 17, 19), "big": random(1, 64, 28, 28)}


def attention():
    text = """g (float[1, 2, n, 16] q, float[1, 2, n, 16] k, float[1, 2, n, 16] v) => (causal, spelled) {
        causal = Attention<is_causal = 1>(q, k, v)
        t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  spelled = MatMul(p, v)
    }"""
    return parse(text, opset=23), {name: random(1, 2, 37, 16, seed=ord(name)) for name in "qkv"}


def rows():
    text = """g (float[5, n] x) => (soft, normal, most, sums, best, running, top, places) {
        soft = Softmax(x)
        normal = LayerNormalization(x, scale)
        most = ReduceMax(x, one)
        sums = ReduceSum(x, zero)
        best = ArgMax<axis = 1>(x)
        running = CumSum(x, axis)
        top, places = TopK(x, one)
    }"""
    return parse(text, scale=random(71), one=[1], zero=[0], axis=1), {"x": random(5, 71)}


def maths():
    ops = ["Exp", "Log", "Tanh", "Erf", "Sigmoid", "Sqrt", "Sin", "Cos", "Atan", "Asinh", "Softplus", "Gelu"]
    ops += ["Round", "Floor", "Ceil", "Sign", "IsNaN"]
    nodes = " ".join(f"y{op} = {op}(x)" for op in ops)
    text = f"g (float[n] x) => ({', '.join(f'y{op}' for op in ops)}, power) {{ {nodes} power = Pow(x, x) }}"
    return parse(text), {"x": np.append(random(40) * 3, np.float32([0, 0.5, 2.5, np.nan, -100]))}


def halves():
    text = """g (float16[n, 19] h, float[n, 19] x) => (sum, wide, narrow, brain, product) {
        sum = Add(h, h)
        wide = Cast<to = 1>(h)
        narrow = Cast<to = 10>(x)
        brain = Cast<to = 16>(x)
        product = MatMul(h, w)
    }"""
    whole = random(3, 19, dtype=np.int8).astype(np.float16)  # whole numbers, so that the product rounds one way
    return parse(text, w=random(19, 9, dtype=np.int8).astype(np.float16)), {"h": whole, "x": random(3, 19) * 1000}


def int8():
    text = """g (uint8[n, 70] u, int8[n, 70] s, uint8[1, 10, 9, 11] image, float[n] x) => (a, b, c, d, deep, q) {
        a = MatMulInteger(u, w, zero)
        b = MatMulInteger(s, w)
        c = MatMulInteger(u, unsigned, zero, zero)
        d = ConvInteger<pads = [1, 1, 1, 1], strides = [1, 2]>(image, filter, zero)
        deep = ConvInteger<group = 10, pads = [1, 1, 1, 1]>(image, each, zero)
        q = QuantizeLinear(x, scale, zero)
    }"""
    weights = {"w": integers(70, 21, dtype=np.int8), "unsigned": integers(70, 5, dtype=np.uint8)}
    weights |= {"filter": integers(18, 10, 3, 3, dtype=np.int8), "each": integers(10, 1, 3, 3, dtype=np.int8)}
    feeds = {"u": integers(13, 70, dtype=np.uint8), "s": integers(13, 70, dtype=np.int8), "x": random(13)}
    feeds["image"] = integers(1, 10, 9, 11, dtype=np.uint8)
    return parse(text, zero=np.uint8(131), scale=np.float32(1 / 128), **weights), feeds


@functools.cache
def prepared(case):
    source, feeds = case()
    model = strida.load(source, device="reference")
    return model, feeds, model.run(feeds)


CASES = [products, convolutions, attention, rows, maths, halves, int8]
# Older x86 processors lack instructions for rounding, halves and bytes, and must not turn to libgcc for them.
OLDER_X86 = [(maths, "x86-64"), (halves, "x86-64"), (int8, "x86-64"), (halves, "avx2"), (int8, "avx2")]


@pytest.mark.parametrize(("case", "cpu"), [*itertools.product(CASES, ["neon", "neon-dot"]), *OLDER_X86])
def test_kernels_match_the_reference(case, cpu, tmp_path):
    model, feeds, wanted = prepared(case)
    results = Program(model, tmp_path, cpu, examples=[feeds]).run(feeds, "-t", "2")
    assert list(results) == list(wanted)
    for name, want in wanted.items():
        assert_same(results[name], want)


def test_the_convolutions_include_winograd(tmp_path):
    export(prepared(convolutions)[0], tmp_path, cpu="neon")
    assert b"winograd" in (tmp_path / "model.o").read_bytes()  # among the names of its kernels


def test_the_dot_product_instruction_is_used_where_there_is_one(tmp_path):
    model = parse("g (int8[8, 16] x) => (y) { y = MatMulInteger(x, w) }", w=integers(16, 8, dtype=np.int8))
    for cpu in "neon", "neon-dot":
        export(model, tmp_path, cpu=cpu)
        code = (tmp_path / "model.o").read_bytes()
        words = np.frombuffer(code, "<u4", len(code) // 4)
        by_vector, by_lane = words & 0xFFE0FC00 == 0x4E809400, words & 0xFFC0F400 == 0x4F80E000  # SDOT's encodings
        assert (by_vector | by_lane).any() == (cpu == "neon-dot")
