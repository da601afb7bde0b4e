"""An executable that is linked to its devices, and ready to run."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from strida import tuning
from strida.codegen.cpu.jit import Library
from strida.devices.cpu import Cpu
from strida.devices.gpu import Gpu, Loaded, Recordings
from strida.devices.memory import Allocation
from strida.devices.thread_pool import native
from strida.executable.format import FIRST_ARRAY, MISFIT, Executable, Register, Status
from strida.executable.steps import StepInfo
from strida.ir.lowered import Conditions
from strida.lazy import lazy
from strida.runtime.execution import Destinations, Execution, Frame, error_of
from strida.runtime.run import Run
from strida.runtime.workspace import Workspace, Workspaces

# Takes dense, aligned arrays for the program's inputs, and gives arrays for its outputs.
Launch: TypeAlias = Callable[[Sequence[Any], Run, Destinations], list[Any]]

_FLOPS = int(Register.FLOPS)
# The registers that the host sets for each run, and then those that begin as 0.
START = struct.Struct(f"{Register.TASK}q{8 * (Register.ADDRESS - Register.TASK)}x")
_start = START.pack_into


class Program(Protocol):
    @property
    def steps(self) -> Sequence[StepInfo]: ...

    def bind(self, values: Mapping[str, Any]) -> Launch | None:
        """Fixes the sizes to those of these inputs; or gives None if they do not fit. It compiles nothing."""


class NativeProgram:
    def __init__(
        self,
        executable: Executable,
        conditions: Conditions,
        workspaces: Workspaces,
        kernels: Mapping[tuple[int, str], Library | Loaded],
        constants: Mapping[tuple[int, str], Allocation],
        describe: Callable[[], Sequence[StepInfo]],
    ) -> None:
        self.executable, self.conditions, self.workspaces, self._describe = executable, conditions, workspaces, describe
        self.kernels, self.constants, self.devices = kernels, constants, workspaces.devices
        cpu = self.devices[0]
        assert isinstance(cpu, Cpu)
        self.pool, self.native = cpu.pool, native(cpu.target)
        self.code, self.image = np.array(executable.code, np.int64), np.array(executable.registers, np.int64)
        self.code_address: int = self.code.ctypes.data
        for (device, name), register in executable.kernels.items():
            kernel = kernels[device, name]
            self.image[register] = kernel.address(name) if isinstance(kernel, Library) else kernel.handle
        for key, register in executable.constants.items():
            self.image[register] = constants[key].handle
        self.slots = max(slot.number for slot in executable.slots) + 1
        self.dynamic_slots = [slot.number for slot in executable.slots if slot.is_dynamic]
        # Then a run takes arrays, makes arrays, and seldom needs anything else of Python.
        self.is_plain = len(self.devices) == 1 and not self.dynamic_slots
        # The outputs that are new, and those that are state which was updated where it lies.
        self.made = {number: x for number, x in enumerate(executable.outputs) if x.replaces is None}
        self.updated = {x.replaces: number for number, x in enumerate(executable.outputs) if x.replaces is not None}
        self.is_plain &= not self.updated
        self.gpus = {number: device for number, device in enumerate(self.devices) if isinstance(device, Gpu)}
        self.point_at = struct.Struct(f"{executable.first_parameter - FIRST_ARRAY}q").pack_into
        self.recordings = Recordings()
        self.frames: list[Frame] = []  # that no run is using

    @lazy
    def steps(self) -> Sequence[StepInfo]:
        return self._describe()

    def bind(self, values: Mapping[str, Any]) -> Launch | None:
        if (numbers := self.conditions.parameters(values)) is None:
            return None
        parameters = struct.pack(f"{len(numbers)}q", *numbers)
        try:
            frame = self.frames.pop()
        except IndexError:
            frame = Frame(self.image)
        try:
            return Binding(self, frame) if self.run_prologue(frame, parameters) else None
        finally:
            self.frames.append(frame)

    def run_prologue(self, frame: Frame, parameters: bytes) -> bool:
        """Whether the parameters fit. The frame then holds their sizes, for any number of runs."""
        words, first = frame.words, 8 * self.executable.first_parameter
        frame.parameters = None
        _start(words, 0, 0, 0, 2**62, 0, 0)
        words[Register.THREADS] = self.pool.threads
        frame.bytes[first : first + len(parameters)] = parameters
        if self.native.run(self.code_address, frame.address) == Status.BOUND:
            frame.parameters = parameters
        elif words[Register.FAILURE] != MISFIT:
            raise error_of(self.executable, words[Register.FAILURE :])
        return frame.parameters is not None


class Binding:
    """A program at one set of sizes. Tiny models spend most of their time in its call."""

    def __init__(self, program: NativeProgram, frame: Frame) -> None:
        words = frame.words
        self.program, self.parameters, self.memory = program, frame.parameters or b"", words[Register.MEMORY]
        self.outputs = [(tuple([words[each] for each in x.shape]), x.dtype) for x in program.executable.outputs]
        self.pool_address = program.pool.address if words[Register.THREADS] > 1 else 0

    def __call__(self, arrays: Sequence[Any], run: Run, destinations: Destinations) -> list[Any]:
        program, pool = self.program, self.pool_address
        run.reserve(self.memory)
        if pool:
            program.pool.wake(program.native)
        try:
            frame = program.frames.pop()
        except IndexError:
            frame = Frame(program.image)
        try:
            workspace = program.workspaces.idle.pop()
        except IndexError:
            workspace = Workspace(program.workspaces)
        try:
            if frame.parameters is not self.parameters:
                program.run_prologue(frame, self.parameters)
            if workspace.slots < program.slots:
                workspace.extend(program.slots)
            words, patience = frame.words, tuning.PATIENCE if run.observer is None else 0
            _start(words, 0, program.executable.start, pool, patience, workspace.address, workspace.commands_address)
            if program.is_plain and destinations is None and patience:
                results = [np.empty(shape, dtype) for shape, dtype in self.outputs]
                program.point_at(words, 8 * FIRST_ARRAY, *map(id, arrays), *map(id, results))
                if status := program.native.run(program.code_address, frame.address):
                    Execution(self, frame, workspace, run).finish(status)
            else:
                results = Execution(self, frame, workspace, run).results(arrays, destinations)
            run.flops += words[_FLOPS]
            return results
        finally:
            program.frames.append(frame)
            program.workspaces.idle.append(workspace)
