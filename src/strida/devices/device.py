"""What the back end asks of a GPU's runtime, and the pool of its memory."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from strida.codegen.gpu.target import Target
from strida.codegen.kernel.shader import Shader
from strida.errors import DeviceError
from strida.ir.dtypes import Array

_SMALLEST_BLOCK = 256
_MOST_IDLE_BYTES = 512 << 20
_RECENT_KERNELS = 256  # stay loaded after their last model is gone


class OutOfMemory(DeviceError):
    pass


class TooManyThreads(DeviceError):
    """A kernel needs so many registers that its group must be smaller than the device's largest."""


class Block:
    """One allocation. It goes back to the pool when nothing refers to it.

    A device does all its work in one queue, in order, so the next user cannot overtake the last.
    """

    def __init__(self, device: Device, handle: Any, size: int) -> None:
        self.handle, self.size = handle, size
        # Unlike __del__, this keeps the handle alive when the block is collected as part of a cycle.
        weakref.finalize(self, device.give_back, handle, size).atexit = False


class Loaded:
    """A compiled kernel."""

    def __init__(self, shader: Shader, handle: Any) -> None:
        self.shader, self.handle = shader, handle


class Dispatch(NamedTuple):
    kernel: Loaded
    groups: int
    blocks: tuple[Block, ...]
    integers: tuple[int, ...]


def as_bytes(array: Array) -> Array:
    """As devices take and fill it."""
    return array.reshape(-1).view(np.uint8)


class Binaries(Protocol):
    """Keeps compiled code between processes."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, binary: bytes) -> None: ...


class Device(ABC):
    """Any thread may call it. Its methods raise DeviceError, whatever the library beneath them raises."""

    def __init__(self, name: str, target: Target, description: str, is_software: bool, largest_block: int) -> None:
        self.name, self.target, self.description, self.is_software = name, target, description, is_software
        self.largest_block = largest_block
        self.process = os.getpid()
        self.idle: dict[int, list[Any]] = defaultdict(list)  # handles, by size
        self.kernels: weakref.WeakValueDictionary[str, Loaded] = weakref.WeakValueDictionary()
        self.recent: deque[Loaded] = deque(maxlen=_RECENT_KERNELS)
        self.compiling = threading.Lock()

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Raises OutOfMemory if there is no room."""

    def release(self, handle: Any) -> None:  # noqa: B027
        """Needed only if the memory is not freed with the handle's last reference."""

    @abstractmethod
    def upload(self, block: Block, array: Array) -> None:
        """The array may change as soon as this returns."""

    @abstractmethod
    def download(self, pairs: Sequence[tuple[Block, Array]]) -> None:
        """Waits for all earlier work, even if there are no pairs, and fills each array from the start of its block."""

    @abstractmethod
    def compile(self, shaders: Sequence[Shader], binaries: Binaries | None, poll: Callable[[], None]) -> list[Loaded]:
        """May raise TooManyThreads."""

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """A function that puts them in the queue. It is likely to be called many times, by one thread at a time."""

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise DeviceError(f"{self.description} was opened before a fork, which drivers do not survive; use 'spawn'")

    def load(
        self, shaders: Sequence[Shader], binaries: Binaries | None, poll: Callable[[], None]
    ) -> tuple[dict[str, Loaded], int]:
        """The kernels by name, and how many of them were new."""
        with self.compiling:
            kernels = {shader.name: kernel for shader in shaders if (kernel := self.kernels.get(shader.name))}
            new = list({shader.name: shader for shader in shaders if shader.name not in kernels}.values())
            for kernel in self.compile(new, binaries, poll) if new else ():
                kernels[kernel.shader.name] = self.kernels[kernel.shader.name] = kernel
                self.recent.append(kernel)
        return kernels, len(new)

    def take(self, size: int) -> Block:
        """Sizes are rounded up to eight steps for each doubling, so that blocks can be reused."""
        if size > self.largest_block:
            raise DeviceError(f"a tensor needs {size:,} bytes, and {self.description} allows {self.largest_block:,}")
        step = max(1 << size.bit_length() >> 4, _SMALLEST_BLOCK)
        size = min(max(size + -size % step, step), self.largest_block)
        with suppress(IndexError):
            return Block(self, self.idle[size].pop(), size)
        try:
            return Block(self, self.allocate(size), size)
        except OutOfMemory:
            self.trim()
            return Block(self, self.allocate(size), size)

    def give_back(self, handle: Any, size: int) -> None:
        self.idle[size].append(handle)
        if sum(size * len(handles) for size, handles in list(self.idle.items())) > _MOST_IDLE_BYTES:
            self.trim()

    def trim(self) -> None:
        for handles in list(self.idle.values()) if os.getpid() == self.process else ():
            with suppress(IndexError, DeviceError):  # another thread may take one, and a lost device frees nothing
                while True:
                    self.release(handles.pop())
