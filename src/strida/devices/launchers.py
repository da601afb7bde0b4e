"""Native loops that hand the interpreter's commands to CUDA's and OpenCL's drivers, through function pointers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from strida import tuning
from strida.codegen.cpu import jit
from strida.codegen.cpu.processors import native_target
from strida.codegen.kernel.ir import I32, I64, U8, Builder, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.format import COMMAND_HEAD, MAX_ARGUMENTS

_WORDS = I64.pointer
_LARGEST_GRID = 2**31 - 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID


class Launcher(NamedTuple):
    """`call(commands, words, stream, first, second)` gives the driver's first error, or 0; but see `cuda_outline`."""

    call: Callable[[int, int, int, int, int], int]
    library: jit.Library


@functools.cache
def loaded(write: Callable[[], Function]) -> Launcher:
    function = write()
    library = jit.load([function], native_target())[function.name]
    return Launcher(ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5)(library.address(function.name)), library)


class _Command(NamedTuple):
    function: Value
    threads: Value
    shared_bytes: Value
    buffers: Value  # how many of the arguments; the rest are integers of 32 bits
    reads_command: Value
    start: Value  # of its words
    groups: Value
    argument_count: Value
    arguments: Value


def _commands(k: Builder) -> Iterator[_Command]:
    commands, words, *_ = k.parameters
    done = k.variable(0)
    with k.repeat():
        k.leave_if(done.load() >= words)
        at = commands + done.load()
        kernel, groups, count = ((at + word).load() for word in range(COMMAND_HEAD))
        function, threads, shared_bytes, buffers, reads = ((kernel.cast(_WORDS) + word).load() for word in range(5))
        yield _Command(function, threads, shared_bytes, buffers, reads, at, groups, count, at + COMMAND_HEAD)
        done.store(done.load() + COMMAND_HEAD + count)


def _call(function: Value, *arguments: Value) -> None:
    k = function.builder
    error = k.emit("call_pointer", I32, (function.cast(U8.pointer), *arguments))
    with k.when(error.ne(0)):
        k.give(error)


def cuda() -> Function:
    """The last arguments are cuLaunchKernelEx, and whether a kernel may begin before the one ahead of it has ended."""
    k = Builder([_WORDS, I64, I64, I64, I64], I32)
    *_, stream, launch, overlaps = k.parameters
    config, attribute, pointers = k.array(I64, 7), k.array(I64, 9), k.array(I64, MAX_ARGUMENTS)
    attribute.store(_PROGRAMMATIC_STREAM_SERIALIZATION)
    (attribute + 1).store(1)
    for word, value in enumerate((stream, attribute.cast(I64), k.value(0)), 4):  # the first kernel may follow a copy
        (config + word).store(value)
    for command in _commands(k):
        one = k.value(1)
        for field, value in enumerate((command.groups, one, one, command.threads, one, one, command.shared_bytes)):
            (config.cast(I32.pointer) + field).store(value.cast(I32))
        for index in k.range(0, command.argument_count):
            (pointers + index).store((command.arguments + index).cast(I64))
        _call(launch, config, command.function, pointers, k.value(0))
        (config + 6).store(overlaps)
    k.give(k.value(0, I32))
    return emit(k, "launch_cuda")


def cuda_outline() -> Function:
    """Writes the commands to launch, which many sizes share, and gives the number of their words.

    The last arguments are where to write, where the GPU has a copy of the commands, and its number of processors.
    A kernel that reads its command gets only the address of that, and a grid that is rounded up.
    """
    k = Builder([_WORDS, I64, _WORDS, I64, I64], I32)
    commands, _, outline, copy, processors = k.parameters
    written = k.variable(0)
    for command in _commands(k):
        at, count = outline + written.load(), k.variable(command.argument_count)
        for word in k.range(0, COMMAND_HEAD + command.argument_count):
            (at + word).store((command.start + word).load())
        with k.when(command.reads_command.ne(0)):
            grid = k.variable(processors)
            with k.repeat():
                k.leave_if(grid.load() >= command.groups)
                is_small = grid.load() < tuning.COARSE_GRID_WAVES * processors
                grid.store(grid.load() + k.select(is_small, grid.load(), grid.load() >> 3))
            count.store(1)
            address = copy + ((command.start + 1).cast(I64) - commands.cast(I64))
            for field, value in enumerate((k.min(grid.load(), _LARGEST_GRID), count.load(), address), 1):
                (at + field).store(value)
        written.store(written.load() + COMMAND_HEAD + count.load())
    k.give(written.load().cast(I32))
    return emit(k, "outline_cuda")


def opencl() -> Function:
    """The last arguments are clSetKernelArg and clEnqueueNDRangeKernel."""
    k = Builder([_WORDS, I64, I64, I64, I64], I32)
    *_, queue, set_argument, enqueue = k.parameters
    sizes, null = k.array(I64, 2), k.value(0)
    for command in _commands(k):
        for index in k.range(0, command.argument_count):
            size = k.select(index < command.buffers, 8, 4)
            _call(set_argument, command.function, index.cast(I32), size, command.arguments + index)
        sizes.store(command.groups * command.threads)
        (sizes + 1).store(command.threads)
        _call(enqueue, queue, command.function, k.value(1, I32), null, sizes, sizes + 1, k.value(0, I32), null, null)
    k.give(k.value(0, I32))
    return emit(k, "launch_opencl")
