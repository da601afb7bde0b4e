"""`device="reference"`: evaluates the primitives just as lowering made them, with none of the passes."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strida.executable.dataflow import Accesses, with_dataflow
from strida.executable.steps import StepInfo
from strida.ir.lowered import Lowered
from strida.ir.primitives import Branch, Loop, in_order
from strida.ir.sizes import evaluate, total, varies_in_run
from strida.ir.tensor import Buffer, Tensor
from strida.lazy import lazy
from strida.reference import Evaluator
from strida.runtime.execution import Destinations, Residence, fill
from strida.runtime.program import Launch
from strida.runtime.run import Observer, Run


class ReferenceProgram:
    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self.conditions = lowered, lowered.conditions
        self.outputs = [x for _, x in lowered.outputs]

    def buffers(self) -> list[Buffer]:
        roots = (x.buffer for x in (*self.lowered.measures, *self.outputs))
        return [buffer for buffer in in_order(roots) if buffer.operands]

    def bind(self, values: Mapping[str, Any]) -> Launch | None:
        if (symbols := self.conditions.match(values)) is None:
            return None

        def size(x: Tensor) -> int:
            return 0 if varies_in_run(x.size) else int(evaluate(x.size, symbols)) * x.dtype.itemsize

        memory = max((size(buffer.tensor) for buffer in self.buffers()), default=0) + sum(map(size, self.outputs))

        def launch(arrays: Sequence[Any], run: Run, destinations: Destinations) -> list[Any]:
            run.reserve(memory)
            evaluator = Evaluator(symbols, dict(zip(self.lowered.inputs, arrays, strict=True)), run.poll)
            if run.observer is not None:
                evaluator.on_computed = functools.partial(self._report, run.observer, evaluator.values)
            measures = self.lowered.measures
            results = [np.array(x, order="C") for x in evaluator.run([*measures, *self.outputs])[len(measures) :]]
            run.flops += evaluator.flops
            for (name, _), (number, target) in zip(self.lowered.outputs, enumerate(destinations or ()), strict=False):
                results[number] = (
                    results[number] if isinstance(target, Residence) else fill(name, target, results[number])
                )
            return results

        return launch

    @property
    def steps(self) -> list[StepInfo]:
        return list(self._steps.values())

    @lazy
    def _steps(self) -> dict[Buffer, StepInfo]:
        """Without branches and loops, whose time is that of the steps inside them."""
        buffers = [buffer for buffer in self.buffers() if not isinstance(buffer, Branch | Loop)]
        accesses = [Accesses([x.buffer for x in buffer.operands], buffer) for buffer in buffers]
        return dict(zip(buffers, with_dataflow(list(map(_describe, buffers)), accesses), strict=True))

    def _report(self, observer: Observer, values: Mapping[str, int], buffer: Buffer, started: float) -> None:
        seconds = time.perf_counter() - started
        if buffer in self._steps:
            observer(self._steps[buffer], values, started, seconds)


def _describe(buffer: Buffer) -> StepInfo:
    moved = total(x.unbroadcast().size * x.dtype.itemsize for x in (*buffer.operands, buffer.tensor))
    origins = (buffer.origin,) if buffer.origin else ()
    return StepInfo(type(buffer).__name__.lower(), buffer.shape, origins, buffer.flops, moved, "", device="reference")


class ReferenceBackend:
    is_cautious = True

    def compile(self, lowered: Lowered, run: Run, pins: Mapping[str, str]) -> ReferenceProgram:
        return ReferenceProgram(lowered)
