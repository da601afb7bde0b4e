"""The record behind expressions: the operators that were applied, and the branch or loop that each belongs to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from strida.errors import ModelError

if TYPE_CHECKING:
    from strida.expr.expression import Expr

# The steps that are not operators. They are in lower case, so that none is mistaken for one.
INPUT, CONSTANT, PARAMETER, ARGUMENT, MODEL = "input", "constant", "parameter", "argument", "model"

_serials = itertools.count()


@dataclass(eq=False)
class Block:
    """A branch, or a loop's condition or body. It becomes a subgraph. The top level is None."""

    outer: Block | None
    arguments: Sequence[Expr] = ()
    results: Sequence[Expr] = ()


_current: ContextVar[Block | None] = ContextVar("block", default=None)


def current_block() -> Block | None:
    return _current.get()


@contextmanager
def entered(block: Block) -> Iterator[None]:
    token = _current.set(block)
    try:
        yield
    finally:
        _current.reset(token)


def check_visible(x: Expr, block: Block | None) -> None:
    while block is not x._step.block:
        if block is None:
            raise ModelError(f"{x!r} was made inside a branch or loop, and can only leave it by being returned")
        block = block.outer


@dataclass(eq=False, repr=False)
class Step:
    """One operator. Steps are made after all that they read, so `serial` is an order in which they can run."""

    op: str
    inputs: Sequence[Expr | None] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    block: Block | None = field(default_factory=current_block)
    outputs: Sequence[Expr] = ()
    serial: int = field(default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        for x in self.inputs:
            if x is not None:
                check_visible(x, self.block)

    def reads(self) -> list[Expr]:
        blocks = [value for value in self.attributes.values() if isinstance(value, Block)]
        inner = [x for block in blocks for x in (*block.arguments, *block.results)]
        return [x for x in self.inputs if x is not None] + inner
