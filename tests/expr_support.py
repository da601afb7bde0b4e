"""Holds a built model, its saved form and onnxruntime's reading of that against expected values."""

import numpy as np
import onnx

import strida
from strida import expr as E
from tests.support import DEVICES, assert_same, onnxruntime_answers


def check_built(outputs, *calls, valid=True):
    """Each call is (feeds, wanted outputs). `valid` is off only where ONNX cannot state an output's rank."""
    models = [strida.build(outputs, device=device) for device in DEVICES]
    saved = models[0].to_bytes()
    if valid:
        onnx.checker.check_model(saved, full_check=True)
    models.append(strida.load(saved, device="reference"))
    for feeds, wanted in calls:
        for answers in [onnxruntime_answers(saved, feeds), *(model.run(feeds).values() for model in models)]:
            for got, want, info in zip(answers, wanted, models[0].outputs, strict=True):
                assert_same(got, want)
                assert info.dtype == got.dtype
                if info.shape is not None:
                    assert all(isinstance(a, str) or a == b for a, b in zip(info.shape, got.shape, strict=True))
    return models[0]


def check_function(function, oracle, *arrays):
    """Compares `function` on expressions with `oracle` on arrays, once with fixed sizes and once with open ones."""
    feeds = {f"in{i}": np.asarray(x) for i, x in enumerate(arrays)}
    wanted = listed(oracle(*arrays))
    for open_sizes in (False, True):
        inputs = [E.input(name, [None] * x.ndim if open_sizes else x.shape, x.dtype) for name, x in feeds.items()]
        check_built({f"out{i}": y for i, y in enumerate(listed(function(*inputs)))}, (feeds, wanted))


def listed(values):
    return list(values) if isinstance(values, tuple | list) else [values]
