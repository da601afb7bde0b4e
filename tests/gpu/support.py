import numpy as np

import strida
from strida.codegen.cpu.pipeline import CpuPipeline
from strida.codegen.cpu.processors import native_target
from strida.codegen.driver import generate
from strida.codegen.gpu.pipeline import GpuPipeline
from strida.codegen.gpu.target import Target
from strida.ir.dtypes import named
from strida.runtime.model import session_of
from strida.runtime.run import CancellationToken, Run
from tests.support import assert_same, onnxruntime_answers

# Relative to the largest value, as long sums cancel. For halves it is four times their unit of rounding.
_TOLERANCES = {"fp32": 2e-5, "fp16": 2**-9, "bf16": 2**-6}
H100 = Target("cuda", 132, 99 << 10, 10**12, capability=90)


def program_of(model):
    (program,) = session_of(model).compiled.programs()
    return program


def steps(model):
    return [step for program in session_of(model).compiled.programs() for step in program.steps]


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


def calls_for(target, data, feeds, half=None):
    """The GPU's groups and their calls in the model's first plan, for a GPU that need not be there."""
    executor = session_of(strida.load(data)).compiled.executor
    values = {name: np.asarray(x) for name, x in feeds.items()}
    with executor.planner(values).lowering(0, Run(CancellationToken(), 0), cautious=False) as (_, lowered):
        pipelines = CpuPipeline(native_target()), GpuPipeline(target, half and named(half))
        return {group: call for group, call in generate(lowered, pipelines, home=1).calls.items() if group.device}


def kernels_for(target, data, feeds, half=None):
    return [(call.source.name, group) for group, call in calls_for(target, data, feeds, half).items()]
