"""The ways in which weights are stored."""

import numpy as np
import pytest
from circle_schema.v0_10.circle.TensorType import TensorType
from flatbuffers import flexbuffers

from strida import UnsupportedError
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options, scaled, table

ROWS, COLUMNS = SHAPE = 4, 64
IDENTITY = [[np.eye(COLUMNS, dtype="float32")]]  # survives the rounding of a hybrid layer's input


def integers(low, high, shape=SHAPE):
    return np.random.default_rng(0).integers(low, high, shape, endpoint=True)


def packed(values, bits):
    fields = (values & (2**bits - 1)).reshape(-1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(axis=1).astype("uint8")


def multiply_by(model, weights):
    main = model.main
    operands = [main.input((COLUMNS, COLUMNS)), weights, -1]
    main.returns(main.apply("FULLY_CONNECTED", operands, options("FullyConnected"), (COLUMNS, ROWS)))
    return model


def largest_constant(model):
    return max(oracles.read(model.to_bytes()).initializers.values(), key=np.size)


def test_weights_are_views_of_the_file():
    model = ModelBuilder()
    data = multiply_by(model, model.main.constant(integers(-9, 9).astype("int8"), quantization=scaled(0.1))).to_bytes()
    weights = max(oracles.read(data).initializers.values(), key=np.size)
    assert weights.dtype == np.int8
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8))


@pytest.mark.parametrize("bits", [2, 4])
def test_packed_weights(bits):
    model, values = ModelBuilder(), integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    weights = model.main.constant(packed(values, bits), SHAPE, f"int{bits}", quantization=scaled([0.1, 0.2, 0.3, 0.4]))
    oracles.check_model(multiply_by(model, weights), IDENTITY, oracles.xnnpack)
    assert largest_constant(model).dtype.name == "int4"


def test_blockwise_weights():
    model = ModelBuilder()
    scales = model.main.constant((integers(1, 9, (ROWS, 2)) / 16).astype("float16"))
    details = table("BlockwiseQuantization", scales=scales, zeroPoints=-1, blockSize=32)
    quantization = table("QuantizationParameters", detailsType=2, details=details)
    weights = model.main.constant(packed(integers(-8, 7), 4), SHAPE, "int4", quantization=quantization)
    oracles.check_model(multiply_by(model, weights), IDENTITY, oracles.xnnpack)


@pytest.mark.parametrize("blocks", [[2, 16], [4, 1], [1, 8]])
def test_a_block_shape_overrides_the_block_size(blocks):
    model = ModelBuilder()
    scales = model.main.constant((integers(1, 9, np.floor_divide(SHAPE, blocks)) / 16).astype("float32"))
    details = table("BlockwiseQuantization", scales=scales, zeroPoints=-1, blockSize=32, blockShape=blocks)
    quantization = table("QuantizationParameters", detailsType=2, details=details)
    weights = model.main.constant(integers(-8, 7).astype("int8"), quantization=quantization)
    model.main.returns(model.main.apply("DEQUANTIZE", [weights], shape=SHAPE))
    oracles.check_model(model, [[]])


def test_a_quant_spec_that_centres_the_weights_is_refused():
    def layer(spec):
        model = ModelBuilder()
        weights = model.main.constant(packed(integers(-2, 1), 2), SHAPE, "int2", quantization=scaled([1, 2, 3, 4]))
        settings = multiply_by(model, weights).main.table.operators[0].builtinOptions
        settings.quantSpec = list(flexbuffers.Dumps({"spec": spec, "act_dilation": 0.0}))
        return model

    oracles.check_model(layer("int2_fp32_int4_e8m0_drq"), IDENTITY)
    with pytest.raises(UnsupportedError, match="cint2"):
        oracles.read(layer("cint2_fp32_int4_e8m0_drq").to_bytes())


@pytest.mark.parametrize("kind", ["GGML_Q4_0", "GGML_Q8_0"])
def test_ggml_blocks(kind):
    """onert's kernels for these do not run on every processor, so the oracle gets the weights as floats."""
    values = integers(-8, 7, (ROWS * COLUMNS // 32, 32))
    scales = (integers(1, 9, (len(values), 1)) / 16).astype("float16")
    payload = values if kind == "GGML_Q8_0" else (values[:, :16] + 8) + 16 * (values[:, 16:] + 8)
    blocks = np.hstack([scales.view("uint8"), payload.astype("uint8")])
    model, plain = ModelBuilder(circle=True), ModelBuilder()
    multiply_by(model, model.main.constant(blocks, SHAPE, getattr(TensorType, kind)))
    multiply_by(plain, plain.main.constant((values * scales).astype("float32").reshape(SHAPE)))
    oracles.check(model.to_bytes(), IDENTITY, oracles.litert(plain.to_bytes(), IDENTITY))


def level(size=0, segments=None, indices=None):
    if segments is None:
        return table("DimensionMetadata", denseSize=size)
    segments, indices = table("Int32Vector", values=segments), table("Uint8Vector", values=indices)
    vectors = {"arraySegmentsType": 1, "arraySegments": segments, "arrayIndicesType": 3, "arrayIndices": indices}
    return table("DimensionMetadata", format=1, **vectors)


@pytest.mark.parametrize(
    ("count", "order", "blocked", "levels"),
    [
        (5, [0, 1], None, [level(4), level(0, [0, 2, 2, 3, 5], [0, 9, 63, 1, 2])]),
        (12, [0, 1, 2], [1], [level(4), level(0, [0, 1, 1, 3, 3], [15, 0, 7]), level(4)]),
        (12, [0, 1, 2, 3], [0, 1], [level(2), level(0, [0, 2, 3], [0, 31, 5]), level(2), level(2)]),
    ],
)
def test_sparse_weights(count, order, blocked, levels):
    model = ModelBuilder()
    sparsity = table("SparsityParameters", traversalOrder=order, blockMap=blocked, dimMetadata=levels)
    sparse = model.main.constant(np.arange(1, count + 1, dtype="float32"), SHAPE, sparsity=sparsity)
    oracles.check_model(multiply_by(model, model.main.apply("DENSIFY", [sparse], shape=SHAPE)), IDENTITY)


def test_weights_after_the_flatbuffer():
    model, values, offset = ModelBuilder(), integers(-9, 9).astype("float32"), 4096
    multiply_by(model, model.main.constant(values))
    model.table.buffers[-1] = table("Buffer", offset=offset, size=values.nbytes)
    data = model.to_bytes().ljust(offset, b"\0") + values.tobytes()
    oracles.check(data, IDENTITY, oracles.litert(data, IDENTITY))


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_floats_stop_at_the_ends_of_a_packed_type(dtype):
    model = ModelBuilder()
    main = model.main
    main.returns(main.apply("CAST", [main.apply("CAST", [main.input((6,))], None, (6,), dtype)], shape=(6,)))
    oracles.check_model(model, [[np.float32([-20, -1.7, 0.6, 2.5, 7.9, 99])]], engines=[oracles.native])
