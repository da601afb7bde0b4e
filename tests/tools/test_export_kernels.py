"""Every kind of kernel on processors other than this one, from C, against the reference device."""

import functools
import itertools

import numpy as np
import pytest

import strida
from strida.tools import export
from tests.support import assert_same, onnxruntime_answers, parse, random
from tests.tools.export_support import Program, exported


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


def doubles():
    """They call the C library, which JavaScript stands in for."""
    ops = ["Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Tan", "Asin", "Acosh", "Atanh", "Sinh", "Softplus", "Gelu"]
    nodes = " ".join(f"y{op} = {op}(x)" for op in ops)
    outputs = ", ".join(f"y{op}" for op in ops)
    text = f"g (double[n] x) => ({outputs}, power, rest) {{ {nodes} power = Pow(one, x) rest = Mod<fmod = 1>(x, one) }}"
    return parse(text, one=1.0), {"x": np.append(np.linspace(-9, 9, 181), [np.nan, np.inf, -np.inf])}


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


EVERY_CASE = ["neon", "armv7", "cortex-m4", "simd128"]
OTHERS = [(int8, "neon-dot"), (int8, "neon-i8mm"), (int8, "cortex-m3"), (rows, "cortex-m3")]
OTHERS += [(maths, "windows"), (convolutions, "windows"), (doubles, "simd128"), (convolutions, "relaxed-simd")]


@pytest.mark.parametrize(("case", "cpu"), [*itertools.product(CASES, EVERY_CASE), *OLDER_X86, *OTHERS])
def test_kernels_match_the_reference(case, cpu, tmp_path):
    model, feeds, wanted = prepared(case)
    program = exported(model, tmp_path, cpu, examples=[feeds])
    results = program.run(feeds, *["-t", "2"] * isinstance(program, Program))
    assert list(results) == list(wanted)
    for name, want in wanted.items():
        assert_same(results[name], want, *[1e-12, 1e-14] * (case is doubles))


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


def instructions(folder, mask, pattern):
    code = (folder / "model.o").read_bytes()
    return (np.frombuffer(code, "<u4", len(code) // 4) & mask == pattern).sum()


@pytest.mark.parametrize("count", [1, 2, 7, 23])
def test_i8mm_takes_any_number_of_rows(count, tmp_path):
    text = f"g (uint8[{count}, 44] x) => (y, z) {{ y = MatMulInteger(x, w, zero) z = MatMulInteger(x, v) }}"
    w, v = integers(44, 36, dtype=np.int8), integers(44, 3, dtype=np.int8)
    source = parse(text, w=w, v=v, zero=np.uint8(7))
    feeds = {"x": integers(count, 44, dtype=np.uint8)}
    results = Program(strida.load(source), tmp_path, "neon-i8mm").run(feeds)
    assert instructions(tmp_path, 0xFFE0FC00, 0x4E80A400)  # SMMLA
    assert_same(results["y"], (feeds["x"].astype(np.int32) - 7) @ w)
    assert_same(results["z"], feeds["x"].astype(np.int32) @ v)


@pytest.mark.parametrize("case", [products, convolutions])
def test_fp16_arithmetic_is_close(case, tmp_path):
    model, feeds, wanted = prepared(case)
    results = Program(model, tmp_path, "neon-fp16", examples=[feeds], precision="fp16").run(feeds)
    by_vector, by_lane = instructions(tmp_path, 0xFFE0FC00, 0x4E400C00), instructions(tmp_path, 0xFFC0F400, 0x4F001000)
    assert by_vector + by_lane  # FMLA of halves
    for name, want in wanted.items():
        assert_same(results[name], want, rtol=0, atol=4e-3 * np.abs(want).max())


def test_long_sums_of_halves_do_not_stall(tmp_path):
    """In 16 bits alone, adding 1 to 2048 changes nothing."""
    model = strida.load(parse("g (float[3, 5000] x) => (y) { y = MatMul(x, w) }", w=np.ones((5000, 16), "f")))
    results = Program(model, tmp_path, "neon-fp16", precision="fp16").run({"x": np.ones((3, 5000))})
    assert (results["y"] == 5000).all()


@pytest.mark.parametrize(("case", "cpu"), [(convolutions, "native"), (int8, "x86-64"), (int8, "neon")])
def test_small_weights_give_the_same_results(case, cpu, tmp_path):
    model, feeds, wanted = prepared(case)
    results = Program(model, tmp_path, cpu, examples=[feeds], weights="small").run(feeds)
    for name, want in wanted.items():
        assert_same(results[name], want)


@pytest.mark.parametrize("zero", [0, 131, 255, np.arange(40) * 6])
def test_bytes_with_any_zero_point_stay_exact(zero, tmp_path):
    w, x, zero = integers(301, 40, dtype=np.uint8), integers(5, 301, dtype=np.uint8), np.asarray(zero, np.uint8)
    source = parse('g (uint8[5, 301] x) => (y) { y = MatMulInteger(x, w, "", zero) }', w=w, zero=zero)
    program = Program(strida.load(source), tmp_path, "x86-64", weights="small")
    assert_same(program.run({"x": x})["y"], x.astype(np.int32) @ (w.astype(np.int32) - zero))
    assert zero.ndim or (tmp_path / "model.weights").stat().st_size < 1.3 * w.size


def test_weights_stay_small_or_are_halved_or_their_growth_is_told(tmp_path):
    text = """g (float[n, 64, 28, 28] x, int64[m] i) => (y, z, huge) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w)  z = Gather(table, i)  huge = MatMul(z, beyond)
    }"""
    weights = {"w": random(64, 64, 3, 3), "table": random(1100, 64), "beyond": np.abs(random(64, 16)) * 1e6}
    model, stored = strida.load(parse(text, **weights)), sum(x.nbytes for x in weights.values())
    (note,) = export(model, tmp_path).notes
    assert "have grown from 433 kB" in note and 'weights="small"' in note
    for form, share in ("small", 1), ("fp16", 0.5):
        program = Program(model, tmp_path, weights=form)
        assert not program.export.notes and (tmp_path / "model.weights").stat().st_size < 1.03 * share * stored
    feeds = {"x": random(2, 64, 28, 28), "i": np.array([1099, 0, 5])}
    rounded = weights | {name: weights[name].astype(np.float16).astype(np.float32) for name in ("w", "table")}
    for got, want in zip(program.run(feeds).values(), onnxruntime_answers(parse(text, **rounded), feeds), strict=True):
        assert_same(got, want, atol=1e-5 * np.abs(want).max())
