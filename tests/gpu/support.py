import numpy as np

import strida
from tests.support import assert_same, onnxruntime_answers

# Relative to the largest value, as long sums cancel. For halves it is four times their unit of rounding.
_TOLERANCES = {"fp32": 2e-5, "fp16": 2**-9, "bf16": 2**-6}


def steps(model):
    return [step for program in model._compiled.executor.programs() for step in program.steps]


def kinds(model):
    return [step.kernel.rsplit("_", 1)[0] for step in steps(model)]


def agree(gpu, data, *calls, precision="fp32", **options):
    """Holds the model against onnxruntime, and returns it. Each call runs three times, as replays take other paths."""
    model = strida.load(data, device=gpu.name, precision=precision, **options)
    for feeds in calls:
        wanted = onnxruntime_answers(data, feeds)
        for _ in range(3):
            for got, want in zip(model.run(feeds).values(), wanted, strict=True):
                assert_same(got, want, 0, _TOLERANCES[precision] * np.abs(want).max())
    return model
