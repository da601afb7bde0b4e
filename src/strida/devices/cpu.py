"""Makes programs for this processor, from primitives or from the cache."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import llvmlite
import numpy as np

from strida.codegen.constants import ConstantStore
from strida.codegen.cpu import jit
from strida.codegen.cpu.target import may_use_matrix_unit, native_target
from strida.devices.thread_pool import Pool, native
from strida.executable import codec
from strida.executable.format import Assembly
from strida.executable.run import Run, StepInfo
from strida.ir.dtypes import Array
from strida.ir.primitives import Input
from strida.ir.tensor import Tensor
from strida.runtime.program import CpuProgram, Machine


class CpuBackend:
    def __init__(self, pool: Pool, precision: str) -> None:
        target = replace(native_target(), allows_bfloat16=precision == "bf16")
        if target.has_matrix_unit and not may_use_matrix_unit():
            target = replace(target, allows_bfloat16=False)
        self.machine = Machine(target, pool, [])
        self.constants = ConstantStore()

    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> CpuProgram:
        from strida.codegen.cpu.pipeline import Draft

        target = self.machine.target
        with jit.Loader(target) as loader:
            draft = Draft(inputs, outputs, target, run.poll, loader.add)
            loader.flush()
            folded, steps = self.constants.fold(draft.constants, run.poll), draft.describe()
            assembly, libraries = draft.assemble(folded), loader.libraries(run.poll)
        run.kernels_compiled += len(loader.new)
        shapes = [(x.dtype, x.shape) for x in outputs]
        return CpuProgram(self.machine, assembly, shapes, libraries, dict(folded.values()), lambda: steps)

    @property
    def identity(self) -> str:
        target = self.machine.target
        return f"{replace(target, features=frozenset())} {sorted(target.features)} {llvmlite.__version__}"

    def store(self, program: CpuProgram) -> dict[str, Array]:
        blocks = dict(program.constants)

        def add(kind: str, content: bytes) -> str:
            name = f"{kind}.{hashlib.sha256(content).hexdigest()[:32]}"
            blocks[name] = np.frombuffer(content, np.uint8)
            return name

        libraries = dict.fromkeys([*native(self.machine.target).libraries, *program.libraries.values()])
        code = [([add("code", each) for each in library.objects], library.names) for library in libraries]
        sources = {step.kernel: step.source for step in program.steps}
        steps = add("steps", codec.encode(([step._replace(source="") for step in program.steps], sources)))
        add("program", codec.encode((program.assembly, program.outputs, code, steps)))
        return blocks

    def restore(self, blocks: Mapping[str, Array]) -> CpuProgram:
        (head,) = (block for name, block in blocks.items() if name.startswith("program."))
        assembly, outputs, code, steps = codec.decode(head.tobytes(), [Assembly])
        target = self.machine.target
        libraries = {
            name: library
            for objects, names in code
            for name, library in jit.load_objects([blocks[each].tobytes() for each in objects], names, target).items()
        }
        native(target)  # takes hold of the runner's code, which came with the rest
        constants = {digest: blocks[digest] for digest in assembly.constants}
        self.constants.arrays.update(constants)
        kernels = {name: libraries[name] for name in assembly.kernels}
        return CpuProgram(self.machine, assembly, outputs, kernels, constants, functools.partial(_steps, blocks[steps]))


def _steps(block: Array) -> list[StepInfo]:
    steps, sources = codec.decode(block.tobytes(), [StepInfo])
    return [step._replace(source=sources[step.kernel]) for step in steps]
