"""What fusion produces: the steps of a plan, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from strida.ir.primitives import After, Branch, Loop
from strida.ir.sizes import Size
from strida.ir.tensor import Buffer, Tensor
from strida.passes.formula import Formula


@dataclass(eq=False, repr=False)
class Anchor(Buffer):
    """A back end's own form of a contraction or the like, whose kernel can apply a formula to each result.

    That formula gets a shape whose last axis is this buffer's last axis, in this buffer's order.
    """

    nominal_flops: Size

    @property
    def flops(self) -> Size:
        return self.nominal_flops

    def alternatives(self) -> Sequence[tuple[Size, Anchor]]:
        """Other forms of the same operands and result. A run takes the first whose size is not negative, else this."""
        return ()


@dataclass(eq=False)
class Group:
    """One kernel: it evaluates `formula` over the shape of `write`, and stores it there."""

    anchor: Buffer | None  # an Anchor, or a primitive that runs alone
    formula: Formula
    write: Tensor
    inner: int  # how many trailing axes its reductions cover
    flops: Size
    origins: list[str]

    @property
    def tensors(self) -> list[Tensor]:
        return [*(self.anchor.operands if self.anchor else ()), *self.formula.reads, self.write]


@dataclass
class Control:
    primitive: Branch | Loop
    blocks: list[list[Step]]  # then and else, or the body


Step: TypeAlias = Group | Control


def groups_in(steps: Sequence[Step]) -> Iterator[Group]:
    for step in steps:
        if isinstance(step, Group):
            yield step
        else:
            for block in step.blocks:
                yield from groups_in(block)


def storage_of(buffer: Buffer) -> Buffer:
    """The buffer whose memory holds this one."""
    return buffer.slot if isinstance(buffer, After) else buffer
