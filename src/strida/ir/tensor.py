"""Tensors during compilation: strided views of buffers, each of which one primitive defines.

Moving data (transposing, slicing, broadcasting, most reshapes) only changes the view. A new buffer takes the
memory order of its operands, so a layout such as channels-last spreads from the convolutions that want it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strida import tuning
from strida.errors import ModelError
from strida.ir.dtypes import BOOL, FLOAT32, INT64, Array, DType, is_half
from strida.ir.guards import equal, is_zero, match
from strida.ir.regions import Region
from strida.ir.sizes import Shape, Size, Sym, hint, product, varies_in_run

# The elementwise operations. `div` and `rem` truncate on integers and give 0 for a divisor of 0. `max` and `min`
# pass NaN on, `round` takes ties to even, and `not`, `and`, `or` and `xor` are bitwise.
FLOAT_FUNCTIONS = frozenset({
    "sqrt", "exp", "expm1", "log", "log1p", "erf", "gelu", "sigmoid", "floor", "ceil", "round", "trunc",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
})  # fmt: skip
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
ARITHMETIC = frozenset({"neg", "abs", "add", "sub", "mul", "div", "rem", "pow", "max", "min"})
BITWISE = frozenset({"not", "and", "or", "xor", "shl", "shr"})
# The rest have rules of their own:
#   copy(x), cast(x), bitcast(x), where(condition, a, b)
#   dequantize(q, scale, zero)   (q - zero) * scale in float32, kept whole so that integer kernels can find it
#   check_index(index, size, n)  the index, plus n if it is negative; if that is not within the size, it fails the run
#   watch(x)                     a buffer of x's own for a gradient to be taken of; the first pass removes it
#   gather(source, offset)       the element that lies `offset` further along source's buffer


class Scope:
    """A branch or a loop body. The top level is None."""


class Provenance(NamedTuple):
    """Where new buffers belong."""

    scope: Scope | None = None
    origin: str = ""  # the model's node, for messages and profiles


_TOP = Provenance()
_place: ContextVar[Provenance] = ContextVar("place", default=_TOP)


def current_scope() -> Scope | None:
    return _place.get().scope


@contextmanager
def placed(**changes: Scope | str | None) -> Iterator[None]:
    token = _place.set(_place.get()._replace(**changes))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _place.reset(token)


_unrounded: ContextVar[dict[Buffer, Buffer] | None] = ContextVar("unrounded", default=None)


@contextmanager
def keeping_float32() -> Iterator[None]:
    """Halves that are computed in here keep a float32 twin, which arithmetic reads in their place.

    So a value is rounded only where it is stored, or where `Tensor.rounded` says so.
    """
    token = _unrounded.set({})
    try:
        yield
    finally:
        _unrounded.reset(token)


@dataclass(eq=False, repr=False)
class Buffer:
    """A dense array and, in each subclass, the primitive that defines it."""

    pure: ClassVar[bool] = True  # the same operands always give the same content
    overhangs: ClassVar[bool] = False  # its operands' views may reach past their buffers, where it does not read
    stored_bytes = 0  # of the weights behind a constant
    is_recomputed = False  # by the backward pass, so it must not be merged with its original

    dtype: DType
    shape: Shape
    operands: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        self.scope, self.origin = _place.get()
        self.size = product(self.shape)
        self.storage: Buffer | None = None  # whose memory it takes over
        self.derivative: Derivative | None = None
        self.constant: bool = self.pure and isinstance(self.size, int) and all(x.is_constant for x in self.operands)
        if self.constant and self.operands:
            self.stored_bytes = min(sum(x.buffer.stored_bytes for x in self.operands), 2**40)
            self.constant = not self.is_generated or self._largest_bytes() <= tuning.LARGEST_GENERATED_CONSTANT

    @property
    def is_generated(self) -> bool:
        """Whether this constant is far larger than the weights that it comes from. A large one is left to the run."""
        return self._largest_bytes() > tuning.MOST_CONSTANT_GROWTH * self.stored_bytes

    def _largest_bytes(self) -> int:
        return max([hint(self.size), *(hint(x.size) for x in self.operands)]) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype}{list(self.shape)}>"

    @property
    def tensor(self) -> Tensor:
        return Tensor(self, Region.dense(self.shape))

    @property
    def flops(self) -> Size:
        return 0


class Derivative(NamedTuple):
    """A shorter way back than through each step, from the gradient of a buffer's `region` to that of `source`."""

    region: Region
    source: Tensor
    rule: Callable[[Tensor, Tensor], Tensor]  # it gets that gradient, and the values


