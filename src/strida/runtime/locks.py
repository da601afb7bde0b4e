"""A lock that a forked child finds free, as the thread that held it does not exist there."""

from __future__ import annotations

import threading
import weakref

from strida import system


class Lock:
    """It is reentrant. What it guards must be whole at every moment, since a fork can come at any."""

    def __init__(self) -> None:
        self._renew()
        _locks.add(self)

    def _renew(self) -> None:
        lock = threading.RLock()
        self.acquire, self.release = lock.acquire, lock.release

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()


def _after_fork() -> None:
    for lock in _locks:
        lock._renew()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
system.at_fork(after_in_child=_after_fork)
