"""`device="reference"`: evaluates the primitives just as lowering made them, with none of the passes."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strida.codegen.dataflow import Accesses, with_dataflow
from strida.executable.run import Launch, Observer, Run, StepInfo
from strida.ir.dtypes import Array
from strida.ir.primitives import Branch, Input, Loop, in_order
from strida.ir.sizes import evaluate, total
from strida.ir.tensor import Buffer, Tensor
from strida.lazy import lazy
from strida.reference import Evaluator


@dataclass
class ReferenceProgram:
    inputs: Sequence[Input]
    outputs: Sequence[Tensor]

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in in_order(x.buffer for x in self.outputs) if buffer.operands]

    def bind(self, values: Mapping[str, int]) -> Launch:
        sizes = [evaluate(buffer.size, values) * buffer.dtype.itemsize for buffer in self.buffers()]
        memory = max(sizes, default=0) + sum(evaluate(x.size, values) * x.dtype.itemsize for x in self.outputs)

        def launch(arrays: Sequence[Array], run: Run) -> list[Array]:
            run.reserve(memory)
            evaluator = Evaluator(values, dict(zip(self.inputs, arrays, strict=True)), run.poll)
            if run.observer is not None:
                evaluator.on_computed = functools.partial(self._report, run.observer, evaluator.values)
            results = [np.array(result, order="C") for result in evaluator.run(self.outputs)]
            run.flops += evaluator.flops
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
    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> ReferenceProgram:
        return ReferenceProgram(inputs, outputs)
