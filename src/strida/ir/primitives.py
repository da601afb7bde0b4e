"""The primitives beyond Map. `strida.ir.build` makes them from tensors of any layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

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
class Forest(Buffer):
    """[rows, groups, width]: for each group of decision trees, the leaves that a row reaches, combined in order.

    The operands are dense: unsigned keys [rows, columns], nodes [pairs, 4, 2] and roots [groups, trees] of the same
    type, and leaves [leaves, width]. A node is named by the place of its first field, so siblings are neighbours. It
    leads to its child, or to that one's sibling if the key in its column is above its bound. A leaf leads to itself,
    and its last field is 1 plus twice its number; that of any other node is 0.
    """

    BOUND, COLUMN, CHILD, LEAF, PAIR = range(0, 10, 2)  # where each field of a node lies, and the next pair

    op: Combine
    depth: int  # of the deepest tree

    @property
    def flops(self) -> Size:
        return product(self.shape[:2]) * self.operands[2].shape[1] * (self.depth + self.shape[2])


@dataclass(eq=False, repr=False)
class Update(Buffer):
    """`base` with some elements replaced by updates, one after another, or combined with them by `op`.

    The operands are (base, offsets, updates). An update goes where `target` points, plus its offset. The result is a
    copy of `base`, unless the aliasing pass finds that it can take its place.
    """

    target: Region
    op: Combine | None
    distinct: bool  # no two updates that matter go to the same element

    def __post_init__(self) -> None:
        super().__post_init__()
        self.constant &= not any(isinstance(size, Sym) for size in (*self.target.strides, self.target.offset))


@dataclass(eq=False, repr=False)
class MatMul(Buffer):
    """[batch..., M, K] times [batch..., K, N]. Products of 8-bit integers add up in int32."""

    may_round: bool = False  # the model lets the left operand be rounded to 8 bits in blocks, if the right is codes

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
class Variable(Buffer):
    """Storage that control flow writes: a branch's result, a loop-carried value or a loop's stacked output."""

    pure: ClassVar[bool] = False


@dataclass(eq=False, repr=False)
class Write(Buffer):
    """Copies its operand into a view of a Variable. It holds nothing itself."""

    pure: ClassVar[bool] = False
    target: Tensor


class ControlFlow(Buffer):
    """For its gradient, it keeps the functions that built it and the tensors that it gave."""

    pure: ClassVar[bool] = False
    recipe: Any = None
    results: Sequence[Tensor] = ()


@dataclass(eq=False, repr=False)
class Branch(ControlFlow):
    """Runs the first scope if its first operand is true, else the second. The other operands are their roots."""

    scopes: tuple[Scope, Scope]


@dataclass(eq=False, repr=False)
class Loop(ControlFlow):
    """Runs `body` while `counter < trips` and `going` holds, swapping each pair of variables after every trip.

    Its operands are the Writes before it and the roots of its body. The body reads the first variable of a pair and
    writes the second, so all carried values change together. Afterwards the counter holds the number of trips.
    """

    body: Scope
    counter: Sym
    trips: Size | None
    going: Variable | None
    swaps: tuple[tuple[Variable, Variable], ...]
    filled: tuple[Variable, ...]  # a part in each trip


@dataclass(eq=False, repr=False)
class Measure(Buffer):
    """Sets each of its symbols to an int64 scalar, all at once. Any further operand only has to come before it.

    What uses a symbol does not name its Measure. Instead, the measures of a scope come first among its roots.
    """

    pure: ClassVar[bool] = False
    symbols: tuple[Sym, ...]


@dataclass(eq=False, repr=False)
class After(Buffer):
    """The content of `variable` once its operand, a Branch or Loop, has run."""

    pure: ClassVar[bool] = False
    variable: Variable


def scopes_of(buffer: Buffer) -> tuple[Scope, ...]:
    """Those that it runs."""
    return buffer.scopes if isinstance(buffer, Branch) else (buffer.body,) if isinstance(buffer, Loop) else ()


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
