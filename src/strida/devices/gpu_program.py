"""A plan that is loaded on a GPU. The host follows its control flow, and hands over the kernels in between at once."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from strida.devices import cuda_arrays as dlpack
from strida.devices.device import Block, Device, Dispatch, Loaded, as_bytes
from strida.devices.workspace import Script, Workspace
from strida.errors import LimitError, index_error
from strida.executable.run import Launch, Run, StepInfo
from strida.ir.dtypes import Array, DType
from strida.ir.primitives import Loop
from strida.ir.sizes import Shape, Size, evaluate, varies_in_run
from strida.ir.tensor import Buffer, Tensor
from strida.lazy import lazy
from strida.passes.schedule import Group, Step, storage_of

if TYPE_CHECKING:
    from strida.devices.cuda import CudaDevice

_LONGEST_BATCH = 1024  # kernels
_MOST_RECORDINGS = 64  # for one set of sizes
_PER_BYTE = 16  # operations that take about as long as moving one
_INDEX_LIMIT = 2**31 - 2**16  # less what a grid may overhang


class Task:
    """A kernel's launch, before the sizes and the memory are known."""

    def __init__(
        self, info: StepInfo, kernel: Loaded, groups: Size, buffers: Sequence[Buffer | None], integers: Sequence[Size]
    ) -> None:
        self.info, self.kernel, self.groups, self.buffers, self.integers = info, kernel, groups, buffers, integers
        self.varies = any(map(varies_in_run, integers))  # from one trip of a loop to the next
        self.work = info.flops + _PER_BYTE * info.bytes_moved


@dataclass
class GpuProgram:
    device: Device
    workspaces: list[Workspace]  # that no run is using
    schedule: Sequence[Step]
    tasks: Mapping[Group, Task]
    inputs: Sequence[Buffer]
    outputs: Sequence[tuple[Buffer, DType, Shape]]
    constants: Mapping[Buffer, Block]
    sizes: Sequence[Size]  # of the workspace's blocks
    block_of: Mapping[Buffer, int]
    failures: Sequence[str]  # the node for each number that a kernel may report, from 1

    @property
    def steps(self) -> list[StepInfo]:
        return [task.info for task in self.tasks.values()]

    @lazy
    def indexed(self) -> set[Size]:
        """The sizes that kernels hold in 32 bits."""
        counts = {x.buffer.size for group in self.tasks for x in group.tensors}
        return counts | {size for task in self.tasks.values() for size in task.integers if not varies_in_run(size)}

    def bind(self, values: Mapping[str, int]) -> Launch:
        return _Binding(self, values)


