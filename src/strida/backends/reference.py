"""`device="reference"`: evaluates the primitives just as lowering made them, with none of the passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strida.backends.interface import Launch, Run, StepInfo
from strida.ir.dtypes import Array
from strida.ir.primitives import Input, in_order
from strida.ir.sizes import evaluate
from strida.ir.tensor import Buffer, Tensor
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
            results = [np.array(result, order="C") for result in evaluator.run(self.outputs)]
            run.flops += evaluator.flops
            return results

        return launch

    @property
    def steps(self) -> list[StepInfo]:
        return [StepInfo(type(x).__name__.lower(), x.shape, (x.origin,), x.flops, 0, "") for x in self.buffers()]


class ReferenceBackend:
    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> ReferenceProgram:
        return ReferenceProgram(inputs, outputs)
