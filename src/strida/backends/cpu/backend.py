"""From primitives to a program: optimise, select templates, fuse, generate, compile, fold and assemble."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from strida import passes
from strida.backends.cpu import attention, gemm, jit, loops, sequential, stencil
from strida.backends.cpu.assembler import assemble
from strida.backends.cpu.kernel import Call, Kernel
from strida.backends.cpu.pool import Pool
from strida.backends.cpu.program import CpuProgram, Machine
from strida.backends.cpu.select import select
from strida.backends.cpu.target import Target, native_target
from strida.backends.interface import Run, StepInfo
from strida.ir.primitives import Input, Scan, Scatter, Sort
from strida.ir.sizes import total
from strida.ir.tensor import Tensor
from strida.kernel.llvm import emit
from strida.passes.constants import ConstantStore
from strida.passes.fusion import fuse
from strida.passes.memory import plan_arena
from strida.passes.schedule import Group, groups_in

# By the type of the anchor. Each writes a kernel and says what kind it made.
_TEMPLATES: dict[type, Callable[[Kernel, Group], str]] = {
    type(None): loops.loop_nest,
    gemm.Gemm: gemm.gemm,
    stencil.Stencil: stencil.stencil,
    attention.TiledAttention: attention.attention,
    Scan: sequential.scan,
    Sort: sequential.sort,
    Scatter: sequential.scatter,
}


class CpuBackend:
    def __init__(self, pool: Pool) -> None:
        self.machine = Machine(native_target(), pool, [])
        self.constants = ConstantStore()

    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> CpuProgram:
        target = self.machine.target
        steps, results = fuse(select(passes.optimise(outputs), target))
        calls = {}
        for group in groups_in(steps):
            run.poll()
            calls[group] = _generate(group, target)
        tensors = (x for call in calls.values() for x in call.arguments if isinstance(x, Tensor))
        # NumPy and LLVM both release the GIL, so weights are packed while the code compiles.
        with ThreadPoolExecutor(1) as packer:
            folding = packer.submit(self.constants.fold, {x.buffer: 0 for x in tensors if x.buffer.constant}, run.poll)
            libraries, compiled = jit.load((call.function for call in calls.values()), target)
        folded = folding.result()
        run.kernels_compiled += compiled
        arena = plan_arena(steps, set(results))
        assembly = assemble(steps, calls, [*inputs, *results], arena, lambda buffer: folded[buffer][0])
        shapes = [(x.dtype, x.shape) for x in outputs]
        infos = [_describe(group, call) for group, call in calls.items()]
        return CpuProgram(self.machine, assembly, shapes, libraries, dict(folded.values()), infos)


def _generate(group: Group, target: Target) -> Call:
    k = Kernel(target)
    kind = _TEMPLATES[type(group.anchor)](k, group)
    return Call(emit(k, kind), k.arguments, k.task_count, k.scratch_bytes)


def _describe(group: Group, call: Call) -> StepInfo:
    moved = total(x.unbroadcast().size * x.dtype.itemsize for x in group.tensors)
    shape = group.anchor.shape if group.anchor else group.write.shape
    function = call.function
    return StepInfo(function.name, shape, tuple(group.origins), group.flops, moved, function.text)
