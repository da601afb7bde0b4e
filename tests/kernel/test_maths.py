"""The error of each vector function against float64, and the conversions of 16-bit floats."""

import ctypes
import math
import platform

import ml_dtypes
import numpy as np
import pytest

import strida
from strida.codegen.cpu import jit
from strida.codegen.cpu.processors import native_target
from strida.codegen.kernel import elementwise, maths
from strida.codegen.kernel.ir import I64, Builder
from strida.codegen.kernel.llvm import emit
from tests.support import single

SINGLE = np.dtype(np.float32)
erfc = np.vectorize(math.erfc)


@pytest.fixture(params=["", "x86-64"] if platform.machine() == "x86_64" else [""])
def target(request, monkeypatch):
    """The baseline has neither fused multiply-adds nor F16C."""
    monkeypatch.setenv("STRIDA_CPU", request.param)
    return native_target()


def compiled(function, x, target, dtype=SINGLE):
    padded = np.resize(x, x.size + -x.size % target.lanes)
    result = np.empty(padded.size, dtype)
    k = Builder([elementwise.stored_type(x.dtype).pointer, elementwise.stored_type(dtype).pointer, I64])
    source, destination, count = k.parameters
    for index in k.range(0, count, target.lanes):
        (destination + index).store(function((source + index).load(target.lanes)))
    code = emit(k, "test")
    library = jit.load([code], target)[code.name]
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address(code.name))
    call(padded.ctypes.data, result.ctypes.data, padded.size)
    return result[: x.size]


def samples():
    """Every magnitude, NaN included, and densely where the functions change."""
    spread = np.arange(0, 2**32, 40_009, dtype=np.uint64).astype(np.uint32).view(np.float32)
    dense = [np.linspace(-end, end, 60_001) for end in (1.5, 8, 100)]
    with np.errstate(invalid="ignore"):
        return np.concatenate([spread, *dense, [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]]).astype(np.float32)


# name: (the true function, relative error, absolute error)
BOUNDS = {
    "exp": (np.exp, 3e-7, math.exp(-86.4)),
    "expm1": (np.expm1, 8e-7, 0),
    "log": (np.log, 3e-7, 0),
    "log1p": (np.log1p, 4e-7, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4e-7, 1e-38),
    "tanh": (np.tanh, 4e-7, 0),
    "atan": (np.arctan, 3e-7, 0),
    "erf": (np.vectorize(math.erf), 5e-7, 2e-45),
    "gelu": (lambda x: np.where(x == -np.inf, 0, x / 2 * erfc(-x / math.sqrt(2))), 5e-7, 1e-6),
}


@pytest.mark.parametrize("name", maths.FUNCTIONS)
def test_error_is_bounded(name, target):
    truth, relative, absolute = BOUNDS[name]
    x = samples()
    with np.errstate(all="ignore"):
        want = truth(x.astype(np.float64))
        want[np.isposinf(want.astype(np.float32))] = np.inf
    np.testing.assert_allclose(compiled(maths.FUNCTIONS[name], x, target), want, relative, absolute)


def test_the_exponential_for_softmax(target):
    x = -abs(samples())
    np.testing.assert_allclose(compiled(maths.exp_of_negative, x, target), np.exp(x.astype(np.float64)), 5e-6, 2e-19)


@pytest.mark.parametrize(("op", "truth"), [("Sin", np.sin), ("Cos", np.cos)])
def test_sines_of_every_angle(op, truth, target):
    x = np.concatenate([samples(), np.arange(1, 10**7, 997) * np.pi / 2], dtype=np.float32)
    model, feeds = single(op, np.random.default_rng(0).permutation(x))
    got = strida.load(model)(**feeds)
    with np.errstate(invalid="ignore"):
        want = truth(feeds["in0"].astype(np.float64))
    # Near a zero, what is left is float64's rounding of the angle.
    allowed = 3e-7 * abs(want) + 3e-16 * np.minimum(abs(feeds["in0"]), maths.WIDEST_ANGLE) + 1e-44
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert not (abs(got - want) > allowed).any()
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def assert_converts(x, dtype, target):
    got = compiled(lambda value: elementwise.cast(value, x.dtype, dtype, target.converts_float16), x, target, dtype)
    with np.errstate(all="ignore"):
        want, bits = x.astype(dtype), f"u{dtype.itemsize}"
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
        np.testing.assert_array_equal(got.view(bits)[~np.isnan(want)], want.view(bits)[~np.isnan(want)])


@pytest.mark.parametrize("half", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_every_half_and_every_tie_between_two(half, target):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    assert_converts(halves, SINGLE, target)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float64)
        ties = np.append((exact[:-1] + exact[1:]) / 2, [65520, -65520]).astype(np.float32)
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        assert_converts(np.concatenate([halves.astype(np.float32), ties, *near, samples()]), half, target)
