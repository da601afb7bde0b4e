import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import strida
from tests.support import DEVICES, assert_same, check, onnxruntime_answers, parse, random, single

U8, I8 = np.uint8, np.int8


def codes(*shape, dtype=U8, seed=0):
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape), dtype)


def weights(*shape, dtype=I8):
    """Signed weights keep to 7 bits: without VNNI, onnxruntime's products of uint8 and int8 saturate."""
    return codes(*shape, dtype=dtype) // (2 if dtype == I8 else 1)


def scales(*shape, seed=0):
    return np.asarray(np.abs(random(*shape, seed=seed)) / 50 + 0.01, np.float32)


@pytest.mark.parametrize("dtype", [U8, I8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((), {}),
        ((1,), {}),
        ((8,), {}),
        ((3,), {"axis": -1}),
        ((2, 2, 3), {"block_size": 4}),
        ((2, 3, 3), {"block_size": 3}),
        ((2, 8, 1), {"block_size": 4, "axis": 2}),
    ],
)
def test_granularities(shape, attributes, dtype):
    scale, zero = scales(*shape), codes(*shape, dtype=dtype)
    check(*single("QuantizeLinear", random(2, 8, 3) * 3, scale, zero, constants=[1, 2], **attributes))
    check(*single("DequantizeLinear", codes(2, 8, 3, dtype=dtype), scale, zero, open_sizes=True, **attributes))


def test_ties_go_to_even_before_the_zero_point_is_added():
    check(*single("QuantizeLinear", np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -np.inf]), np.float32(1), U8(7)))


def test_a_scale_of_the_wrong_length_is_refused():
    model, feeds = single("DequantizeLinear", codes(2, 8), scales(5))
    with pytest.raises(strida.StridaError, match=r"\[8\], not \[5\]"):
        strida.load(model, device=DEVICES[0]).run(feeds)


def test_dynamic_quantization():
    model, feeds = single("DynamicQuantizeLinear", random(3, 7), outputs=3, open_sizes=True)
    check(model, feeds, *({"in0": x} for x in (np.abs(random(4, 2)), -np.abs(random(1, 5)), random(2, 2) * 0)))


@pytest.mark.parametrize("constants", [(), (1, 2, 3)])
@pytest.mark.parametrize("types", [(U8, U8), (U8, I8), (I8, I8)])
@pytest.mark.parametrize(
    ("a", "b", "b_zero"),
    [((5, 33), (33, 7), ()), ((2, 5, 9), (9, 7), (7,)), ((2, 1, 9), (2, 9, 3), (2, 1, 3)), ((9,), (9, 4), ())],
)
def test_matmul_integer(a, b, b_zero, types, constants):
    zeros = codes(dtype=types[0], seed=1), codes(*b_zero, dtype=types[1], seed=2)
    check(*single("MatMulInteger", codes(*a, dtype=types[0]), weights(*b, dtype=types[1]), *zeros, constants=constants))


@pytest.mark.parametrize("dtype", [U8, I8])
def test_full_range_products_with_a_zero_point_for_each_row(dtype):
    a, b, a_zero, b_zero = codes(4, 64), codes(64, 3, dtype=dtype), codes(4), codes(3, dtype=dtype)
    model, feeds = single("MatMulInteger", a, b, a_zero, b_zero)
    want = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    for device in DEVICES:
        assert_same(strida.load(model, device=device).run(feeds)["out0"], want)


@pytest.mark.parametrize(("a", "b"), [((0, 4), (4, 3)), ((2, 0), (0, 3))])
def test_empty_products(a, b):
    model, feeds = single("MatMulInteger", codes(*a), codes(*b), U8(3), U8(5), open_sizes=True)
    for device in DEVICES:
        assert_same(strida.load(model, device=device).run(feeds)["out0"], np.zeros((a[0], b[1]), np.int32))


def test_open_sizes_share_a_plan():
    text = """g (float[N,16] x) => (int32[N,5] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero, w_zero)
    }"""
    model = check(parse(text, w=codes(16, 5), w_zero=U8(128)), *({"x": random(n, 16)} for n in (1, 3, 9)))
    assert model.last_run.resize == "resized"


@pytest.mark.parametrize("w_zero", [U8(128), U8(99)])
@pytest.mark.parametrize(
    ("w", "attributes"),
    [
        ((5, 4, 3, 3), {"pads": [1, 2, 0, 1]}),
        ((3, 4, 1, 1), {"strides": [2, 2]}),
        ((4, 1, 3, 3), {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ((6, 2, 2, 2), {"group": 2, "dilations": [2, 2], "pads": [1, 1, 1, 1]}),
    ],
)
def test_conv_integer(w, attributes, w_zero):
    inputs = codes(2, 4, 7, 6), codes(*w), U8(31), w_zero
    model, feeds = single("ConvInteger", *inputs, constants=[1, 2, 3], open_sizes=True, **attributes)
    check(model, feeds, {"in0": codes(1, 4, 4, 9)})


def test_conv_integer_with_a_zero_point_for_each_channel():
    x, w, w_zero = codes(1, 4, 6), codes(6, 2, 3), codes(6)
    options = {"group": 2, "pads": [1, 1]}
    centred = x - np.float32(9), w - w_zero.astype(np.float32)[:, None, None]
    (want,) = onnxruntime_answers(*single("Conv", *centred, **options))
    model, feeds = single("ConvInteger", x, w, U8(9), w_zero, **options)
    for device in DEVICES:
        assert_same(strida.load(model, device=device).run(feeds)["out0"], want.astype(np.int32))


@pytest.mark.parametrize("dtype", [U8, I8])
def test_requantized_products(dtype):
    left, right = (scales(), codes(dtype=dtype)), (scales(6), np.zeros(6, I8))
    result = np.float32(0.41), dtype(100)
    check(*single("QLinearMatMul", codes(5, 9, dtype=dtype), *left, weights(9, 6), *right, *result))
    inputs = codes(1, 3, 5, 5, dtype=dtype), *left, weights(6, 3, 3, 3), *right, *result
    check(
        *single("QLinearConv", *inputs, codes(6, dtype=np.int16).astype(np.int32), constants=range(1, 9), pads=[1] * 4)
    )


@pytest.mark.parametrize(
    ("name", "values", "size"),
    [
        ("q1_0", 128, 18), ("q2_0", 64, 18), ("q4_0", 32, 18), ("q4_1", 32, 20), ("q5_0", 32, 22), ("q5_1", 32, 24),
        ("q8_0", 32, 34), ("q8_1", 32, 36), ("q2_k", 256, 84), ("q3_k", 256, 110), ("q4_k", 256, 144),
        ("q5_k", 256, 176), ("q6_k", 256, 210), ("q8_k", 256, 292), ("iq4_nl", 32, 18), ("iq4_xs", 256, 136),
        ("tq1_0", 256, 54), ("tq2_0", 256, 66), ("mxfp4", 32, 17), ("nvfp4", 64, 36),
    ],
)  # fmt: skip
def test_gguf_blocks(name, values, size):
    """onnxruntime lacks this operator, so ONNX's reference is the oracle."""
    attributes = {"format": f"gguf:{name}", "shape": [3, 2 * values], "output_dtype": 1}
    model, feeds = single("DequantizePacked", codes(6 * size), opset=29, **attributes)
    with np.errstate(all="ignore"):
        (want,) = ReferenceEvaluator(onnx.load_from_string(model)).run(None, feeds)
    for device in DEVICES:
        assert_same(strida.load(model, device=device).run(feeds)["out0"], want)
