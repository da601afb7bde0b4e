from contextlib import suppress
from unittest import mock

import numpy as np

import strida
from strida.codegen.gpu.pipeline import Draft
from strida.codegen.gpu.target import Target
from strida.ir.dtypes import named
from strida.runtime.reference import ReferenceBackend
from tests.support import assert_same, onnxruntime_answers

# Relative to the largest value, as long sums cancel. For halves it is four times their unit of rounding.
_TOLERANCES = {"fp32": 2e-5, "fp16": 2**-9, "bf16": 2**-6}
H100 = Target("cuda", 132, 99 << 10, 10**12, capability=90)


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


def kernels_for(target, data, feeds, half=None):
    """The name and the group of each kernel in the model's first plan, for a GPU that need not be there."""
    found = []

    def generate_only(backend, inputs, outputs, run):
        calls = Draft(outputs, target, half and named(half), run.poll).calls
        found.extend((call.shader.name, group) for group, call in calls.items())
        raise strida.Stopped

    with mock.patch.object(ReferenceBackend, "compile", generate_only), suppress(strida.Stopped):
        strida.load(data, device="reference").run(feeds)
    return found
