"""The kernel IR: typed values, straight-line arithmetic, and structured loops and branches.

Templates write it through a `Builder`. Values overload Python's operators, and a scalar next to a vector is
broadcast, so a template reads like the code it generates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias


class Type(NamedTuple):
    kind: str  # "f"loat, signed "i"nteger, "u"nsigned, "b"oolean or "p"ointer
    bits: int
    lanes: int = 1
    element: Type | None = None  # what a pointer points to

    def wide(self, lanes: int) -> Type:
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes, self.element)

    @property
    def pointer(self) -> Type:
        return Type("p", 64, 1, self)


F16, F32, F64 = Type("f", 16), Type("f", 32), Type("f", 64)
I8, I16, I32, I64 = Type("i", 8), Type("i", 16), Type("i", 32), Type("i", 64)
U8, U16, U32, U64 = Type("u", 8), Type("u", 16), Type("u", 32), Type("u", 64)
BOOL = Type("b", 1)
BF16 = Type("bf", 16)  # only for the instructions that make and take it


class Instruction(NamedTuple):
    op: str
    result: Value | None
    args: tuple[Value, ...]
    detail: Any = None
    blocks: tuple[list[Instruction], ...] = ()


class Value:
    """A literal, or the result of an instruction. `//` and `%` truncate, as in C."""

    __slots__ = ("builder", "literal", "number", "type")

    def __init__(self, builder: Builder, type: Type, literal: float | None = None) -> None:
        self.builder, self.type, self.literal, self.number = builder, type, literal, 0
        if literal is None:
            builder.count += 1
            self.number = builder.count

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; use Builder.when or Builder.select")

    def __add__(self, other: Operand) -> Value:
        if self.type.kind != "f" and isinstance(other, int) and other == 0:
            return self
        if self.type.kind == "p":
            return self.builder.emit("offset", self.type, (self, self.builder.value(other)))
        return self.builder.binary("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __sub__(self, other: Operand) -> Value:
        return self if isinstance(other, int) and other == 0 else self.builder.binary("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if isinstance(other, int) and other == 1 else self.builder.binary("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.binary("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.binary("div", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return self if isinstance(other, int) and other == 1 else self.builder.binary("div", self, other)

    def __mod__(self, other: Operand) -> Value:
        return self.builder.binary("rem", self, other)

    def __and__(self, other: Operand) -> Value:
        return self.builder.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.binary("shr", self, other)

    def __neg__(self) -> Value:
        return self.builder.emit("neg", self.type, (self,)) if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.type.kind == "b" else -1)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.binary("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.binary("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.binary("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.binary("le", other, self)

    def eq(self, other: Operand) -> Value:
        return self.builder.binary("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return self.builder.binary("ne", self, other)

    def cast(self, type: Type) -> Value:
        """The nearest value of another scalar type, lane by lane. Integers and pointers convert to each other."""
        type = type.wide(self.type.lanes)
        return self if type == self.type else self.builder.emit("cast", type, (self,))

    def bitcast(self, type: Type) -> Value:
        type = type.wide(self.type.lanes * self.type.bits // type.bits)
        return self if type == self.type else self.builder.emit("bitcast", type, (self,))

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        if self.literal is not None:
            return Value(self.builder, self.type.wide(lanes), self.literal)
        return self.builder.emit("splat", self.type.wide(lanes), (self,))

    def lane(self, index: int) -> Value:
        return self if self.type.lanes == 1 else self.builder.emit("lane", self.type.wide(1), (self,), index)

    def load(self, lanes: int = 1, fixed: bool = False) -> Value:
        """Reads through a pointer. `fixed` promises that nothing changes the memory while the kernel runs."""
        assert self.type.element
        return self.builder.emit("load", self.type.element.wide(lanes * self.type.element.lanes), (self,), fixed)

    def store(self, value: Operand) -> None:
        assert self.type.element
        self.builder.effect("store", (self, self.builder.value(value, self.type.element)))


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int

_COMPARISONS = ("eq", "ne", "lt", "le")


class Builder:
    """One function under construction."""

    index_type = I64  # of loop counters, and of whole numbers that nothing else gives a type
    has_exponential = False  # whether the target has an instruction for it, as GPUs do

    def __init__(self, parameters: Sequence[Type], result: Type | None = None) -> None:
        self.count = 0
        self.parameters, self.result = [Value(self, type) for type in parameters], result
        self.entry: list[Instruction] = []  # runs first, wherever the template was when it asked
        self.body: list[Instruction] = []
        self.block = self.body

    def emit(self, op: str, type: Type, args: Sequence[Value], detail: Any = None) -> Value:
        result = Value(self, type)
        self.block.append(Instruction(op, result, tuple(args), detail))
        return result

    def effect(self, op: str, args: Sequence[Value] = (), detail: Any = None) -> None:
        self.block.append(Instruction(op, None, tuple(args), detail))

    def value(self, operand: Operand, type: Type | None = None) -> Value:
        return operand if isinstance(operand, Value) else Value(self, type or self.index_type, operand)

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands as values of one type and width."""
        values = [x for x in operands if isinstance(x, Value)]
        type = (values[0].type if values else self.index_type).wide(max([lanes, *(x.type.lanes for x in values)]))
        return [x.splat(type.lanes) if isinstance(x, Value) else Value(self, type, x) for x in operands]

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        same = isinstance(a, Value) and isinstance(b, Value) and a.type == b.type
        args: Any = (a, b) if same else self.alike(a, b)
        assert args[0].type == args[1].type, f"{op} of {args[0].type} and {args[1].type}"
        return self.emit(op, BOOL.wide(args[0].type.lanes) if op in _COMPARISONS else args[0].type, args)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        args = self.alike(a, b, lanes=condition.type.lanes)
        return self.emit("select", args[0].type, (condition, *args))

    def max(self, a: Operand, b: Operand) -> Value:
        """Gives `b` if either is NaN, as processors' own instructions do. So does `min`."""
        a, b = self.alike(a, b)
        return self.select(a > b, a, b)

    def min(self, a: Operand, b: Operand) -> Value:
        a, b = self.alike(a, b)
        return self.select(a < b, a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, rounded once where the processor can."""
        x, y, z = self.alike(a, b, c)
        return self.function("fmuladd", x, y, z) if x.type.kind == "f" else x * y + z

    def function(self, name: str, *operands: Operand) -> Value:
        """A function of the C maths library, by its name there."""
        args = self.alike(*operands)
        return self.emit("function", args[0].type, args, name)

    def vector(self, lanes: Sequence[Value]) -> Value:
        return lanes[0] if len(lanes) == 1 else self.emit("vector", lanes[0].type.wide(len(lanes)), lanes)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Lanes picked from `a` followed by `b`."""
        return a.lane(picks[0]) if len(picks) == 1 else self.emit("shuffle", a.type.wide(len(picks)), (a, b), picks)

    def array(self, type: Type, count: int) -> Value:
        """A pointer to uninitialised memory that lasts as long as the call."""
        with self.at_entry():
            return self.emit("array", type.pointer, (), count)

    def variable(self, initial: Operand, type: Type | None = None) -> Value:
        """A value that can change: `load` and `store` it. It ends up in a register."""
        value = self.value(initial, type)
        with self.at_entry():
            pointer = self.emit("variable", value.type.pointer, ())
        pointer.store(value)
        return pointer

    @contextmanager
    def _inside(self, block: list[Instruction]) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def at_entry(self) -> Any:
        return self._inside(self.entry)

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`for i in k.range(...)` runs its Python body once, to build a loop's body. The step is positive."""
        index, body = Value(self, self.index_type), list[Instruction]()
        self.block.append(Instruction("for", index, tuple(map(self.value, (start, stop, step))), None, (body,)))
        with self._inside(body):
            yield index

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """A loop that only `leave` or `give` ends."""
        body: list[Instruction] = []
        self.block.append(Instruction("repeat", None, (), None, (body,)))
        with self._inside(body):
            yield

    def leave_if(self, condition: Value) -> None:
        """Ends the innermost `repeat`."""
        with self.when(condition):
            self.effect("leave")

    def give(self, result: Operand | None = None) -> None:
        self.effect("return", () if result is None else (self.value(result),))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        branch = Instruction("if", None, (condition,), None, ([], []))
        self.block.append(branch)
        with self._inside(branch.blocks[0]):
            yield

    def otherwise(self) -> Any:
        """The other side of the `when` that just ended."""
        assert self.block[-1].op == "if"
        return self._inside(self.block[-1].blocks[1])

    def cases(self, selector: Value, count: int) -> Iterator[int]:
        """A switch: the Python loop's body builds the code for each value from 0 to `count` - 1."""
        switch = Instruction("switch", None, (selector,), None, tuple([] for _ in range(count)))
        self.block.append(switch)
        for number, block in enumerate(switch.blocks):
            with self._inside(block):
                yield number
