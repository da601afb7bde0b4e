"""The exported thread pool: the interpreter's workers on pthreads, asleep on a condition variable when idle."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, I64, Builder, Index, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.threads import LINE, Shared, worker
from strida.tools.exporting.linking import table
from strida.tools.exporting.package import Status

MAX_THREADS = 1024


class Word(enum.IntEnum):
    """The words of a pool. Those from ROUND to STOPPING belong to whoever holds the mutex."""

    MUTEX = 0  # 128 bytes, twice what any supported system needs
    CONDITION = LINE  # the condition variable, likewise
    ROUND = 2 * LINE  # how often the workers have been woken
    NUMBERED = enum.auto()  # workers that have taken a number
    STOPPING = enum.auto()
    STARTED = enum.auto()
    SHARED = 3 * LINE  # the interpreter's words, and after them each worker's pthread_t


FIXED_BYTES, BYTES_PER_THREAD = 8 * (Word.SHARED + Shared.LEFT), 8 * (LINE + 1)


def is_null(pointer: Value) -> Value:
    return pointer.cast(I64).eq(0)


def fail_if(condition: Value, status: Status) -> None:
    k = condition.builder
    with k.when(condition):
        k.give(k.value(status, I32))


def count(pool: Value) -> Value:
    return (pool + Word.SHARED + Shared.THREADS).load()


def wake(pool: Value) -> None:
    with _locked(pool):
        _increment(pool + Word.ROUND)
        _pthread("cond_broadcast", pool + Word.CONDITION)


def start(target: Target) -> Function:
    """`int pool_start(void *pool, int threads)`"""
    k = Builder([I64.pointer, I32], I32)
    pool, threads, null = k.parameters[0], k.parameters[1].cast(I64), _null(k)
    fail_if(is_null(pool) | (threads < 1) | (threads > MAX_THREADS), Status.ERROR_ARGUMENT)
    for word in k.range(0, Word.SHARED + Shared.LEFT + threads * LINE):
        (pool + word).store(0)
    (pool + Word.SHARED + Shared.THREADS).store(threads)
    fail_if(_pthread("mutex_init", pool + Word.MUTEX, null).ne(0), Status.ERROR_THREADS)
    fail_if(_pthread("cond_init", pool + Word.CONDITION, null).ne(0), Status.ERROR_THREADS)
    routine = table(k, [_serve(target)]).load().cast(I64.pointer)
    for number in k.range(0, threads - 1):
        with k.when(_pthread("create", _handle(pool, number), null, routine, pool).ne(0)):
            _dismiss(pool)
            k.give(k.value(Status.ERROR_THREADS, I32))
        _increment(pool + Word.STARTED)
    k.give(k.value(Status.OK, I32))
    return emit(k, "pool_start")


def stop() -> Function:
    """`void pool_stop(void *pool)`"""
    k = Builder([I64.pointer])
    with k.when(~is_null(k.parameters[0])):
        _dismiss(k.parameters[0])
    return emit(k, "pool_stop")


def _serve(target: Target) -> Function:
    """A worker's whole life. If it was woken while it was at work it goes round again, so it misses no run."""
    k = Builder([I64.pointer], I64.pointer)
    (pool,), heard = k.parameters, k.variable(0)
    with _locked(pool):
        me = _increment(pool + Word.NUMBERED)
    with k.repeat():
        with _locked(pool):
            with k.repeat():
                k.leave_if((pool + Word.ROUND).load().ne(heard.load()))
                _pthread("cond_wait", pool + Word.CONDITION, pool + Word.MUTEX)
            heard.store((pool + Word.ROUND).load())
            stopping = (pool + Word.STOPPING).load()
        k.leave_if(stopping.ne(0))
        k.effect("call", (pool + Word.SHARED, me), worker(target))
    k.give(_null(k))
    return emit(k, "serve")


def _dismiss(pool: Value) -> None:
    k = pool.builder
    with _locked(pool):
        (pool + Word.STOPPING).store(1)
    wake(pool)
    for number in k.range(0, (pool + Word.STARTED).load()):
        _pthread("join", _handle(pool, number).load(), _null(k))
    _pthread("cond_destroy", pool + Word.CONDITION)
    _pthread("mutex_destroy", pool + Word.MUTEX)


@contextmanager
def _locked(pool: Value) -> Iterator[None]:
    _pthread("mutex_lock", pool + Word.MUTEX)
    yield
    _pthread("mutex_unlock", pool + Word.MUTEX)


def _pthread(function: str, *args: Value) -> Value:
    return args[0].builder.emit("call", I32, args, f"pthread_{function}")


def _handle(pool: Value, number: Index) -> Value:
    return pool + Word.SHARED + Shared.LEFT + count(pool) * LINE + number


def _increment(place: Value) -> Value:
    value = place.load() + 1
    place.store(value)
    return value


def _null(k: Builder) -> Value:
    return k.value(0).cast(I64.pointer)
