import ml_dtypes
import numpy as np
import pytest

from tests.ops.test_quantization import I8, U8, codes, scales, weights
from tests.support import check, parse, random, single

X, ROW = random(2, 3, 8), random(8)


def microsoft(op, *inputs, **options):
    return single(op, *inputs, domain="com.microsoft", **options)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("FusedMatMul", [X, random(2, 5, 8)], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, random(3, 4)], {"transA": 1}),
        ("FusedMatMul", [X, random(8, 3, 4)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [X, random(5, 3, 2)], {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1}),
        ("FusedGemm", [X[0], random(8, 8), ROW], {"activation": "Relu", "transB": 1, "beta": 2.0}),
        ("FusedGemm", [X[0], random(8, 4)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("FusedConv", [X[None], random(4, 2, 3, 3), ROW[:4]], {"activation": "Tanh", "pads": [1] * 4}),
        ("FusedConv", [X[None], random(2, 2, 1, 1)], {"activation": "Clip", "activation_params": [-0.5, 1.0]}),
        ("FusedConv", [X[None], random(2, 1, 1, 1), ROW[:2], X[None]], {"activation": "Relu", "group": 2}),
        ("SkipLayerNormalization", [X, random(3, 8), ROW], {}),
        ("SkipLayerNormalization", [X, X * X, ROW, -ROW, ROW * 2], {"epsilon": 0.1, "outputs": 4}),
        ("SkipSimplifiedLayerNormalization", [X, X * X, ROW, -ROW], {"epsilon": 0.1, "outputs": 4}),
        ("DynamicQuantizeMatMul", [X, weights(8, 8), scales(8)], {}),
        ("DynamicQuantizeMatMul", [X, codes(8, 8), scales(), codes(), ROW], {}),
        ("MatMulIntegerToFloat", [codes(2, 3, 8), codes(8, 8), scales(), scales(8), codes(), codes(8), ROW], {}),
        ("MatMulIntegerToFloat", [codes(8, 8), weights(8, 8), scales(8), scales()], {}),
        ("QGemm", [codes(8, 3), scales(), codes(), codes(8, 5), scales(5), codes(5)], {"transA": 1, "alpha": 2.0}),
        ("QuantizeLinear", [X, scales(3), codes(3, dtype=np.int16)], {"axis": 1}),
        ("NhwcMaxPool", [codes(2, 6, 5, 3)], {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}),
        ("MatMulBnb4", [X, codes(20), scales(3)], {"K": 8, "N": 5, "block_size": 16, "quant_type": 0}),
        ("MatMulBnb4", [X, codes(128), scales(8)], {"K": 8, "N": 32, "block_size": 32, "quant_type": 1}),
        ("DequantizeLinear", [codes(2, 3), scales(), codes()], {}),
    ],
)
def test_fused_operators(op, inputs, attributes):
    check(*microsoft(op, *inputs, open_sizes=True, **attributes))


def test_simplified_layer_normalization():
    check(*single("SimplifiedLayerNormalization", X, ROW, outputs=2, epsilon=0.01))
    check(*single("SimplifiedLayerNormalization", X, X[0], axis=1))


@pytest.mark.parametrize("optional", [False, True])
def test_embed_layer_normalization(optional):
    tokens = random(2, 4, dtype=np.int32)
    segments, table = (tokens % 2, random(2, 8)) if optional else (None, None)
    extras = (np.int32([[1, 1, 1, 0], [1, 0, 0, 0]]), np.int32([[5, 1, 0, 2]])) if optional else ()
    inputs = tokens, segments, random(10, 8), random(6, 8), table, ROW, -ROW, *extras
    check(*microsoft("EmbedLayerNormalization", *inputs, outputs=3))


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [
        (4, 64, None),
        (4, 40, codes(5, 2)),
        (4, 48, codes(10)),
        (4, 48, random(5, 3)),
        (8, 32, None),
        (8, 40, codes(5, 3)),
        (2, 48, codes(5, 1)),
    ],
)
def test_matmul_n_bits(bits, depth, zeros):
    blocks = -(-depth // 16)
    inputs = random(2, 3, depth), codes(5, blocks, 2 * bits), scales(5 * blocks), zeros, None, random(5)
    options = {"constants": [1, 2, 5] + [3] * (zeros is not None), "open_sizes": True}
    model, feeds = microsoft("MatMulNBits", *inputs, K=depth, N=5, bits=bits, block_size=16, **options)
    check(model, feeds, {"in0": random(1, 1, depth)}, atol=1e-4)


def test_matmul_n_bits_with_reordered_blocks():
    inputs = random(3, 32), codes(5, 2, 8), scales(10), random(10), random(32, dtype=np.int32) % 2
    check(*microsoft("MatMulNBits", *inputs, constants=range(1, 5), K=32, N=5, block_size=16))


def test_quantized_embedding():
    tokens, tables = random(2, 4, dtype=np.int32), [codes(10, 8), codes(6, 8), codes(2, 8), codes(8), codes(8, seed=1)]
    parameters = [make(seed=seed) for make in (scales, codes) for seed in range(5)]
    inputs = tokens, tokens % 2, *tables, np.int32([[1, 1, 1, 0], [1, 0, 0, 0]]), *parameters
    check(*microsoft("QEmbedLayerNormalization", *inputs, outputs=2, constants=[*range(2, 7), *range(8, 18)]))


@pytest.mark.parametrize(("dtype", "each"), [(I8, (2, 20)), (U8, (2,))])
def test_quantized_lstm(dtype, each):
    w, r, bias = weights(2, 8, 20, dtype=dtype), weights(2, 5, 20, dtype=dtype), random(2, 40)
    w_scale, r_scale = scales(*each) / 8, scales(*each, seed=1) / 8
    zero = np.full(each, 120 if dtype == U8 else 0, dtype)
    inputs = X, w, r, bias, None, None, None, None, w_scale, zero, r_scale, zero
    options = {"hidden_size": 5, "direction": "bidirectional", "outputs": 3}
    check(*microsoft("DynamicQuantizeLSTM", *inputs, constants=[1, 2, 8, 9, 10, 11], **options))


def nibbles(*shape):
    return (codes(*shape, dtype=I8) >> 4).astype(ml_dtypes.int4)


@pytest.mark.parametrize(
    ("data", "shape", "zeros", "attributes"),
    [
        (codes(6, 16), (6, 2), None, {}),
        (codes(6, 24), (6, 3), codes(6, 2), {}),
        (codes(6, 32), (6, 2), codes(6, 2), {"bits": 8}),
        (nibbles(6, 40), (6, 3), nibbles(6, 3), {}),
        (nibbles(40, 4), (3, 4), None, {"quantize_axis": 0}),
        (nibbles(32, 6), (2, 6), nibbles(2, 6), {"quantize_axis": 0, "gather_axis": 1}),
    ],
)
def test_gather_block_quantized(data, shape, zeros, attributes):
    inputs = data, np.int64([[5, 0, -1], [2, -6, 50]]), scales(*shape), zeros
    constants = [0, 2] + [3] * (zeros is not None)
    check(*microsoft("GatherBlockQuantized", *inputs, constants=constants, block_size=16, **attributes))


def quantized(dtype, *shape, seed=0):
    return codes(*shape, dtype=dtype, seed=seed), scales(seed=seed), codes(dtype=dtype, seed=seed) // 2


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("QLinearAdd", [(3, 8), (8,)], {}),
        ("QLinearMul", [(3, 1), (3, 8)], {}),
        ("QLinearSigmoid", [(3, 8)], {}),
        ("QLinearLeakyRelu", [(3, 8)], {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", [(2, 3, 4, 5)], {}),
        ("QLinearGlobalAveragePool", [(2, 3, 4, 5)], {"channels_last": 1}),
        ("QLinearAveragePool", [(1, 3, 6, 5)], {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
        ("QLinearAveragePool", [(1, 6, 5, 3)], {"kernel_shape": [2, 2], "channels_last": 1}),
        ("QLinearConcat", [(2, 3), (2, 4), (2, 1)], {"axis": 1}),
        ("QLinearWhere", [(3, 8), (8,)], {}),
        ("QGemm", [(3, 8), (5, 8)], {"transB": 1, "alpha": 0.1}),
    ],
)
def test_the_qlinear_family(op, shapes, attributes, dtype):
    operands = [x for seed, shape in enumerate(shapes) for x in quantized(dtype, *shape, seed=seed)]
    result = [np.float32(0.0317), dtype(60)]
    inputs = {
        "QLinearConcat": result + operands,
        "QLinearWhere": [random(3, 8) > 0, *operands, *result],
        "QGemm": [*operands, random(5, dtype=np.int32) * 100, *result],
    }.get(op, operands + result)
    check(*microsoft(op, *inputs, **attributes))


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax(opset):
    text = f"""g (uint8[2,3,4] x) => (uint8[2,3,4] y) {{
        y = com.microsoft.QLinearSoftmax<opset={opset}, axis=1>(x, x_scale, x_zero, y_scale, y_zero)
    }}"""
    model = parse(text, x_scale=scales(), x_zero=U8(90), y_scale=np.float32(1 / 256), y_zero=U8(0))
    check(model, {"x": codes(2, 3, 4)})
