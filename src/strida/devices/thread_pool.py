"""The worker threads. They work in native code, and sleep in Python when there has been nothing to do."""

from __future__ import annotations

import ctypes
import functools
import queue
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strida import system, tuning
from strida.background import start_thread
from strida.codegen.constants import aligned_bytes
from strida.codegen.cpu import jit
from strida.codegen.cpu.target import Target
from strida.executable.interpreter import interpreter
from strida.executable.threads import LINE, Shared, worker


class Native(NamedTuple):
    """The interpreter's two functions. Calling them releases the GIL."""

    run: Callable[[int, int], int]
    work: Callable[[int, int], None]
    libraries: list[jit.Library]


@functools.cache
def native(target: Target) -> Native:
    run, work = interpreter(target), worker(target)
    libraries = jit.load([run, work], target)
    word = ctypes.c_int64
    return Native(
        ctypes.CFUNCTYPE(word, word, word)(libraries[run.name].address(run.name)),
        ctypes.CFUNCTYPE(None, word, word)(libraries[work.name].address(work.name)),
        list(libraries.values()),
    )


class ThreadPool:
    """`threads - 1` workers, started when a run first has enough work for them. The caller is the last thread."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._words = aligned_bytes(8 * (Shared.LEFT + LINE * threads)).view(np.int64)
        self.address: int = self._words.ctypes.data
        self._inboxes: list[queue.SimpleQueue[Native | None]] = []
        self._asleep: list[int] = []
        self._last_call = [0]  # of `wake`, in nanoseconds
        self.reset()
        weakref.finalize(self, _dismiss, self._inboxes)
        _pools[threads] = self

    @staticmethod
    def shared(threads: int) -> ThreadPool:
        """Models share pools, or one model's workers would still be spinning when the next model starts."""
        return _pools.get(threads) or ThreadPool(threads)

    def reset(self) -> None:
        self._words[:] = 0
        self._words[Shared.THREADS] = self.threads
        self._inboxes[:] = [queue.SimpleQueue() for _ in range(self.threads)]
        self._unstarted = set(range(1, self.threads))
        self._asleep = list(self._unstarted)

    def wake(self, code: Native) -> None:
        self._last_call[0] = time.perf_counter_ns()
        while self._asleep:
            try:
                number = self._asleep.pop()
            except IndexError:  # another run took the last one
                return
            self._inboxes[number].put(code)
            if number in self._unstarted:
                self._unstarted.remove(number)
                args = self._words, number, self._inboxes[number], self._asleep, self._last_call
                start_thread(_serve, *args, name=f"strida-{number}")  # if it fails, the others take its share


def _serve(
    words: np.ndarray, number: int, inbox: queue.SimpleQueue[Native | None], asleep: list[int], last_call: list[int]
) -> None:
    """Holds no reference to the pool, so that the workers end with it."""
    while (code := inbox.get()) is not None:
        code.work(words.ctypes.data, number)
        # A caller that was busy in Python may have begun its next run while this thread waited for the GIL.
        while words[Shared.RUNS] or time.perf_counter_ns() - last_call[0] < tuning.IDLE_NANOSECONDS:
            code.work(words.ctypes.data, number)
        asleep.append(number)


def _dismiss(inboxes: list[queue.SimpleQueue[Native | None]]) -> None:
    for inbox in inboxes:
        inbox.put(None)


def _after_fork() -> None:
    for pool in list(_pools.values()):
        pool.reset()  # the child has none of the threads


_pools: weakref.WeakValueDictionary[int, ThreadPool] = weakref.WeakValueDictionary()
system.at_fork(after_in_child=_after_fork)
