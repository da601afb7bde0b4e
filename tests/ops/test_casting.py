import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import strida
from strida.ops.library.casting import element_type
from tests.support import DEVICES, assert_same, check, parse, single

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL_FLOATS = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]


def casts(x, dtype, **attributes):
    """What each device makes of `x`. onnxruntime cannot take or give narrow arrays, so ml_dtypes is the oracle."""
    model, feeds = single("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), opset=25, **attributes)
    for device in DEVICES:
        loaded = strida.load(model, device=device)
        yield loaded.run(feeds)["out0"]
        assert loaded.last_run.host_steps == 0


def all_values(name):
    return np.arange(2 ** ml_dtypes.finfo(name).bits, dtype=np.uint8).view(name)


def around_every_boundary(name):
    values = np.unique(all_values(name).astype(np.float32))
    values = values[np.isfinite(values)]
    beyond = values[-1] * np.float32([1.03, 1.04, 1.07, 1.08, 1.5])
    points = np.concatenate([values, values[1:] / 2 + values[:-1] / 2, beyond, -beyond])
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def test_type_numbers_are_those_of_onnx():
    for number in set(helper.get_all_tensor_dtypes()) - {TensorProto.COMPLEX64, TensorProto.COMPLEX128}:
        assert element_type(number) == helper.tensor_dtype_to_np_dtype(number)


@pytest.mark.parametrize("name", [*FLOAT8, *SMALL_FLOATS, "float8_e8m0fnu"])
def test_every_narrow_float_decodes(name):
    for got in casts(all_values(name), np.float32):
        np.testing.assert_array_equal(got, all_values(name).astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", FLOAT8 + SMALL_FLOATS)
def test_narrow_floats_round_to_even(name, saturate):
    special = [0.0, -0.0, 1e-40, -1e-40, 3e38, np.inf, -np.inf] + [np.nan] * (name in FLOAT8)
    x = np.concatenate([around_every_boundary(name), np.float32(special)])
    want = numpy_helper.saturate_cast(x, np.dtype(name)) if saturate else x.astype(name)
    for got in casts(x, name, saturate=saturate):
        np.testing.assert_array_equal(got.view(np.uint8), want.view(np.uint8))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two(mode, saturate):
    x = np.float32([0, 1e-45, 2**-127, 1.5 * 2**-127, 0.74, 0.75, 1, 1.0000001, 1.5, 2**127, 3e38, np.inf, np.nan])
    for got in casts(x, "float8_e8m0fnu", saturate=saturate, round_mode=mode):
        np.testing.assert_array_equal(got.view(np.uint8), numpy_helper.to_float8e8m0(x, saturate, mode).view(np.uint8))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("source", [np.int32, np.float32])
@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_narrow_integers(name, source):
    x = np.concatenate([np.arange(-20, 20, 0.75), [256, 257, -255]]).astype(source)
    for got in casts(x, name):
        assert_same(got.astype(np.int32), x.astype(name).astype(np.int32))
    for got in casts(x.astype(name), source):
        assert_same(got, x.astype(name).astype(source))


@pytest.mark.parametrize("to", [TensorProto.BOOL, TensorProto.INT8, TensorProto.INT64, TensorProto.FLOAT16])
def test_ordinary_casts(to):
    x = np.float32([[0, -0.0, 0.5, -1.5], [2.5, 100.9, -127.9, 1e-8]])
    model, feeds = single("Cast", x, to=to, open_sizes=True)
    check(model, feeds, {"in0": x[:1]}, {"in0": x[:0]})


def test_strings():
    check(*single("Cast", np.array(["1.5", "-INF", "NaN", "1e3"], object), to=TensorProto.FLOAT))
    check(*single("Cast", np.array(["9007199254740993", "-4"], object), to=TensorProto.INT64))
    check(*single("Cast", np.float32([1.5, -2, np.inf, np.nan]), to=TensorProto.STRING))
    model = parse("g (int64[N] x) => (int64[N] y) { t = Cast<to=8>(x) y = CastLike(t, x) }")
    check(model, {"x": np.int64([2**62 + 1, -3])})


def test_a_string_that_is_no_number_is_refused():
    model, feeds = single("Cast", np.array(["seven"], object), to=TensorProto.FLOAT)
    with pytest.raises(strida.InputError, match="seven"):
        strida.load(model, device=DEVICES[0]).run(feeds)
