"""The native code in which threads share a kernel."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from strida import tuning
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I64, U8, Builder, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.system_calls import clock, elapsed, offer_core


class Shared(enum.IntEnum):
    """The words of a pool. What different threads write lies on different pairs of cache lines."""

    KERNEL = 0
    ARGUMENTS = enum.auto()
    FIRST = enum.auto()
    COUNT = enum.auto()
    PARTS = enum.auto()  # for each thread
    SCRATCH = enum.auto()
    SCRATCH_STRIDE = enum.auto()
    THREADS = 16
    RUNS = enum.auto()  # that are under way; workers stay awake for them
    OWNED = 32  # set while one run has a kernel out
    DONE = 48  # parts
    LEFT = 64  # parts that nobody has claimed; each thread's count lies `LINE` words after the last


LINE = 16


def _load_acquire(place: Value) -> Value:
    return place.builder.emit("load_acquire", I64, (place,))


def _store_release(place: Value, value: Value | int) -> None:
    place.builder.effect("store_release", (place, place.builder.value(value)))


def atomic(op: str, place: Value, value: Value | int) -> Value:
    """Returns the old content."""
    return place.builder.emit("atomic", I64, (place, place.builder.value(value)), op)


@contextmanager
def _spinning(k: Builder, target: Target) -> Iterator[Value]:
    """Repeats the enclosed check. Gives a flag that is true once in a while, when the thread has just yielded."""
    spins = k.variable(0)
    with k.repeat():
        spins.store(spins.load() + 1)
        weary = (spins.load() % tuning.SPINS).eq(0)
        with k.when(weary):
            offer_core(k, target)
        yield weary
        if target.is_x86:
            k.effect("call", (), "llvm.x86.sse2.pause")


@functools.cache
def _help() -> Function:
    """Does this thread's parts of the current kernel, then any that others have not begun.

    Nobody waits for a thread that has claimed nothing, so one that is asleep or descheduled delays no run. The
    kernel is read only after a claim, which keeps it from being replaced.
    """
    k = Builder([I64.pointer, I64])
    pool, me = k.parameters
    threads = (pool + Shared.THREADS).load()
    for turn in k.range(me, me + threads):
        owner = k.select(turn < threads, turn, turn - threads)
        left, done = pool + Shared.LEFT + owner * LINE, k.variable(0)
        with k.repeat():
            k.leave_if(_load_acquire(left) <= 0)
            ticket = atomic("sub", left, 1)
            k.leave_if(ticket <= 0)
            kernel, arguments, first, count, parts, scratch, stride = ((pool + word).load() for word in range(7))
            part = (owner + 1) * parts - ticket
            start, stop = (first + count * (part + side) // (parts * threads) for side in (0, 1))
            with k.when(start < stop):
                memory = (scratch + me * stride).cast(U8.pointer)
                k.effect("call_pointer", (kernel.cast(U8.pointer), arguments.cast(I64.pointer), start, stop, memory))
            done.store(done.load() + 1)
        with k.when(done.load() > 0):
            atomic("add", pool + Shared.DONE, done.load())
    return emit(k, "help")


@functools.cache
def worker(target: Target) -> Function:
    """`void worker(int64 *pool, int64 thread)` helps with kernels, until there have been none for a while."""
    k = Builder([I64.pointer, I64])
    pool, me = k.parameters
    busy = k.variable(clock(k, target))
    worked = k.variable(0)
    with _spinning(k, target) as weary:
        with k.when(_load_acquire(pool + Shared.LEFT + me * LINE) > 0):
            k.effect("call", (pool, me), _help())
            worked.store(1)
        with k.when(weary):
            with k.when(worked.load().ne(0) | (_load_acquire(pool + Shared.RUNS) > 0)):
                busy.store(clock(k, target))
                worked.store(0)
            k.leave_if(elapsed(k, target, busy.load()) > tuning.IDLE_NANOSECONDS)
    return emit(k, "worker")


def share(target: Target, pool: Value, job: Sequence[Value], threads: Value) -> None:
    """Runs a kernel on all the threads of a pool that this one owns, and gives that up. `job` is its first words."""
    k, parts = pool.builder, job[Shared.PARTS]
    for word, value in enumerate(job):
        (pool + word).store(value)
    _store_release(pool + Shared.DONE, 0)
    for thread in k.range(0, threads):
        _store_release(pool + Shared.LEFT + thread * LINE, parts)
    k.effect("call", (pool, k.value(0)), _help())
    with _spinning(k, target):
        k.leave_if(_load_acquire(pool + Shared.DONE).eq(parts * threads))
    _store_release(pool + Shared.OWNED, 0)