def attributes(buffer: Buffer) -> tuple[Any, ...]:
    """Everything that defines a buffer, apart from its operands."""
    return type(buffer).__name__, *(getattr(buffer, each.name) for each in fields(buffer) if each.name != "operands")


@dataclass(eq=False, repr=False)
class Constant(Buffer):
    array: Array
    identity: str = ""  # names a weight within its model, which saves hashing it

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stored_bytes = self.array.nbytes


@dataclass(eq=False, repr=False)
class Iota(Buffer):
    """An endless buffer whose element i is i. Its views are ranges, coordinates and sizes as values."""


IOTA = Iota(INT64, (), ())


@dataclass(eq=False, repr=False)
class Map(Buffer):
    """An elementwise operation on operands of its own shape."""

    op: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.op == "check_index" and self.scope is not None:
            self.constant = False  # it may only fail if its branch is taken

    @property
    def flops(self) -> Size:
        return self.size if self.op in ARITHMETIC or self.op in FLOAT_FUNCTIONS else 0


@dataclass(frozen=True, slots=True)
class Tensor:
    """A view of a buffer. `==` compares views; for the elementwise test use `eq`."""

    buffer: Buffer
    region: Region

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> Shape:
        return self.region.shape

    @property
    def rank(self) -> int:
        return len(self.region.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_constant(self) -> bool:
        shape, strides, offset = self.region
        return self.buffer.constant and not any(isinstance(size, Sym) for size in (*shape, *strides, offset))

    @property
    def is_empty(self) -> bool:
        return any(is_zero(size) for size in self.shape)

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ModelError(f"axis {axis} is out of range for the shape {list(self.shape)}")
        return axis % self.rank

    def view(self, axes: Sequence[tuple[Size, Size]], shift: Size = 0) -> Tensor:
        """The same buffer through these (size, stride) pairs. The caller keeps it in bounds."""
        return Tensor(self.buffer, Region.of(axes, self.region.offset + shift))

    def transpose(self, order: Sequence[int]) -> Tensor:
        axes = [self.axis(axis) for axis in order]
        if sorted(axes) != list(range(self.rank)):
            raise ModelError(f"{list(order)} is not an order of the axes of {list(self.shape)}")
        return Tensor(self.buffer, self.region.permuted(axes))

    def move_axis(self, source: int, target: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(self.axis(target), order.pop(self.axis(source)))
        return self.transpose(order)

    def slice(self, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor:
        """`count` elements along `axis`. The caller keeps them in bounds."""
        axes = self.region.axes
        stride = axes[axis][1]
        axes[axis] = (count, stride * step)
        return self.view(axes, start * stride)

    def select(self, axis: int, index: Size) -> Tensor:
        """One position along `axis`, without that axis. The caller keeps it in bounds."""
        axes = self.region.axes
        _, stride = axes.pop(axis)
        return self.view(axes, index * stride)

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def unsqueeze(self, axis: int) -> Tensor:
        axes = self.region.axes
        axes.insert(axis % (self.rank + 1), (1, 0))
        return self.view(axes)

    def broadcast(self, shape: Sequence[Size]) -> Tensor:
        if self.shape == tuple(shape):
            return self
        axes = [(1, 0)] * (len(shape) - self.rank) + self.region.axes
        if len(axes) == len(shape):
            fits = [old == 1 or match(old, new) for (old, _), new in zip(axes, shape, strict=True)]
            if all(fit or equal(old, 1) for fit, (old, _) in zip(fits, axes, strict=True)):
                return self.view([(new, axes[i][1] if fits[i] else 0) for i, new in enumerate(shape)])
        raise ModelError(f"cannot broadcast {list(self.shape)} to {list(shape)}")

    def unbroadcast(self) -> Tensor:
        """With each axis along which it only repeats cut to size 1."""
        return self.view([(1 if stride == 0 else size, stride) for size, stride in self.region.axes])

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        if not match(self.size, product(shape)):
            raise ModelError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        if self.is_empty:
            return empty(shape, self.dtype)
        source = self
        region = source.region.reshaped(shape)
        for order in (_order_for_reshape(self.region, shape), range(self.rank)) if region is None else ():
            source = self.copy(order)
            if (region := source.region.reshaped(shape)) is not None:
                break
        assert region is not None
        return Tensor(source.buffer, region)

    def copy(self, order: Sequence[int] | None = None) -> Tensor:
        """A copy whose axes lie in memory in `order`, by default their own."""
        return raw_map("copy", self.dtype, [self], range(self.rank) if order is None else order)

    def dense(self) -> Tensor:
        """This tensor if its elements lie one after another in memory, else a copy in which they do."""
        return self if self.region.merged().strides in ((), (1,)) else self.copy()

    def cast(self, dtype: DTypeLike) -> Tensor:
        """Floats truncate to integers, and integers wrap. Narrow types go through the Cast operator instead."""
        if self.dtype == dtype:
            return self
        if (twins := _unrounded.get()) is None:
            return compact_map("cast", np.dtype(dtype), [self])
        if self.buffer in twins:
            return Tensor(twins[self.buffer], self.region).cast(dtype)
        result = compact_map("cast", np.dtype(dtype), [self])
        if is_half(result.dtype) and self.dtype == FLOAT32 and result.buffer.operands:
            (source,) = result.buffer.operands
            is_whole = source.region.is_whole(source.buffer.size)
            twins[result.buffer] = source.buffer if is_whole else source.copy().buffer
        return result

    def rounded(self, dtype: DTypeLike) -> Tensor:
        """`cast`, where it is the model that asks for it. Converters leave many casts that change no type."""
        result = self.cast(dtype)
        if self.dtype == dtype or result.buffer not in (_unrounded.get() or ()):
            return result
        return compact_map("cast", result.dtype, [result.widen()])

    def bitcast(self, dtype: DTypeLike) -> Tensor:
        """The same bits as another type of the same width."""
        return self if self.dtype == dtype else compact_map("bitcast", np.dtype(dtype), [self])

    def widen(self) -> Tensor:
        """Halves as float32, in which they are computed with; anything else unchanged."""
        return self.cast(FLOAT32) if is_half(self.dtype) else self

    def eq(self, other: Operand) -> Tensor:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Tensor:
        return apply("ne", self, other)

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply("div", other, self)

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __and__(self, other: Operand) -> Tensor:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return apply("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value yet; see strida.ops.known")


Operand: TypeAlias = Tensor | Sym | float


def constant(value: ArrayLike, dtype: DTypeLike | None = None, identity: str = "") -> Tensor:
    array = np.asarray(value, dtype)
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    stored = np.asarray(array.transpose(order), order="C")  # a transposed weight needs no copy
    return restored(Constant(stored.dtype, stored.shape, (), stored, identity).tensor, order)


def empty(shape: Sequence[Size], dtype: DType) -> Tensor:
    """A tensor with a size of 0. No kernel ever sees one: whatever would make it returns this instead."""
    return constant(np.zeros((), dtype)).view([(0 if is_zero(size) else size, 0) for size in shape])


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Sym):
        return Tensor(IOTA, Region((), (), value)).cast(dtype)
    return constant(np.asarray(value).astype(dtype))


def restored(stored: Tensor, order: Sequence[int]) -> Tensor:
    """Undoes `transpose(order)`."""
    return Tensor(stored.buffer, stored.region.permuted(sorted(range(len(order)), key=order.__getitem__)))


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if size == 1:
                continue
            if known != 1 and match(known, size):
                result[axis] = size if isinstance(size, int) or varies_in_run(known) else known
            elif equal(known, 1):
                result[axis] = size
            elif not equal(size, 1):
                raise ModelError(f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}")
    return tuple(result)


def apply(op: str, *operands: Operand) -> Tensor:
    """An elementwise operation with broadcasting. Numbers and sizes take the type of the tensors."""
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    if len(dtypes) != 1:
        raise ModelError(f"the operands of {op} differ in type: {', '.join(sorted(map(str, dtypes)))}")
    (dtype,) = dtypes
    working = FLOAT32 if is_half(dtype) else dtype
    tensors = [as_tensor(x, working).widen() for x in operands]
    return compact_map(op, BOOL, tensors) if op in COMPARISONS else compact_map(op, working, tensors).cast(dtype)


def compact_map(op: str, dtype: DType, operands: Sequence[Tensor]) -> Tensor:
    """A Map that computes nothing twice: along an axis where every operand repeats, so does the result."""
    shape = broadcast_shape(*(x.shape for x in operands))
    if any(is_zero(size) for size in shape):
        return empty(shape, dtype)
    operands = [x.broadcast(shape) for x in operands]
    needed = [any(x.region.strides[axis] != 0 for x in operands) for axis in range(len(shape))]
    compact = tuple(size if need else 1 for size, need in zip(shape, needed, strict=True))
    if compact != shape:
        operands = [Tensor(x.buffer, x.region._replace(shape=compact)) for x in operands]
    return raw_map(op, dtype, operands, preferred_order(operands)).broadcast(shape)


def raw_map(op: str, dtype: DType, operands: Sequence[Tensor], order: Sequence[int]) -> Tensor:
    """A Map over operands of one shape, laid out in `order`."""
    if operands[0].is_empty:
        return empty(operands[0].shape, dtype)
    stored = tuple(Tensor(x.buffer, x.region.permuted(order)) for x in operands)
    result = Map(dtype, stored[0].shape, stored, op)
    if op in ("copy", "gather", "where"):
        move_unrounded(result)
    return restored(result.tensor, order)


def move_unrounded(move: Buffer) -> None:
    """Gives a twin to a buffer that only moves halves about, unless it mixes them with stored ones, as a cache does."""
    twins = _unrounded.get()
    halves = [x.buffer for x in move.operands if x.dtype == move.dtype]
    if twins and any(x in twins for x in halves) and all(x in twins or x.constant for x in halves):
        operands = tuple(x.widen() if x.dtype == move.dtype else x for x in move.operands)
        twins[move] = replace(move, dtype=FLOAT32, operands=operands)


def preferred_order(tensors: Sequence[Tensor]) -> list[int]:
    """The memory order of the tensor that repeats least. A computed one beats an input or a constant."""

    def weight(x: Tensor) -> tuple[int, bool]:
        return sum(stride != 0 for stride in x.region.strides), bool(x.buffer.operands) and not x.buffer.constant

    return max(tensors, key=weight).region.memory_order()


def _order_for_reshape(region: Region, shape: Sequence[Size]) -> list[int]:
    """A memory order that allows the reshape and stays close to the present one, so channels-last survives."""
    borders = {math.prod(map(hint, shape[:end])) for end in range(len(shape))}
    groups: list[list[int]] = []
    for axis in range(len(region.shape)):
        if math.prod(map(hint, region.shape[:axis])) in borders or not groups:
            groups.append([])
        groups[-1].append(axis)
    position = {axis: place for place, axis in enumerate(region.memory_order())}
    groups.sort(key=lambda group: max(position[axis] for axis in group))
    return [axis for group in groups for axis in group]
