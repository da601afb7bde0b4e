"""The exported thread pool: the interpreter's workers on the system's threads, asleep on a condition when idle."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, I64, Builder, Index, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.system_calls import threads_of
from strida.executable.threads import LINE, Shared, worker
from strida.tools.exporting.linking import address_of
from strida.tools.exporting.statuses import Status, fail_if, is_null, require_processor

MAX_THREADS = 1024


class Word(enum.IntEnum):
    """The words of a pool. Those from ROUND to STOPPING belong to whoever holds the mutex."""

    MUTEX = 0  # 128 bytes, twice what any supported system needs
    CONDITION = LINE  # the condition variable, likewise
    ROUND = 2 * LINE  # how often the workers have been woken
    NUMBERED = enum.auto()  # workers that have taken a number
    STOPPING = enum.auto()
    STARTED = enum.auto()
    SHARED = 3 * LINE  # the interpreter's words, and after them each worker's handle


FIXED_BYTES, BYTES_PER_THREAD = 8 * (Word.SHARED + Shared.LEFT), 8 * (LINE + 1)


class Pool:
    def __init__(self, words: Value, target: Target) -> None:
        self.k, self.words, self.target = words.builder, words.cast(I64.pointer), target
        self.system = threads_of(self.k, target)

    def __getitem__(self, word: Index) -> Value:
        return self.words + word

    def count(self) -> Value:
        return self[Word.SHARED + Shared.THREADS].load()

    def handle(self, number: Index) -> Value:
        return self[Word.SHARED + Shared.LEFT + self.count() * LINE + number]

    def increment(self, word: Word) -> Value:
        self[word].store(value := self[word].load() + 1)
        return value

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.system.lock(self[Word.MUTEX])
        yield
        self.system.unlock(self[Word.MUTEX])

    def wake(self) -> None:
        with self.locked():
            self.increment(Word.ROUND)
            self.system.wake_all(self[Word.CONDITION])

    def dismiss(self) -> None:
        with self.locked():
            self[Word.STOPPING].store(1)
        self.wake()
        for number in self.k.range(0, self[Word.STARTED].load()):
            self.system.join(self.handle(number))
        self.system.destroy(self[Word.MUTEX], self[Word.CONDITION])


def start(target: Target) -> Function:
    """`int pool_start(void *pool, int threads)`"""
    k = Builder([I64.pointer, I32], I32)
    require_processor(k, target)
    pool, threads = Pool(k.parameters[0], target), k.parameters[1].cast(I64)
    fail_if(is_null(pool.words) | (threads < 1) | (threads > MAX_THREADS), Status.ERROR_ARGUMENT)
    for word in k.range(0, Word.SHARED + Shared.LEFT + threads * LINE):
        pool[word].store(0)
    pool[Word.SHARED + Shared.THREADS].store(threads)
    fail_if(~pool.system.initialize(pool[Word.MUTEX], pool[Word.CONDITION]), Status.ERROR_THREADS)
    for number in k.range(0, threads - 1):
        with k.when(~pool.system.start(pool.handle(number), address_of(k, _serve(target)), pool.words)):
            pool.dismiss()
            k.give(k.value(Status.ERROR_THREADS, I32))
        pool.increment(Word.STARTED)
    k.give(k.value(Status.OK, I32))
    return emit(k, "pool_start")


def stop(target: Target) -> Function:
    """`void pool_stop(void *pool)`"""
    k = Builder([I64.pointer])
    with k.when(~is_null(k.parameters[0])):
        Pool(k.parameters[0], target).dismiss()
    return emit(k, "pool_stop")


def _serve(target: Target) -> Function:
    """A worker's whole life. If it was woken while it was at work it goes round again, so it misses no run."""
    k = Builder([I64.pointer], I64.pointer)
    pool, heard = Pool(k.parameters[0], target), k.variable(0)
    with pool.locked():
        me = pool.increment(Word.NUMBERED)
    with k.repeat():
        with pool.locked():
            with k.repeat():
                k.leave_if(pool[Word.ROUND].load().ne(heard.load()))
                pool.system.wait(pool[Word.CONDITION], pool[Word.MUTEX])
            heard.store(pool[Word.ROUND].load())
            stopping = pool[Word.STOPPING].load()
        k.leave_if(stopping.ne(0))
        k.effect("call", (pool[Word.SHARED], me), worker(target))
    k.give(k.value(0).cast(I64.pointer))
    return emit(k, "serve")
