"""The primitives beyond Map. `strida.ir.build` makes them from tensors of any layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from strida.ir.regions import Region
from strida.ir.sizes import Shape, Size, Sym, product
from strida.ir.tensor import Buffer, Scope, Tensor

Combine: TypeAlias = Literal["add", "mul", "max", "min"]


@dataclass(eq=False, repr=False)
class Input(Buffer):
    pure: ClassVar[bool] = False
    name: str


@dataclass(eq=False, repr=False)
class Raster(Buffer):
    """Each operand is copied to its target. Together the targets cover the buffer exactly once."""

    targets: tuple[Region, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.constant &= not any(isinstance(target.offset, Sym) for target in self.targets)


@dataclass(eq=False, repr=False)
class Reduce(Buffer):
    """Combines the operand over the trailing axes that this buffer's shape lacks."""

    op: Combine

    @property
    def flops(self) -> Size:
        return self.operands[0].size


@dataclass(eq=False, repr=False)
class Scan(Buffer):
    """The running combination along the last axis."""

    op: Combine

    @property
    def flops(self) -> Size:
        return self.size


@dataclass(eq=False, repr=False)
class Sort(Buffer):
    """The leading indices that sort the operand's last axis. Ties keep their order; NaN counts as largest."""

    descending: bool


@dataclass(eq=False, repr=False)
class Suppress(Buffer):
    """Non-maximum suppression: the number of survivors, then their flat positions among the scores, and then nothing
    that may be read.

    The operands are float32 scores [batch, classes, boxes], which of those are eligible, corners [batch, boxes, 4] as
    (top, left, bottom, right), and the overlap above which a box suppresses a worse one of its class. An equal share
    of the buffer is the most that a class may keep.
    """

    @property
    def limit(self) -> Size:
        return (self.size - 1) // product(self.operands[0].shape[:2])


@dataclass(eq=False, repr=False)
class Scatter(Buffer):
    """A copy of `base` in which, one by one, each element at `offsets` is replaced by or combined with its update.

    The operands are (base, offsets, updates).
    """

    op: Combine | None


@dataclass(eq=False, repr=False)
class MatMul(Buffer):
    """[batch..., M, K] times [batch..., K, N]. Products of 8-bit integers add up in int32."""

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.operands[0].shape[-1]


class Window(NamedTuple):
    """How a window slides over each spatial axis. The padding after follows from the size of the result."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape


@dataclass(eq=False, repr=False)
class Sliding(Buffer):
    """A primitive whose first operand is [batch, spatial..., channels], and so is its result."""

    window: Window

    def __post_init__(self) -> None:
        super().__post_init__()
        self.constant &= not any(isinstance(size, Sym) for size in self.window.before)


@dataclass(eq=False, repr=False)
class Conv(Sliding):
    """The operands are the image, weights [kernel..., channels / groups, outputs] and the scalar to pad with."""

    groups: int

    @property
    def flops(self) -> Size:
        return 2 * self.size * product(self.operands[1].shape[:-1])


@dataclass(eq=False, repr=False)
class Pool(Sliding):
    """The sum or maximum of each window, leaving out the padding."""

    op: Literal["add", "max"]

    @property
    def flops(self) -> Size:
        return self.size * product(self.window.kernel)


@dataclass(eq=False, repr=False)
class Slot(Buffer):
    """Storage that control flow writes: a branch's result, a loop-carried value or a loop's stacked output."""

    pure: ClassVar[bool] = False


@dataclass(eq=False, repr=False)
class Write(Buffer):
    """Copies its operand into a view of a Slot. It holds nothing itself."""

    pure: ClassVar[bool] = False
    target: Tensor


@dataclass(eq=False, repr=False)
class Branch(Buffer):
    """Runs the first scope if its first operand is true, else the second. The other operands are their Writes."""

    pure: ClassVar[bool] = False
    scopes: tuple[Scope, Scope]


@dataclass(eq=False, repr=False)
class Loop(Buffer):
    """Runs `body` while `counter < trips` and `going` holds, swapping each pair of slots after every trip.

    Its operands are the Writes before and inside it. The body reads the first slot of a pair and writes the
    second, so all carried values change together.
    """

    pure: ClassVar[bool] = False
    body: Scope
    counter: Sym
    trips: Size | None
    going: Slot | None
    swaps: tuple[tuple[Slot, Slot], ...]
    stacks: tuple[Slot, ...]  # filled one position per trip


@dataclass(eq=False, repr=False)
class After(Buffer):
    """The content of `slot` once its operand, a Branch or Loop, has run."""

    pure: ClassVar[bool] = False
    slot: Slot


def in_order(roots: Iterable[Buffer]) -> list[Buffer]:
    """The roots and all they depend on, operands first. It does not recurse, as graphs can be very deep."""
    order: list[Buffer] = []
    seen: set[Buffer] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        buffer, finished = stack.pop()
        if finished:
            order.append(buffer)
        elif buffer not in seen:
            seen.add(buffer)
            stack.append((buffer, True))
            stack += [(x.buffer, False) for x in reversed(buffer.operands) if x.buffer not in seen]
    return order
