"""The gradient of every case in the operators' tables, against finite differences in float64."""

import importlib
import zlib
from pathlib import Path

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.support import DEVICES, single

# Their results hold no floats, follow float inputs only in steps, or are drawn at random.
NO_GRADIENT = {"Range", "QuantizeLinear", "DynamicQuantizeLinear", "Dropout", "NonMaxSuppression"}
SIZES = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (0, 1), "Pad": ()}  # float inputs that decide shapes
STEP = 1e-6


def cases():
    for file in sorted((Path(__file__).parents[1] / "ops").glob("test_*.py")):
        for test in vars(importlib.import_module(f"tests.ops.{file.stem}")).values():
            marks = (
                getattr(test, "pytestmark", ())
                if "check_case" in getattr(test, "__code__", cases.__code__).co_names
                else ()
            )
            for mark in marks:
                for case in mark.args[1] if mark.args[0] == ("op", "inputs", "options") else ():
                    op, inputs, options = case.values
                    if (
                        op not in NO_GRADIENT
                        and not options.get("domain", "").startswith("ai.onnx.ml")
                        and varied(op, inputs)
                    ):
                        yield case


def varied(op, inputs):
    arrays = {
        place: np.asarray(x) for place, x in enumerate(inputs) if x is not None and place not in SIZES.get(op, ())
    }
    return [place for place, x in arrays.items() if x.dtype == "float32" and x.size and np.abs(x).max() < 100]


def weighted_sum(op, inputs, options, dtype, is_open):
    """Of the float outputs, with fixed random weights; and the inputs that vary."""
    places = varied(op, inputs)
    arrays = [
        x if x is None or np.asarray(x).dtype != "float32" or n in SIZES.get(op, ()) else np.asarray(x, dtype)
        for n, x in enumerate(inputs)
    ]
    fixed = [place for place, x in enumerate(inputs) if x is not None and place not in places]
    data, feeds = single(op, *arrays, constants=fixed, **options | {"open_sizes": False})
    shapes = {"in0": [f"size_{axis}_" for axis in range(feeds["in0"].ndim)]} if is_open and "in0" in feeds else {}
    model = strida.load(data, device="reference", shapes=shapes)
    xs = {info.name: E.input(info.name, info.shape, dtype) for info in model.inputs}
    ys = model(**xs)
    terms = [
        (y.astype(dtype) * np.random.default_rng(0).standard_normal(value.shape).astype(dtype)).sum()
        for y, value in zip(ys if isinstance(ys, tuple) else [ys], model.run(feeds).values(), strict=True)
        if value.dtype.kind == "f" and (op != "LayerNormalization" or y is ys or y is ys[0])
    ]
    return sum(terms, E.const(0, dtype)), xs, feeds


def gradients(total, xs, feeds, device):
    results = dict(zip((f"d_{name}" for name in xs), E.grad(total, list(xs.values())), strict=True))
    return list(strida.build(results, device=device).run(feeds).values())


@pytest.mark.parametrize(("op", "inputs", "options"), list(cases()))
def test_gradient(op, inputs, options):
    rng = np.random.default_rng(seed := zlib.crc32(repr((op, options)).encode()))
    total, xs, feeds = weighted_sum(op, inputs, options, "float64", is_open=False)
    # Away from ties and kinks, and to values that float32 holds too.
    feeds = {name: (x + 1e-3 * rng.uniform(0.1, 1, x.shape)).astype("f4").astype("f8") for name, x in feeds.items()}
    found, function = (
        gradients(total, xs, feeds, "cpu" if "Roi" in op else "reference"),
        strida.build({"total": total, **{f"_{n}": x for n, x in xs.items()}}, device="reference"),
    )
    if not np.isfinite(function.run(feeds)["total"]):
        pytest.skip("outside the function's domain")
    for (name, x), gradient in zip(feeds.items(), found, strict=True):
        direction = rng.standard_normal(x.shape)
        ahead, behind = (function.run(feeds | {name: x + sign * STEP * direction})["total"] for sign in (1, -1))
        slope = (gradient * direction).sum()
        np.testing.assert_allclose(
            slope, (ahead - behind) / (2 * STEP), rtol=1e-4, atol=1e-6 * (1 + abs(ahead)), err_msg=name
        )
    if seed % 6 == 0:  # compiled, with open sizes
        total, xs, _ = weighted_sum(op, inputs, options, "float32", is_open=True)
        for got, want in zip(
            gradients(total, xs, {n: x.astype("f4") for n, x in feeds.items()}, DEVICES[0]), found, strict=True
        ):
            np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3 * max(np.abs(want).max(), 1e-2))
