"""How each GPU language spells what `strida.codegen.kernel.shader` prints."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from strida.codegen.kernel.ir import F16, F32, U32, Type

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip


@dataclass(eq=False)
class Memory:
    """An array that a kernel declares, and how it uses it."""

    name: str
    element: Type
    shared: int  # the number of elements, or 0 for one of the kernel's buffers
    constant: bool  # no kernel ever writes it
    written: bool = False
    atomic: bool = False  # threads may change different parts of one word, or the same word, at once
    narrowest: int = 16  # the bytes in its smallest access

    @property
    def bytes(self) -> int:
        return -(-self.shared * self.element.bits // 128) * 16


class Dialect(ABC):
    """Positions count elements. Halves are held as their bits, and only ever converted."""

    prelude: str  # the functions from_half and to_half, and whatever else a module needs once
    barrier: str
    forever: str
    reads_command = False  # its kernels take the address of their command, in place of the arguments in it

    @abstractmethod
    def header(
        self, name: str, buffers: Sequence[Memory], shared: Sequence[Memory], arguments: int, threads: int
    ) -> list[str]:
        """Opens the function, with `thread`, `group`, `argument0` and so on defined."""

    @abstractmethod
    def define(self, name: str, type: Type, expression: str) -> str: ...

    @abstractmethod
    def declare(self, name: str, type: Type, initial: str = "") -> str: ...

    @abstractmethod
    def integer(self, value: int, type: Type) -> str: ...

    @abstractmethod
    def cast(self, x: str, source: Type, target: Type) -> str: ...

    @abstractmethod
    def reinterpret(self, x: str, source: Type, target: Type) -> str:
        """Between a float and an integer of its width."""

    @abstractmethod
    def arithmetic(self, op: str, type: Type, args: Sequence[str]) -> str:
        """An operator, `neg`, `select`, or a function of the C maths library."""

    @abstractmethod
    def load(self, memory: Memory, position: str) -> str: ...

    @abstractmethod
    def store(self, memory: Memory, position: str, value: str) -> str: ...

    @abstractmethod
    def load_words(self, memory: Memory, position: str, count: int) -> list[tuple[str, int]]:
        """Expressions that read the words between them, and how many each reads."""

    @abstractmethod
    def store_words(self, memory: Memory, position: str, words: Sequence[str]) -> str: ...

    @abstractmethod
    def swap(self, name: str, memory: Memory, position: str, expected: str, new: str) -> str:
        """Defines `name` as the word that was there."""

    def literal(self, value: float, type: Type) -> str:
        if type.kind == "b":
            return "true" if value else "false"
        if type.kind != "f":
            wrapped = int(value) % (1 << type.bits)
            return self.integer(wrapped - (wrapped >> type.bits - 1 << type.bits) * (type.kind == "i"), type)
        if type == F32:
            value = struct.unpack("f", struct.pack("f", value))[0] if abs(value) < 2.0**128 else value * math.inf
        if not math.isfinite(value):
            return self.non_finite(value, type)
        return f"({float(value)!r}{'f' * (type == F32)})"

    def non_finite(self, value: float, type: Type) -> str:
        bits = Type("u", type.bits)
        pattern = int.from_bytes(struct.pack("<f" if type == F32 else "<d", value), "little")
        return self.reinterpret(self.integer(pattern, bits), bits, type)

    def operation(self, op: str, source: Type, target: Type, args: Sequence[str]) -> str:
        """`source` is the type of the last operand."""
        if op == "bitcast":
            return self.bitcast(args[0], source, target)
        if op != "cast":
            return self.arithmetic("fma" if op == "fmuladd" else op, source, args)
        if F16 in (source, target):
            return f"{'from_half' if source == F16 else 'to_half'}({args[0]})"
        return self.cast(args[0], source, target)

    def bitcast(self, x: str, source: Type, target: Type) -> str:
        source, target = (Type("u", 16) if type == F16 else type for type in (source, target))
        if source == target:
            return x
        return (self.reinterpret if "f" in (source.kind, target.kind) else self.cast)(x, source, target)

    def from_word(self, word: str, shift: str, type: Type) -> str:
        """The element that begins `shift` bits into a word."""
        return self.bitcast(word, U32, type) if type.bits == 32 else self.cast(f"({word} >> {shift})", U32, type)

    def to_word(self, x: str, shift: str, type: Type) -> str:
        bits = Type("u", type.bits)
        unsigned = self.bitcast(x, type, bits)
        return unsigned if bits == U32 else f"({self.cast(unsigned, bits, U32)} << {shift})"
