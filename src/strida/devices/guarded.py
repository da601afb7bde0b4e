"""Calls into wgpu and pyopencl, which must not be cut short.

Ctrl-C would be lost if it came in one of wgpu's many `__del__` methods. And a daemon thread that is inside pyopencl
when the interpreter ends takes the process down with it.
"""

from __future__ import annotations

import atexit
import functools
import os
import signal
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, TypeVar

from strida.codegen.gpu.target import Target
from strida.devices.gpu import Gpu
from strida.errors import DeviceError


class GuardedGpu(Gpu):
    """Its methods that use the library are marked `guarded`."""

    def __init__(self, name: str, target: Target, description: str, is_software: bool, largest_block: int) -> None:
        super().__init__(name, target, description, is_software, largest_block)
        self.lock = threading.RLock()
        self.exiting_thread: int | None = None
        atexit.register(self.shut_out_other_threads)

    @abstractmethod
    def translated(self, error: Exception) -> DeviceError | None:
        """None if it is not one of the library's."""

    def shut_out_other_threads(self) -> None:
        if os.getpid() == self.process:  # after a fork, the lock may belong to a thread that does not exist
            self.exiting_thread = threading.get_ident()
            with self.lock:
                pass


_Self = TypeVar("_Self", bound=GuardedGpu)
_Result = TypeVar("_Result")
_Rest = ParamSpec("_Rest")


def guarded(method: Callable[Concatenate[_Self, _Rest], _Result]) -> Callable[Concatenate[_Self, _Rest], _Result]:
    """It covers the whole method, so that the method's own objects are also freed under guard."""

    @functools.wraps(method)
    def call(device: _Self, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        with interrupt_postponed(), device.lock:
            if device.exiting_thread not in (None, threading.get_ident()):
                raise SystemExit  # ends this thread quietly
            try:
                return method(device, *args, **kwargs)
            except Exception as error:
                if translated := device.translated(error):
                    raise translated from error
                raise

    return call


@contextmanager
def interrupt_postponed() -> Iterator[None]:
    """A handler of the program's own is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    heard: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if heard:
            raise KeyboardInterrupt
