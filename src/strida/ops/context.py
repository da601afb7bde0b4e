"""What an operator can ask of the plan that is being made, and the two ways in which it can end that plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from strida.ir.dtypes import Array
from strida.ir.graph import Graph
from strida.ir.primitives import Input
from strida.ir.tensor import Buffer, Tensor, keeping_float32


class NeedsValue(Exception):
    """A size depends on data. The plan ends before this node, and the next one reads the value from its inputs.

    `measured` are tensors of the operator's own making that the plan must compute before it ends.
    """

    def __init__(self, *measured: Tensor) -> None:
        self.measured = measured


class NeedsHost(Exception):
    """This node runs on the host, between two plans."""


def _unavailable(*_: object) -> Tensor:
    raise NeedsValue


@dataclass
class Context:
    read_input: Callable[[Input], Array]  # its elements, flat; the plan then depends on them
    seed: Callable[[], Tensor] = _unavailable  # an int64 scalar that is new in every run
    native_flow: bool = True
    draws: int = 0  # how many random tensors the plan has so far, which gives each a stream of its own
    # Set for each node:
    inline: Callable[[Graph, Sequence[Tensor]], list[Tensor]] = field(init=False)  # lowers one of its subgraphs
    first: bool = False  # no earlier node is in the plan, so ending it would not help
    measurements: list[Tensor] = field(default_factory=list)  # what earlier plans measured for it
    known: dict[Buffer, Array] = field(default_factory=dict)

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
