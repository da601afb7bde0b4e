"""Makes the plan for one example: the whole model in one piece, for a processor that may not be this one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from strida.codegen.constants import ConstantStore
from strida.codegen.cpu.pipeline import Draft
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.llvm import Function
from strida.errors import InputError, UnsupportedError
from strida.executable.format import Assembly
from strida.executable.run import Run, Switch
from strida.ir import guards
from strida.ir.dtypes import Array
from strida.ir.primitives import Input
from strida.ir.sizes import hint
from strida.ir.tensor import Tensor
from strida.limits import PHYSICAL_MEMORY
from strida.ops.context import NeedsValue
from strida.ops.registry import host_step_of, lowering_of
from strida.runtime.executor import Executor
from strida.runtime.plan import Plan, Position
from strida.runtime.planner import Planner
from strida.tools.exporting.examples import Example


@dataclass
class NativePlan:
    conditions: Plan  # its patterns and guards; there is no program
    outputs: list[Tensor]  # the model's, then the new state
    assembly: Assembly
    functions: list[Function]
    constants: dict[str, Array]  # by digest

    def describe(self, inputs: Collection[str]) -> str:
        """The calls that it covers. State shows only where the plan depends on its content."""
        parts = [
            f"{pattern.name} {list(pattern.shape)}" + (f" = {list(pattern.elements)}" if pattern.elements else "")
            for pattern in self.conditions.inputs
            if pattern.name in inputs or pattern.elements
        ]
        limits = " and ".join(f"{guard.size} {guard.relation} 0" for guard in self.conditions.guards)
        return (", ".join(parts) or "every call") + (f" where {limits}" if limits else "")


class WholePlanner(Planner):
    def __init__(self, executor: Executor, example: Example, values: Mapping[str, Array]) -> None:
        super().__init__(executor.outline, values, dict(executor.advice), native_flow=True)
        self.results, self.example = executor.results, example
        self.withheld: dict[str, str] = {}  # by a node's label, the input whose content it asked for in vain

    def native_plan(self, target: Target, store: ConstantStore) -> NativePlan:
        run = Run(Switch(), None, PHYSICAL_MEMORY)
        with guards.recording() as recorded:
            with self.context.active():
                end, _, _ = self._lower(Position(0), run)
                if end.node < len(self.outline.graph.nodes):
                    self._refuse(end.node)
                # Unlike the executor, C has nobody to hand back a result that is just an input or a weight.
                outputs = [self.environment[name] for name in self.results]
            self._check_state(outputs)
            draft = Draft(list(self.patterns), outputs, target, run.poll)
            folded = store.fold(draft.constants, run.poll)
            assembly = draft.assemble(folded)
        conditions = Plan(list(self.patterns.values()), list(recorded), self.results, {}, None, end, False, True)
        return NativePlan(conditions, outputs, assembly, draft.functions, dict(folded.values()))

    def _read(self, buffer: Input) -> Array:
        """Made-up content is withheld, or the plan would fit little else. An If then compiles both its branches."""
        if buffer.name in self.example.given:
            return super()._read(buffer)
        pending = (
            node for node in self.outline.graph.nodes if self.environment.tensors.keys().isdisjoint(node.outputs)
        )
        self.withheld[next(node.label for node in pending if not self.outline.is_folded(node))] = buffer.name
        raise NeedsValue

    def _check_state(self, outputs: Sequence[Tensor]) -> None:
        for name, new in zip(reversed(self.outline.graph.state), reversed(outputs), strict=False):
            old = self.values[name]
            if new.dtype != old.dtype or new.rank != old.ndim or not all(map(guards.equal, new.shape, old.shape)):
                raise UnsupportedError(
                    f"cannot export the state {name!r}, which changes from {old.dtype} {list(old.shape)} to "
                    f"{new.dtype} {list(map(hint, new.shape))}; make it an input and an output"
                )

    def _refuse(self, index: int) -> NoReturn:
        """Names the node that ended the plan, and those after it that never compile."""
        first, *rest = self.outline.graph.nodes[index:]
        if name := self.withheld.get(first.label):
            raise InputError(f"{first.label}: the content of {name!r} decides a shape; give an example of it")
        on_host = [n for n in rest if host_step_of(n) and not lowering_of(n) and not self.outline.is_folded(n)]
        labels = ", ".join(node.label for node in [first, *on_host])
        raise UnsupportedError(
            f"cannot export {labels}: exported code has no host steps, and no sizes that depend on computed data. "
            "Load the model with outputs=[...] to export the part before that"
        )
