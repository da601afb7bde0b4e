"""What fusion produces: the steps of a plan, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from strida.ir.primitives import After, Branch, Loop, Measure, Update
from strida.ir.sizes import Size, total
from strida.ir.tensor import Buffer, Tensor
from strida.passes.formula import Formula


@dataclass(eq=False, repr=False)
class Anchor(Buffer):
    """A back end's own form of a contraction or the like, whose kernel can apply a formula to each result.

    That formula gets a shape whose last axis is this buffer's last axis, in this buffer's order.
    """

    overhangs: ClassVar[bool] = True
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
    device: int = 0  # among the model's devices, of which the CPU is the first
    conditions: tuple[Size, ...] = ()  # it runs only if none of these is negative

    @property
    def tensors(self) -> list[Tensor]:
        return [*(self.anchor.operands if self.anchor else ()), *self.formula.reads, self.write]

    @property
    def bytes_moved(self) -> Size:
        """Each operand and the result, counted once."""
        moved = (
            [*self.anchor.operands[1:], self.anchor.operands[2]] if isinstance(self.anchor, Update) else self.tensors
        )
        return total(x.unbroadcast().size * x.dtype.itemsize for x in moved)


@dataclass(eq=False)
class Control:
    primitive: Branch | Loop | Measure
    blocks: list[list[Step]]  # then and else, the body, or none
    device: int = 0

    @property
    def scalars(self) -> Sequence[Tensor]:
        """What the interpreter itself reads."""
        if isinstance(self.primitive, Loop):
            return [self.primitive.going.tensor] if self.primitive.going else []
        return self.primitive.operands[: len(self.primitive.symbols) if isinstance(self.primitive, Measure) else 1]


@dataclass(eq=False)
class Transfer:
    """Copies a buffer from one device to another."""

    source: Buffer
    source_device: int
    target: Buffer
    device: int


@dataclass(eq=False)
class Checkpoint:
    """State is about to change. If the run ends badly from here on, `undo` puts it back."""

    undo: Group


@dataclass(eq=False)
class Commit:
    """The rest overwrites state for good. None of it can fail, and the run can no longer be stopped."""


Step: TypeAlias = Group | Control | Transfer | Checkpoint | Commit


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks if isinstance(step, Control) else ():
            yield from walk(block)


def groups_in(steps: Sequence[Step]) -> Iterator[Group]:
    for step in walk(steps):
        if isinstance(step, Group | Checkpoint):
            yield step if isinstance(step, Group) else step.undo


def storage_of(buffer: Buffer) -> Buffer:
    """The buffer whose memory holds this one."""
    return buffer.variable if isinstance(buffer, After) else buffer.storage or buffer
