"""What an operator can ask of the plan that is being made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from strida.ir.dtypes import Array
from strida.ir.graph import Graph
from strida.ir.guards import NeedsValue
from strida.ir.primitives import Input
from strida.ir.tensor import Buffer, Scope, Tensor, keeping_float32


class NeedsHost(Exception):
    """This node runs on the host, between two plans. The message says why."""


def _unavailable(*_: object) -> Tensor:
    raise NeedsValue("it draws random numbers")


@dataclass
class Context:
    read_input: Callable[[Input], Array]  # its elements, flat; the plan then depends on them
    seed: Callable[[], Tensor] = _unavailable  # an int64 scalar that is new in every run
    native_flow: bool = True
    draws: int = 0  # how many random tensors the plan has so far, which gives each a stream of its own
    # Set for each node:
    inline: Callable[[Graph, Sequence[Tensor]], list[Tensor]] = field(init=False)  # lowers one of its subgraphs
    graphs: Sequence[Graph] = ()  # its own, then those around it
    first: bool = False  # no earlier node is in the plan, so ending it would not help
    # The elements of tensors that decide shapes: those known now, and those that the run will load in some scope.
    known: dict[Buffer, Array] = field(default_factory=dict)
    loaded: dict[tuple[Scope | None, Buffer, int], Any] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[Context]:
        token = _current.set(self)
        try:
            with keeping_float32():
                yield self
        finally:
            _current.reset(token)


_current: ContextVar[Context] = ContextVar("lowering")


def current() -> Context:
    return _current.get()
