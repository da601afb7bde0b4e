"""What the runtime asks of a back end, and the record of one run that they share."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from strida.errors import LimitError, Stopped
from strida.ir.dtypes import Array, DType
from strida.ir.primitives import Input
from strida.ir.sizes import Shape, Size
from strida.ir.tensor import Buffer, Tensor


class StepInfo(NamedTuple):
    """One step of a program, for people to read."""

    kernel: str  # its kind, an underscore and a digest of its code
    shape: Shape
    origins: tuple[str, ...]  # the nodes that were fused into it
    flops: Size
    bytes_moved: Size
    source: str
    feeders: tuple[int, ...] = ()  # the steps of the same program that write what it reads, by position
    live_bytes: Size = 0  # of the intermediate results and outputs that exist while it runs
    device: str = "cpu"


# Hears of each step that has run: the symbols' values, when it began, and its seconds.
Observer: TypeAlias = Callable[[StepInfo, Mapping[str, int], float, float], None]


class Switch:
    """Cancels the runs of one model that began before it was last thrown."""

    throws = 0


class Run:
    """One call of a model: when it must stop, and what it has cost so far."""

    flops = memory_bytes = host_steps = kernels_compiled = 0
    replanned = resized = False
    stays_on_device = False  # an input came from the device's memory, and the results are left there
    ended = 0.0
    observer: Observer | None = None

    def __init__(self, switch: Switch, timeout: float | None, memory_limit: int) -> None:
        self.started = time.perf_counter()
        self.switch, self.throws, self.timeout, self.memory_limit = switch, switch.throws, timeout, memory_limit

    def poll(self) -> None:
        """Back ends call this every few hundredths of a second. Being back in Python also lets Ctrl-C through."""
        if self.switch.throws != self.throws:
            raise Stopped("the run was cancelled")
        if self.timeout is not None and time.perf_counter() - self.started > self.timeout:
            raise Stopped(f"the run took longer than its timeout of {self.timeout} s")

    @contextmanager
    def span(self, kind: Literal["host", "call"], label: str) -> Iterator[None]:
        """Tells the observer of a host step or a subgraph's call, after any steps inside it."""
        started = time.perf_counter()
        yield
        if self.observer is not None:
            self.observer(StepInfo(kind, (), (label,), 0, 0, ""), {}, started, time.perf_counter() - started)

    def reserve(self, size: int) -> None:
        """Called before a plan takes `size` bytes of working memory."""
        if size > self.memory_bytes:
            if size > self.memory_limit:
                raise LimitError(f"the run needs {size:,} bytes of memory, and the limit is {self.memory_limit:,}")
            self.memory_bytes = size


class DeviceArray(ABC):
    """A dense tensor in a device's memory. It passes from plan to plan as an array does, and is never changed."""

    shape: tuple[int, ...]
    dtype: DType
    flags = SimpleNamespace(num=0)  # an array's say whether it is dense and aligned, as this always is

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy in the host's memory."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()


# Takes dense, aligned arrays for the program's inputs, and gives new arrays for its outputs.
Launch: TypeAlias = Callable[[Sequence[Array], Run], list[Array]]


class Program(Protocol):
    @property
    def steps(self) -> Sequence[StepInfo]: ...

    def bind(self, values: Mapping[str, int]) -> Launch:
        """Fixes the symbols. It compiles nothing."""


class Backend(Protocol):
    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> Program: ...


@runtime_checkable
class PartialBackend(Backend, Protocol):
    def can_compute(self, buffer: Buffer) -> bool:
        """Whether it can, exactly as the model says. What it cannot is placed on the CPU."""


@runtime_checkable
class SharingBackend(Backend, Protocol):
    """A back end whose launches also take DeviceArrays, and give them if the run says so."""

    def borrow(self, value: Any) -> DeviceArray | Array | None:
        """What the caller passed, or None if that is not in the device's memory."""

    def lend(self, array: Array) -> DeviceArray: ...


@runtime_checkable
class StoringBackend(Backend, Protocol):
    """A back end whose programs are worth keeping on disk. It turns them into named blocks of bytes and back."""

    @property
    def identity(self) -> str:
        """All that its programs depend on, besides the model and Strida's own code."""

    def store(self, program: Any) -> dict[str, Array]:
        """Blocks with the same name have the same content, so that plans can share them."""

    def restore(self, blocks: Mapping[str, Array]) -> Program: ...
