"""Work on other threads, at any time in a process's life.

The standard library's executors refuse work once the main thread has ended, which is when a server's threads live on.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def start_thread(function: Callable[..., object], *args: object, name: str | None = None) -> threading.Thread | None:
    """A daemon thread, or None if Python starts no more, as in an atexit handler."""
    thread = threading.Thread(target=function, args=args, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class Jobs(Generic[T]):
    """Calls that begin as they are added, on up to `threads` threads. Leaving the `with` drops those not begun."""

    def __init__(self, threads: int) -> None:
        self._idle = threading.Semaphore(threads)
        self._waiting: deque[tuple[int, Callable[[], T]]] = deque()
        self._outcomes: list[Any] = []
        self._finished = threading.Semaphore(0)

    def __enter__(self) -> Jobs[T]:
        return self

    def __exit__(self, *error: object) -> None:
        self._waiting.clear()

    def add(self, job: Callable[[], T]) -> None:
        self._outcomes.append(None)
        self._waiting.append((len(self._outcomes) - 1, job))
        self._hire()

    def results(self, poll: Callable[[], None]) -> list[T]:
        """Waits for them all, and gives what each returned."""
        for _ in self._outcomes:
            while not self._finished.acquire(timeout=0.02):
                self._hire()  # the last thread may have been leaving as a job came
                poll()
        for outcome in self._outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return self._outcomes

    def _hire(self) -> None:
        if self._waiting and self._idle.acquire(blocking=False) and not start_thread(self._work):
            self._work()

    def _work(self) -> None:
        while True:
            try:
                number, job = self._waiting.popleft()
            except IndexError:
                self._idle.release()
                return
            try:
                self._outcomes[number] = job()
            except Exception as error:
                self._outcomes[number] = error
            self._finished.release()
