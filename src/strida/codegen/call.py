"""A kernel with all that is needed to launch it, on any device."""

from __future__ import annotations

from typing import NamedTuple, Protocol, TypeAlias

from strida.ir.sizes import Size
from strida.ir.tensor import Tensor


class Source(Protocol):
    """A kernel's code. It is named after its text."""

    @property
    def name(self) -> str: ...

    @property
    def text(self) -> str: ...


class BadIndex(NamedTuple):
    """An argument: the number by which the kernel reports that this node met a bad index."""

    origin: str


class Report(NamedTuple):
    """An argument: where to store that number, followed by the index and the size that it exceeds."""


Argument: TypeAlias = Size | Tensor | BadIndex | Report  # a tensor stands for its first element's address

IN_ORDER = 0  # as `most_parts`: one thread does all the tasks, one after another


class Call(NamedTuple):
    source: Source
    arguments: list[Argument]
    tasks: Size  # on a GPU, groups of threads
    most_parts: Size = IN_ORDER  # into which one thread's share is worth splitting, so that others can take some
    scratch: Size = 0  # bytes for each thread
    extra_work: Size = 0  # that its operations and operands do not show
