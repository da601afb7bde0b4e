"""Products of quantised weights on integers, and lookups in quantised tables."""

from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import strida
from strida import expr as E
from strida import tuning
from strida.codegen.cpu.processors import native_target
from strida.runtime.model import session_of
from strida.runtime.packing import Packer
from tests.kernel.test_templates import kinds
from tests.support import DEVICES, assert_same, onnxruntime_answers, random, single

HAS_BYTE_PRODUCTS = native_target().vector_bytes > 16 or native_target().integer_dot == "sdot"
# The values and bytes of a block, and where its float16 scales lie.
FORMATS = {
    "q4_0": (32, 18, [0]), "q4_1": (32, 20, [0, 2]), "q5_0": (32, 22, [0]), "q5_1": (32, 24, [0, 2]),
    "q8_0": (32, 34, [0]), "q2_k": (256, 84, [80, 82]), "q3_k": (256, 110, [108]), "q4_k": (256, 144, [0, 2]),
    "q5_k": (256, 176, [0, 2]), "q6_k": (256, 210, [208]), "iq4_nl": (32, 18, [0]), "iq4_xs": (256, 136, [0]),
}  # fmt: skip


def quantized(name, rows, depth):
    """Random blocks as an expression, and their values by ONNX's reference."""
    values, size, scales = FORMATS[name]
    rng = np.random.default_rng(size)
    blocks = rng.integers(0, 256, (rows * depth // values, size), np.uint8)
    for place in scales:
        blocks[:, place : place + 2] = rng.uniform(-1, 1, (len(blocks), 1)).astype("<f2").view(np.uint8)
    attributes = {"format": f"gguf:{name}", "shape": [rows, depth], "output_dtype": 1}
    model, feeds = single("DequantizePacked", blocks.ravel(), opset=29, **attributes)
    (matrix,) = ReferenceEvaluator(onnx.load_from_string(model)).run(None, feeds)
    return E.op("DequantizePacked", E.const(blocks.ravel()), **attributes), matrix


def on_the_grid(rows, depth):
    """Activations that rounding leaves as they are: whole numbers, with 127 in every 16, times a scale for each 128."""
    rng = np.random.default_rng(rows)
    codes = rng.integers(-127, 128, (rows, depth))
    codes[:, 5::16] = rng.choice([-127, 127], (rows, depth // 16))
    return (codes * np.repeat(rng.uniform(0.1, 2, (rows, depth // 128)), 128, 1)).astype(np.float32)


def assert_close(got, want, tolerance=1e-5):
    assert_same(got, want.astype(np.float32), 0, tolerance * np.abs(want).max())


def weight_bytes(model):
    blocks = {block for program in session_of(model).compiled.programs() for block in program.constants.values()}
    return sum(block.size for block in blocks)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_blocks(name):
    weights, matrix = quantized(name, 75, 512)
    model = strida.build({"y": E.input("x", ("rows", 512)) @ weights.T + 1}, precision="int8")
    for rows in (1, 2, 9, 17) if name in ("q4_0", "q8_0", "q6_k") else (9,):
        x = on_the_grid(rows, 512)
        assert_close(model(x), x.astype(float) @ matrix.T + 1)
    assert ("coded_gemm" in kinds(model)) == HAS_BYTE_PRODUCTS


@pytest.mark.skipif(not HAS_BYTE_PRODUCTS, reason="the products are in floats")
@pytest.mark.parametrize("name", ["q5_0", "q4_k"])
def test_packing_by_compiled_code(name, monkeypatch):
    monkeypatch.setattr(tuning, "WORTH_COMPILING", 0)
    (weights, matrix), x = quantized(name, 300, 512), on_the_grid(1, 512)
    model = strida.build({"y": E.input("x", (1, 512)) @ weights.T}, precision="int8")
    with mock.patch.object(Packer, "fill", autospec=True, side_effect=Packer.fill) as fill:
        assert_close(model(x), x.astype(float) @ matrix.T)
    assert fill.called


@pytest.mark.skipif(not HAS_BYTE_PRODUCTS, reason="the products are in floats")
@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q4_k", "q6_k"])
def test_weights_stay_about_as_small_as_in_the_file(name):
    model = strida.build({"y": E.input("x", (1, 512)) @ quantized(name, 64, 512)[0].T}, precision="int8")
    model(on_the_grid(1, 512))
    values, size, _ = FORMATS[name]
    assert weight_bytes(model) <= 1.04 * 64 * 512 // values * size


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, False), (4, 128, True), (8, 16, True), (2, 64, False)]
)
def test_matmul_n_bits_rounds_its_activations_only_if_it_says_so(bits, block, has_zeros):
    rng, blocks = np.random.default_rng(0), 256 // block
    packed = rng.integers(0, 256, (40, blocks, block * bits // 8), np.uint8)
    zeros = [rng.integers(0, 256, (40, -(-blocks * bits // 8)), np.uint8)] * has_zeros
    inputs = random(2, 7, 256), packed, random(40, blocks), *zeros
    attributes = {"K": 256, "N": 40, "bits": bits, "block_size": block, "constants": range(1, len(inputs))}
    exact, feeds = single("MatMulNBits", *inputs, domain="com.microsoft", **attributes)
    coarse, _ = single("MatMulNBits", *inputs, domain="com.microsoft", accuracy_level=4, **attributes)
    for data, tolerance, on_integers in ((exact, 1e-5, False), (coarse, 1e-2, HAS_BYTE_PRODUCTS)):
        model = strida.load(data)
        assert_close(model.run(feeds)["out0"], onnxruntime_answers(exact, feeds)[0], tolerance)
        assert ("coded_gemm" in kinds(model)) == on_integers
    feeds = {"in0": on_the_grid(14, 256).reshape(2, 7, 256)}
    assert_close(model.run(feeds)["out0"], onnxruntime_answers(exact, feeds)[0])


def test_rounding_keeps_zeros_and_nans():
    model = strida.build({"y": E.input("x", (3, 256)) @ quantized("q4_1", 32, 256)[0].T}, precision="int8")
    x = np.zeros((3, 256), np.float32)
    x[1, 40], x[2, 3] = np.nan, 1e-44
    y = model(x)
    assert not y[0].any() and np.isnan(y[1]).all() and np.abs(y[2]).max() < 1e-30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["q4_0", "q6_k", "q4_k", "bfloat16"])
def test_a_table_is_looked_up_before_it_is_unpacked(name, device):
    if name == "bfloat16":
        matrix = random(300, 256).astype(ml_dtypes.bfloat16)
        table = E.const(matrix).astype("float32")
    else:
        table, matrix = quantized(name, 300, 256)
    model = strida.build({"y": table[E.input("rows", ("a", 2), "int64")]}, device=device)
    rows = np.array([[299, 0], [-1, 17], [5, 5]])
    assert_close(model(rows), matrix[rows].astype(float), 1e-6)
    assert device == "reference" or weight_bytes(model) <= 300 * 256 * (2.1 if name == "bfloat16" else 1.2)
    with pytest.raises(strida.InputError, match="300"):
        model(rows + 1)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_matrix_that_the_run_picks_from_a_stack(precision):
    weights, matrix = quantized("q4_k", 5 * 64, 256)
    picked = weights.reshape(5, 64, 256)[E.input("which", (), "int64")]
    model, x = strida.build({"y": E.input("x", (3, 256)) @ picked.T}, precision=precision), on_the_grid(3, 256)
    for which in (4, 0, 2):
        assert_close(model(x=x, which=np.array(which)), x.astype(float) @ matrix.reshape(5, 64, 256)[which].T)
    assert weight_bytes(model) < matrix.size
    assert ("coded_gemm" in kinds(model)) == (HAS_BYTE_PRODUCTS and precision == "int8")


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_large_matrices_of_halves_stay_halves(half):
    matrix = random(530, 512).astype(half)
    model = strida.build({"y": E.input("x", ("rows", 512)) @ E.const(matrix).astype("float32").T})
    for x in (random(1, 512), random(23, 512)):
        assert_close(model(x), x.astype(float) @ matrix.astype(float).T)
    assert weight_bytes(model) < 1.2 * matrix.nbytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "rows"), [("q4_0", 1), ("q8_0", 3), ("q4_k", 1), ("q5_k", 2), ("q6_k", 1), ("f2", 2)])
def test_a_few_rows_in_floats(name, rows, device):
    matrix = random(30, 2304).astype("f2")
    weights, matrix = (E.const(matrix).astype("float32"), matrix) if name == "f2" else quantized(name, 30, 2304)
    model, x = strida.build({"y": E.input("x", (rows, 2304)) @ weights.T + 1}, device=device), random(rows, 2304)
    assert_close(model(x), x.astype(float) @ matrix.T + 1)
    assert device in ("cpu", "reference") or kinds(model) == ["streamed"]
