"""Makes programs for a GPU, and says what has to run elsewhere."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from strida.codegen.constants import ConstantStore, digests_of
from strida.codegen.gpu.kernel import Failure
from strida.codegen.gpu.pipeline import Draft
from strida.codegen.gpu.target import FEWEST_THREADS
from strida.codegen.gpu.templates.ordering import LONGEST_SORT
from strida.devices import cuda_arrays as dlpack
from strida.devices.device import Binaries, Block, Device, Loaded, TooManyThreads, as_bytes
from strida.devices.gpu_program import GpuProgram, Task
from strida.devices.workspace import Workspace
from strida.errors import LimitError
from strida.executable.run import DeviceArray, Run
from strida.ir.dtypes import FLOAT64, Array, is_integer, named
from strida.ir.guards import at_most
from strida.ir.primitives import Input, Loop, Scatter, Sort, Suppress
from strida.ir.sizes import Size, hint
from strida.ir.tensor import Buffer, Map, Tensor
from strida.passes.memory import plan_arena
from strida.passes.schedule import Control, Step

if TYPE_CHECKING:
    from strida.devices.cuda import CudaDevice

_HALVES = {"fp16": "float16", "bf16": "bfloat16"}
_FEW_WEIGHTS = 1 << 14  # elements
_LARGE_WEIGHTS = 1 << 20  # bytes


class GpuBackend:
    def __init__(self, device: Device, precision: str, binaries: Binaries | None) -> None:
        self.device, self.binaries = device, binaries
        self.half = named(_HALVES[precision]) if precision in _HALVES else None
        self.weights: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()  # by digest
        self.workspaces: list[Workspace] = []

    def can_compute(self, buffer: Buffer) -> bool:
        target, dtypes = self.device.target, {buffer.dtype, *(x.dtype for x in buffer.operands)}
        wide = any(is_integer(dtype) and dtype.itemsize == 8 for dtype in dtypes)
        wide |= isinstance(buffer, Map) and buffer.op == "cast" and buffer.dtype == np.uint32  # it goes through int64
        if (wide and not target.has_int64) or (FLOAT64 in dtypes and not target.has_float64):
            return False
        if isinstance(buffer, Scatter):
            return buffer.op is None or buffer.dtype.itemsize == 4
        if isinstance(buffer, Sort):
            return at_most(buffer.operands[0].shape[-1], LONGEST_SORT)
        return not isinstance(buffer, Suppress)

    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> GpuProgram:
        device = self.device
        device.check_process()
        draft, kernels = self._loaded(outputs, run)
        reported = (x.origin for call in draft.calls.values() for x in call.arguments if isinstance(x, Failure))
        failures = {origin: number for number, origin in enumerate(dict.fromkeys(reported), 1)}
        tasks = {}
        for info, (group, call) in zip(draft.describe(device.name), draft.calls.items(), strict=True):
            integers = [failures[x.origin] if isinstance(x, Failure) else x for x in call.arguments]
            tasks[group] = Task(info, kernels[call.shader.name], call.groups, call.buffers, integers)
        used = dict.fromkeys([*(x for task in tasks.values() for x in task.buffers if x), *_conditions(draft.steps)])
        constants = self._uploaded([buffer for buffer in used if buffer.constant], run)
        sizes, block_of = _blocks(draft, [*(x for x in inputs if x in used), *draft.results])
        results = [(buffer, x.dtype, x.shape) for buffer, x in zip(draft.results, outputs, strict=True)]
        return GpuProgram(
            device, self.workspaces, draft.steps, tasks, inputs, results, constants, sizes, block_of, list(failures)
        )

    def _loaded(self, outputs: Sequence[Tensor], run: Run) -> tuple[Draft, dict[str, Loaded]]:
        """A driver says only after compiling how many threads a kernel gets. Fewer call for other tiles."""
        target = self.device.target
        while True:
            draft = Draft(outputs, target, self.half, run.poll)
            for group, call in draft.calls.items():
                if len(call.buffers) > target.most_buffers:
                    raise LimitError(f"{', '.join(group.origins)}: it reads more tensors than the device can bind")
            try:
                kernels, new = self.device.load([call.shader for call in draft.calls.values()], self.binaries, run.poll)
            except TooManyThreads:
                if target.threads <= FEWEST_THREADS:
                    raise
                target = replace(target, threads=target.threads // 2)
            else:
                run.kernels_compiled += new
                return draft, kernels

    def _uploaded(self, buffers: Sequence[Buffer], run: Run) -> dict[Buffer, Block]:
        """Large ones one at a time, so that the host never holds a second copy of all the weights."""
        digests = digests_of(buffers)
        held = {digests[x]: block for x in buffers if (block := self.weights.get(digests[x]))}
        missing = {digests[x]: x for x in buffers if digests[x] not in held}.values()
        small = dict.fromkeys(x for x in missing if hint(x.size) <= _FEW_WEIGHTS)
        for batch in (small, *([x] for x in missing if x not in small)):
            for digest, content in ConstantStore().fold(batch, run.poll).values():
                held[digest] = self.weights[digest] = self.device.take(content.size)
                self.device.upload(held[digest], content)
                if content.size >= _LARGE_WEIGHTS:
                    self.device.download([])  # until then, wgpu keeps a copy
        return {x: held[digests[x]] for x in buffers}


class CudaBackend(GpuBackend):
    """It can also take its inputs from the GPU's memory, and leave its outputs there."""

    device: CudaDevice

    def borrow(self, value: Any) -> DeviceArray | Array | None:
        return dlpack.borrow(self.device, value)

    def lend(self, array: Array) -> DeviceArray:
        block = self.device.take(array.nbytes)
        self.device.upload(block, as_bytes(array))
        self.device.download([])
        return dlpack.CudaArray(self.device, block.handle, array.shape, array.dtype, block)


def _conditions(steps: Sequence[Step]) -> Iterator[Buffer]:
    for step in steps:
        if isinstance(step, Control):
            if not isinstance(step.primitive, Loop):
                yield step.primitive.operands[0].buffer
            for block in step.blocks:
                yield from _conditions(block)


def _blocks(draft: Draft, ends: Sequence[Buffer]) -> tuple[list[Size], dict[Buffer, int]]:
    """A block for each shelf of the arena, input and output, as WGSL cannot both read and write one in a kernel.

    The largest come first, so that different plans ask for similar blocks.
    """
    arena = plan_arena(draft.steps, set(draft.results))
    sizes = [*arena.shelves, *(buffer.size * buffer.dtype.itemsize for buffer in ends)]
    places = arena.shelf_of | {buffer: number for number, buffer in enumerate(ends, len(arena.shelves))}
    order = sorted(range(len(sizes)), key=lambda number: -hint(sizes[number]))
    rank = {number: place for place, number in enumerate(order)}
    return [sizes[number] for number in order], {buffer: rank[number] for buffer, number in places.items()}
