"""The elementary functions and conversions on each GPU, against NumPy in float64."""

import math

import numpy as np
import pytest

import strida
from strida.ir.dtypes import named
from tests.support import assert_same, parse

SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan]
SIZES = np.geomspace(1e-6, 80, 500)
FUNCTIONS = {
    "Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Tanh": np.tanh, "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Softplus": lambda x: np.logaddexp(x, 0), "Reciprocal": np.reciprocal,
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
    "Round": np.rint, "Relu": lambda x: np.maximum(x, 0),
}  # fmt: skip


def test_functions_of_one_argument(gpu):
    x = np.concatenate([SPECIAL, SIZES, -SIZES]).astype(np.float32)
    nodes = " ".join(f"y{op} = {op}(x)" for op in FUNCTIONS)
    model = parse(f"g (float[{x.size}] x) => ({', '.join(f'float[] y{op}' for op in FUNCTIONS)}) {{ {nodes} }}")
    for (op, function), got in zip(FUNCTIONS.items(), strida.load(model, device=gpu.name)(x), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, function(x.astype(np.float64)), 1e-5, 1e-30, err_msg=op)


def test_the_sine_of_a_huge_angle(gpu):
    x = np.geomspace(80, 3e38, 999).astype(np.float32)
    got = strida.load(parse("g (float[n] x) => (float[n] y) { y = Sin(x) }"), device=gpu.name)(x)
    assert_same(got, np.sin(x.astype(np.float64)).astype(np.float32), 0, 3e-7)


@pytest.mark.parametrize(
    ("node", "function"), [("Pow", np.power), ("Mod<fmod=1>", np.fmod), ("Div", np.divide), ("Max", np.maximum)]
)
def test_functions_of_two_arguments(gpu, node, function):
    values = np.float32([*SPECIAL, 0.3, -0.7, 7.25, -11, 13.1])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    got = strida.load(parse(f"g (float[n] a, float[n] b) => (float[n] y) {{ y = {node}(a, b) }}"), device=gpu.name)(
        a, b
    )
    with np.errstate(all="ignore"):
        assert_same(got, function(a.astype(np.float64), b.astype(np.float64)).astype(np.float32), 1e-5, 0)


@pytest.mark.parametrize(("name", "number"), [("float16", 10), ("bfloat16", 16)])
def test_halves_convert_exactly_and_round_to_even(gpu, name, number):
    half = named(name)
    values = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = values.astype(np.float32)
    ties = (wide.view(np.uint32) + (1 << 12 if name == "float16" else 1 << 15)).view(np.float32)
    text = f"g ({name}[n] h, float[n] x) => (float[n] w, {name}[n] y) {{ w = Cast<to=1>(h) y = Cast<to={number}>(x) }}"
    widened, rounded = strida.load(parse(text), device=gpu.name)(values, ties)
    with np.errstate(all="ignore"):
        assert_same(widened, wide, 0, 0)
        assert_same(rounded, ties.astype(half), 0, 0)
