"""Makes the plan for one example: the whole model in one piece, for a processor that may not be this one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from strida.codegen.constants import digests_of, fold
from strida.codegen.cpu.pipeline import CpuPipeline
from strida.codegen.cpu.processors import native_target
from strida.codegen.cpu.target import Target
from strida.codegen.driver import generate
from strida.codegen.kernel.llvm import Function
from strida.devices.thread_pool import native
from strida.errors import InputError, UnsupportedError
from strida.executable.assembler import assemble
from strida.executable.format import Executable, Register
from strida.ir import guards
from strida.ir.dtypes import Array
from strida.ir.guards import NeedsValue
from strida.ir.lowered import Conditions
from strida.ir.primitives import Input, in_order
from strida.ir.sizes import hint, measured_in, varies_in_run
from strida.ir.tensor import Constant, Tensor
from strida.limits import PHYSICAL_MEMORY
from strida.ops.known import LARGEST_LOADED
from strida.ops.registry import host_step_of, lowering_of
from strida.runtime.executor import Executor
from strida.runtime.plan import Plan
from strida.runtime.planner import Planner
from strida.runtime.run import CancellationToken, Run
from strida.tools.exporting.examples import Example


@dataclass
class NativePlan:
    conditions: Conditions
    outputs: list[Tensor]  # the model's, then the new state
    executable: Executable
    functions: dict[str, Function]
    most_arguments: int  # of a kernel
    source_bytes: int  # of the model's weights that it uses

    def registers_for(self, values: Mapping[str, Array]) -> list[int]:
        """After the prologue of a call that fits, on one thread. Sizes are the same on any processor."""
        executable, parameters = self.executable, self.conditions.parameters(values) or []
        code, registers = np.array(executable.code, np.int64), np.array(executable.registers, np.int64)
        registers[executable.first_parameter :][: len(parameters)] = parameters
        registers[[Register.THREADS, Register.PATIENCE]] = 1, 2**62
        native(native_target()).run(code.ctypes.data, registers.ctypes.data)
        return list(registers.tolist())


class WholePlanner(Planner):
    def __init__(self, executor: Executor, example: Example, values: Mapping[str, Array]) -> None:
        super().__init__(executor.analysis, values, dict(executor.hints), native_flow=True)
        self.example = example
        self.withheld: dict[tuple[str, str], None] = {}  # a node's label, and an input that it asked for in vain

    def native_plan(self, target: Target, capacity: int, folded: dict[str, Array]) -> NativePlan:
        """Adds its constants to `folded`, by digest."""
        with self.lowering(0, Run(CancellationToken(), PHYSICAL_MEMORY), cautious=False) as (plan, lowered):
            if not plan.is_whole_graph:
                self._refuse(plan)
            self._check_expectations()
            outputs = [x for _, x in lowered.outputs]
            self._check_state(outputs)
            code = generate(lowered, [CpuPipeline(target)])
            digests = digests_of(code.constants(0))
            new = {digests[x]: x for x in code.constants(0) if digests[x] not in folded}
            folded |= {digests[x]: content for x, content in fold(new.values(), lambda: None).items()}
            executable = assemble(lowered, code, digests.__getitem__, capacity=capacity)
        functions = {x.name: x for x, *_ in code.calls.values() if isinstance(x, Function)}
        parts = in_order(x.buffer for x in outputs)
        sources = {id(x.array): x.array.nbytes for x in parts if isinstance(x, Constant)}
        most_arguments = max([1, *(len(call.arguments) for call in code.calls.values())])
        return NativePlan(plan.conditions, outputs, executable, functions, most_arguments, sum(sources.values()))

    def read(self, buffer: Input) -> Array:
        """Made-up content is withheld, or the plan would fit little else. The run then measures it, and an If
        compiles both its branches.
        """
        if buffer.name in self.example.given:
            return super().read(buffer)
        pending = (
            node for node in self.analysis.graph.nodes if self.environment.tensors.keys().isdisjoint(node.outputs)
        )
        label = next((node.label for node in pending if not self.analysis.is_folded(node)), "")
        self.withheld[label, buffer.name] = None
        raise NeedsValue(f"it must know the content of {buffer.name!r}")

    def _check_expectations(self) -> None:
        """A plan may expect more of withheld content than the operator does, as that a shape holds no -1.

        A run in Python would then make another plan. C could only fail, so it is better to ask for an example now.
        """
        askers = {name: label for label, name in reversed(self.withheld)}
        for (_, buffer, _), size in self.context.loaded.items():
            if isinstance(buffer, Input) and buffer.name in askers:
                expected = {guard.size for guard in self.guards if measured_in(guard.size) & measured_in(size)}
                if expected - {LARGEST_LOADED + size, LARGEST_LOADED - size}:
                    _ask_for_example(askers[buffer.name], buffer.name)

    def _check_state(self, outputs: Sequence[Tensor]) -> None:
        for name, new in zip(reversed(self.analysis.graph.state), reversed(outputs), strict=False):
            old = self.values[name]
            is_alike = new.dtype == old.dtype and new.rank == old.ndim and not any(map(varies_in_run, new.shape))
            if not is_alike or not all(map(guards.equal, new.shape, old.shape)):
                raise UnsupportedError(
                    f"cannot export the state {name!r}, which changes from {old.dtype} {list(old.shape)} to "
                    f"{new.dtype} {list(map(hint, new.shape))}; make it an input and an output"
                )

    def _refuse(self, plan: Plan) -> NoReturn:
        """Names the node that ended the plan, and those after it that never compile."""
        if plan.end == len(self.analysis.graph.nodes):
            raise UnsupportedError("cannot export a model whose outputs or state are not all tensors of numbers")
        first, *rest = self.analysis.graph.nodes[plan.end :]
        if name := dict(self.withheld.keys()).get(first.label):
            _ask_for_example(first.label, name)
        on_host = [n for n in rest if host_step_of(n) and not lowering_of(n) and not self.analysis.is_folded(n)]
        labels = ", ".join(node.label for node in [first, *on_host])
        names = ", ".join(dict.fromkeys(repr(name) for _, name in self.withheld))
        advice = f"An example of {names} may settle that. " if names and not plan.then_host else ""
        raise UnsupportedError(
            f"cannot export {labels}: exported code is one plan, which would end at {first.label} as "
            f"{plan.why_it_ends}. {advice}Load the model with outputs=[...] to export the part before that"
        )


def _ask_for_example(label: str, name: str) -> NoReturn:
    raise InputError(f"{label}: the content of {name!r} decides a shape; give an example of it")