class _Sizes(dict[Size, int]):
    """Their values in one call, each worked out once. A model's layers share most of them."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.symbols = values

    def __missing__(self, size: Size) -> int:
        return self.setdefault(size, evaluate(size, self.symbols))


class _Binding:
    def __init__(self, program: GpuProgram, values: Mapping[str, int]) -> None:
        self.program, self.values = program, values
        size = self.size = _Sizes(values).__getitem__
        if any(abs(size(each)) >= _INDEX_LIMIT for each in program.indexed):
            raise LimitError(f"on a GPU, a tensor must have fewer than {_INDEX_LIMIT:,} elements")
        self.sizes = list(map(size, program.sizes))
        self.memory = sum(self.sizes)
        self.inputs = [(n, program.block_of[x]) for n, x in enumerate(program.inputs) if x in program.block_of]
        self.outputs = [(program.block_of[x], dtype, tuple(map(size, shape))) for x, dtype, shape in program.outputs]

    def __call__(self, arrays: Sequence[Any], run: Run) -> list[Any]:
        program = self.program
        program.device.check_process()
        run.reserve(self.memory)
        try:
            workspace = program.workspaces.pop()
        except IndexError:
            workspace = Workspace(program.device)
        try:
            script = workspace.script(self, self.sizes)
            self.give(workspace, arrays)
            if script.whole is None or run.observer is not None:
                _Walk(self, workspace, script, run).from_the_start()
            else:
                for number, replay in enumerate(script.whole):
                    if number:
                        program.device.download([])
                        run.poll()
                    replay()
                run.flops += script.flops
            return self.take(workspace, run)
        finally:
            program.workspaces.append(workspace)

    def give(self, workspace: Workspace, arrays: Sequence[Any]) -> None:
        device = self.program.device
        for number, place in self.inputs:
            if isinstance(array := arrays[number], dlpack.CudaArray):
                dlpack.copy_into(workspace.blocks[place], array)
            elif array.size:
                device.upload(workspace.blocks[place], as_bytes(array))
        if self.program.failures:
            if not workspace.status_is_clear:
                device.upload(workspace.status, np.zeros(4, np.uint8))
            workspace.status_is_clear = False  # until this run has ended well

    def take(self, workspace: Workspace, run: Run) -> list[Any]:
        device, pairs = self.program.device, []
        results: list[Any] = []
        for place, dtype, shape in self.outputs:
            source = workspace.blocks[place]
            if run.stays_on_device and device.target.language == "cuda":
                results.append(dlpack.copy_of(cast("CudaDevice", device), source, shape, dtype))
            else:
                results.append(np.empty(shape, dtype))
                pairs += [(source, as_bytes(results[-1]))] if results[-1].size else []
        self.fetch(workspace, pairs)
        workspace.status_is_clear |= bool(self.program.failures)
        return results

    def fetch(self, workspace: Workspace, pairs: list[tuple[Block, Array]]) -> None:
        """Waits for the device, and reports a bad index."""
        if not self.program.failures:
            self.program.device.download(pairs)
            return
        status = np.zeros(1, np.int32)
        self.program.device.download([*pairs, (workspace.status, as_bytes(status))])
        if status[0]:
            raise index_error(self.program.failures[status[0] - 1])


class _Walk:
    """One pass through the steps. Kernels wait in a batch until a condition has to be read, or the batch is long."""

    def __init__(self, binding: _Binding, workspace: Workspace, script: Script, run: Run) -> None:
        self.binding, self.program = binding, binding.program
        self.workspace, self.script, self.run = workspace, script, run
        self.values = dict(binding.values)
        self.blocks: dict[Buffer | None, Block] = {x: workspace.blocks[n] for x, n in self.program.block_of.items()}
        self.blocks.update([(None, workspace.status), *self.program.constants.items()])
        self.batch: list[Dispatch] = []
        self.work = self.flops = 0
        # All that was submitted, for as long as a later run could simply repeat it.
        self.replays: list[Callable[[], None]] | None = [] if run.observer is None else None

    def from_the_start(self) -> None:
        self.steps(self.program.schedule)
        self.submit()
        self.run.flops += self.flops
        if self.replays is not None:
            self.script.whole, self.script.flops = self.replays, self.flops

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Group):
                self.launch(step)
            elif isinstance(step.primitive, Loop):
                self.loop(step.primitive, step.blocks[0])
            else:
                self.steps(step.blocks[0 if self.holds(step.primitive.operands[0]) else 1])

    def loop(self, loop: Loop, body: Sequence[Step]) -> None:
        blocks, counter = self.blocks, str(loop.counter)
        for trip in itertools.count() if loop.trips is None else range(evaluate(loop.trips, self.values)):
            self.run.poll()
            if loop.going and not self.holds(loop.going.tensor):
                return
            self.values[counter] = trip
            self.steps(body)
            for old, new in loop.swaps:
                blocks[old], blocks[new] = blocks[new], blocks[old]

    def holds(self, condition: Tensor) -> bool:
        self.submit()
        self.replays = None
        content = np.empty(evaluate(condition.region.offset, self.values) + 1, np.uint8)
        self.binding.fetch(self.workspace, [(self.blocks[storage_of(condition.buffer)], content)])
        return bool(content[-1])

    def launch(self, group: Group) -> None:
        task, device = self.program.tasks[group], self.program.device
        size = self.binding.size
        work = size(task.work)
        if self.batch and (self.work + work > device.target.work_between_polls or len(self.batch) == _LONGEST_BATCH):
            self.submit()
            device.download([])
            self.run.poll()
        integers = tuple(map(_Sizes(self.values).__getitem__ if task.varies else size, task.integers))
        blocks = tuple([self.blocks[x] for x in task.buffers])
        self.batch.append(Dispatch(task.kernel, size(task.groups), blocks, integers))
        self.work, self.flops = self.work + work, self.flops + size(group.flops)
        if self.run.observer is not None:
            replay, self.batch = self.recording(), []
            device.download([])
            started = time.perf_counter()
            replay()
            device.download([])
            self.run.observer(task.info, self.values, started, time.perf_counter() - started)
            self.run.poll()

    def recording(self) -> Callable[[], None]:
        batch, recordings = tuple(self.batch), self.script.recordings
        if batch not in recordings:
            if len(recordings) >= _MOST_RECORDINGS and self.run.observer is None:
                recordings.clear()
            recordings[batch] = self.program.device.record(batch)
        return recordings[batch]

    def submit(self) -> None:
        if self.batch:
            replay, self.batch, self.work = self.recording(), [], 0
            replay()
            if self.replays is not None and len(self.replays) < _MOST_RECORDINGS:
                self.replays.append(replay)
            else:
                self.replays = None
