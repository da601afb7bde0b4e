"""Rewrites and roundings that must not change a model's answer."""

import ml_dtypes
import numpy as np
import pytest

import strida
from strida import expr as E
from tests.support import DEVICES, assert_same, check, parse, random


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_stay_float32_between_operators(device, half):
    x = E.input("x", ("n", 8), half)
    moved = E.concat([x * x, x * x], 1).T.reshape((16, -1)).T
    model = strida.build({"y": x / E.sqrt(moved.mean(-1, keepdims=True))}, device=device)
    values = (random(3, 8) * 3000).astype(half)
    wide = values.astype(np.float32)
    want = (wide / np.sqrt((wide * wide).mean(-1, keepdims=True))).astype(half)
    assert_same(model(values), want, rtol=float(ml_dtypes.finfo(half).eps))


@pytest.mark.parametrize("device", DEVICES)
def test_a_cast_to_halves_rounds_unless_it_changes_no_type(device):
    text = """g (float[n] x, float16[n] h) => (float[n] y, float[n] z) {
      a = Cast<to=10>(x)   y = Cast<to=1>(a)   s = Mul(h, h)   b = Cast<to=10>(s)   z = Cast<to=1>(b) }"""
    x = np.float32([1.0001, 70000, 3.14159])
    h = np.float16([1.001, 300, 3.14])
    with np.errstate(over="ignore"):
        wanted = x.astype(np.float16), h.astype(np.float32) ** 2
    for got, want in zip(strida.load(parse(text), device=device)(x, h), wanted, strict=True):
        assert_same(got, want.astype(np.float32), 0, 0)


@pytest.mark.parametrize(
    "middle", ["Concat<axis=0>(q, q)", "Pad(q, pads)", "ReduceMax(q)", "CumSum(q, axis)", "MatMul(q, eye)"]
)
def test_a_quotient_is_exact_before_a_step(middle):
    text = f"g (float[3] x) => (int64[?] y) {{ q = Div(x, c)   m = {middle}   y = Cast<to=7>(m) }}"
    eye = np.eye(3, dtype="f")
    check(parse(text, c=np.float32(41), pads=[1, 0], axis=0, eye=eye), {"x": np.float32([41, 82, 164])})


def test_a_quotient_is_exact_as_a_result():
    model = parse("g (float[3] x) => (float[3] y) { y = Div(x, c) }", c=np.float32(41))
    check(model, {"x": np.float32([41, 82, 164])}, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "axes"), [((1 << 20, 4), 0), ((2, 1 << 21), 1), ((700, 1500, 3), (0, 1))])
def test_long_sums_do_not_drift(device, shape, axes):
    x = E.input("x", [f"n{axis}" if size > 4 else size for axis, size in enumerate(shape)])
    mean = strida.build({"y": x.mean(axes)}, device=device)(np.full(shape, 0.6, np.float32))
    np.testing.assert_allclose(mean, 0.6, rtol=1e-5)


def test_a_deep_quantised_product_does_not_wrap():
    text = """g (uint8[n,70000] x) => (float[n,16] y) {
      a = DequantizeLinear(x, s)   b = DequantizeLinear(w, s)   y = MatMul(a, b) }"""
    model = parse(text, s=np.float32(0.01), w=np.full((70000, 16), 127, np.int8))
    check(model, {"x": np.full((2, 70000), 255, np.uint8)}, rtol=1e-3)


def test_scales_are_not_folded_into_an_overflow():
    text = "g (float[n,2] x) => (float[n,2] y) { m = MatMul(x, w)   y = Mul(m, c) }"
    check(parse(text, w=np.eye(2, dtype="f") * 1e20, c=np.float32(1e20)), {"x": np.full((2, 2), 1e-20, "f")})
    text = """g (int8[n,2] x) => (float[n,2] y) {
      a = DequantizeLinear(x, s)   b = DequantizeLinear(w, s)   y = MatMul(a, b) }"""
    check(parse(text, s=np.float32(1e20), w=np.ones((2, 2), np.int8)), {"x": np.zeros((2, 2), np.int8)})


def test_a_plan_for_an_empty_tensor_serves_no_other_shape():
    text = "g (float[a,b] x) => (float[?] y) { t = Pad(x, crop)   u = Neg(t)   y = ReduceSum<keepdims=0>(u, zero) }"
    shapes = (2, 2), (2, 9), (9, 2), (4, 5), (2, 3)
    check(parse(text, crop=[-1] * 4, zero=[0]), *({"x": random(*shape)} for shape in shapes))
