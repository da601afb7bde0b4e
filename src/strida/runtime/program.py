"""A plan that is loaded and ready to run."""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strida.codegen.constants import aligned_bytes
from strida.codegen.cpu.jit import Library
from strida.codegen.cpu.target import Target
from strida.devices.thread_pool import Pool, native
from strida.errors import index_error
from strida.executable.format import FAILURE_ADDRESS, FIRST_ARRAY, Assembly
from strida.executable.interpreter import WORTH_SHARING, Register
from strida.executable.run import Launch, Run, StepInfo
from strida.ir.dtypes import Array, DType
from strida.ir.sizes import Shape, evaluate
from strida.lazy import lazy

_PATIENCE = 15_000_000  # nanoseconds
_DATA_OFFSET = object.__basicsize__  # NumPy's C interface puts an array's data pointer right after the header


class Memory(NamedTuple):
    array: Array
    address: int
    size: int

    @classmethod
    def allocate(cls, size: int) -> Memory:
        array = aligned_bytes(size)
        return cls(array, array.ctypes.data, size)


@dataclass
class Machine:
    """What one model's programs share."""

    target: Target
    pool: Pool
    arenas: list[Memory]  # that no run is using


class Frame:
    """The registers of one run."""

    def __init__(self, image: Array) -> None:
        self.array = image.copy()
        self.words, self.address = self.array.data, self.array.ctypes.data
        self.words[FAILURE_ADDRESS] = self.address + 8 * Register.FAILURE
        self.symbols: object = None  # the values that are in place


class CpuProgram:
    def __init__(
        self,
        machine: Machine,
        assembly: Assembly,
        outputs: Sequence[tuple[DType, Shape]],
        libraries: Mapping[str, Library],
        constants: Mapping[str, Array],
        describe: Callable[[], Sequence[StepInfo]],
    ) -> None:
        self.machine, self.assembly, self.outputs, self._describe = machine, assembly, outputs, describe
        self.libraries, self.constants = libraries, constants
        self.code, self.image = np.array(assembly.code, np.int64), np.array(assembly.registers, np.int64)
        for name, register in assembly.kernels.items():
            self.image[register] = libraries[name].address(name)
        for digest, register in assembly.constants.items():
            self.image[register] = constants[digest].ctypes.data
        self.image[Register.DATA_OFFSET] = _DATA_OFFSET
        self.frames: list[Frame] = []  # that no run is using

    @lazy
    def steps(self) -> Sequence[StepInfo]:
        return self._describe()

    def bind(self, values: Mapping[str, int]) -> Launch:
        assembly, pool, arenas, frames = self.assembly, self.machine.pool, self.machine.arenas, self.frames
        outputs = [(tuple(evaluate(size, values) for size in shape), dtype) for dtype, shape in self.outputs]
        symbols = [(register, values[name]) for name, register in assembly.symbols.items()]
        threaded = pool.threads > 1 and evaluate(assembly.largest_work, values) >= WORTH_SHARING
        arena_bytes, scratch_bytes = evaluate(assembly.arena, values), evaluate(assembly.scratch, values)
        needed = arena_bytes + scratch_bytes * (pool.threads if threaded else 1)
        memory = needed + sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs)
        runner, code, pool_address = native(self.machine.target), self.code.ctypes.data, pool.address * threaded
        start = struct.Struct(f"{Register.DATA_OFFSET}q").pack_into
        point_at = struct.Struct(f"{assembly.arrays}q").pack_into

        def launch(arrays: Sequence[Array], run: Run) -> list[Array]:
            run.reserve(memory)
            if threaded:
                pool.wake(runner)
            results = [np.empty(shape, dtype) for shape, dtype in outputs]
            try:
                frame = frames.pop()
            except IndexError:
                frame = Frame(self.image)
            try:
                arena = arenas.pop()
            except IndexError:
                arena = _NO_MEMORY
            if arena.size < needed:  # with room to spare, which costs nothing until it is touched
                arena = Memory.allocate(needed + needed // 2)
            words = frame.words
            if frame.symbols is not symbols:
                frame.symbols = symbols
                for register, value in symbols:
                    words[register] = value
            patience = _PATIENCE if run.observer is None else 0
            start(
                words, 0, 0, 0, 0, 0, pool_address, patience, arena.address, arena.address + arena_bytes, scratch_bytes
            )
            point_at(words, 8 * FIRST_ARRAY, *map(id, arrays), *map(id, results))
            try:
                if run.observer is not None:
                    self._observed(frame, values, run)
                while run.observer is None and runner.run(code, frame.address) and not words[_FAILURE]:
                    run.poll()
                    if threaded:
                        pool.wake(runner)
                if words[_FAILURE]:
                    raise index_error(assembly.failures[words[_FAILURE] - 1])
                run.flops += words[_FLOPS]
            finally:
                frames.append(frame)
                arenas.append(arena)
            return results

        return launch

    def _observed(self, frame: Frame, values: Mapping[str, int], run: Run) -> None:
        """Runs one kernel at a time, and tells the observer how long each took."""
        assert run.observer is not None
        runner, code, words = native(self.machine.target), self.code.ctypes.data, frame.words
        while True:
            self.machine.pool.wake(runner)
            started = time.perf_counter()
            while (paused := runner.run(code, frame.address)) and words[Register.TASK]:  # a long kernel pauses
                run.poll()
            seconds = time.perf_counter() - started
            if not paused or words[_FAILURE]:
                return
            run.observer(self.steps[self.assembly.launches[words[Register.LAST_LAUNCH]]], values, started, seconds)
            run.poll()


_NO_MEMORY = Memory(np.empty(0), 0, 0)
_FAILURE, _FLOPS = int(Register.FAILURE), int(Register.FLOPS)
