"""The record behind expressions: the operators that were applied, and the branch or loop that each belongs to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from strida.errors import ModelError
from strida.ir.graph import OPSET

if TYPE_CHECKING:
    from strida.expr.expression import Expr

# What is traced besides operators. They are in lower case, so that none is mistaken for one.
INPUT, CONSTANT, PARAMETER, ARGUMENT, MODEL = "input", "constant", "parameter", "argument", "model"

_serials = itertools.count()


@dataclass(eq=False)
class TracedBlock:
    """A branch, or a loop's condition or body. It becomes a subgraph. The top level is None."""

    outer: TracedBlock | None
    arguments: Sequence[Expr] = ()
    results: Sequence[Expr] = ()


_current: ContextVar[TracedBlock | None] = ContextVar("block", default=None)


def current_block() -> TracedBlock | None:
    return _current.get()


@contextmanager
def entered(block: TracedBlock) -> Iterator[None]:
    token = _current.set(block)
    try:
        yield
    finally:
        _current.reset(token)


def check_visible(x: Expr, block: TracedBlock | None) -> None:
    while block is not x._traced.block:
        if block is None:
            raise ModelError(f"{x!r} was made inside a branch or loop, and can only leave it by being returned")
        block = block.outer


@dataclass(eq=False, repr=False)
class TracedOp:
    """One operator. They are made after all that they read, so `serial` is an order in which they can run."""

    op: str
    inputs: Sequence[Expr | None] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    block: TracedBlock | None = field(default_factory=current_block)
    outputs: Sequence[Expr] = ()
    domain: str = ""
    opset: int = OPSET
    serial: int = field(default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        for x in self.inputs:
            if x is not None:
                check_visible(x, self.block)

    def reads(self) -> list[Expr]:
        blocks = [value for value in self.attributes.values() if isinstance(value, TracedBlock)]
        inner = [x for block in blocks for x in (*block.arguments, *block.results)]
        return [x for x in self.inputs if x is not None] + inner
