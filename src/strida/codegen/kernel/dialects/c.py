"""What CUDA and OpenCL C share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from strida.codegen.kernel.dialects import OPERATORS, Dialect, Memory
from strida.codegen.kernel.ir import U32, Type

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}


class CDialect(Dialect):
    forever = "for (;;)"
    float_suffix = ""  # of the maths functions for float32

    @abstractmethod
    def space(self, memory: Memory) -> str:
        """What a pointer into it is qualified with."""

    @abstractmethod
    def vector(self, words: Sequence[str]) -> str: ...

    def type(self, type: Type) -> str:
        if type.kind == "f":
            return {16: "ushort", 32: "float", 64: "double"}[type.bits]
        if type.kind == "b":
            return "bool"
        return "u" * (type.kind == "u") + _INTEGERS[type.bits] + str(type.lanes) * (type.lanes > 1)

    def parameters(self, buffers: Sequence[Memory], arguments: int, restrict: str) -> str:
        # Only weights may be promised to hold still: on CUDA, a kernel starts while the one before it still writes.
        pointers = [
            f"{self.space(x)}{'const ' * x.constant}{self.type(x.element)}* {restrict * x.constant}{x.name}"
            for x in buffers
        ]
        return ", ".join(pointers + [f"int argument{number}" for number in range(arguments)])

    def define(self, name: str, type: Type, expression: str) -> str:
        return self.declare(name, type, expression)

    def declare(self, name: str, type: Type, initial: str = "") -> str:
        return f"{self.type(type)} {name}{f' = {initial}' if initial else ''};"

    def integer(self, value: int, type: Type) -> str:
        if type.kind == "i" and value == -(1 << type.bits - 1):  # its magnitude has no literal
            return f"({self.integer(value + 1, type)} - 1)"
        text = f"{value}{'u' * (type.kind == 'u' and type.bits >= 32)}{'l' * (type.bits == 64)}"
        return f"({text})" if value < 0 else text

    def cast(self, x: str, source: Type, target: Type) -> str:
        return f"({self.type(target)}){x}"

    def arithmetic(self, op: str, type: Type, args: Sequence[str]) -> str:
        if op == "select":
            return "{} ? {} : {}".format(*args)
        if op == "neg":
            return f"-{args[0]}"
        if op in OPERATORS and (op, type.kind) != ("rem", "f"):
            return f" {OPERATORS[op]} ".join(args)
        return f"{'fmod' if op == 'rem' else op}{self.float_suffix * (type.bits == 32)}({', '.join(args)})"

    def load(self, memory: Memory, position: str) -> str:
        return f"{memory.name}[{position}]"

    def store(self, memory: Memory, position: str, value: str) -> str:
        return f"{memory.name}[{position}] = {value};"

    def words(self, memory: Memory, position: str, count: int) -> str:
        """A pointer to them."""
        qualifiers = self.space(memory) + "const " * memory.constant
        return f"({qualifiers}{self.type(U32.wide(count))}*)({memory.name} + {position})"

    def load_words(self, memory: Memory, position: str, count: int) -> list[tuple[str, int]]:
        return [("*" + self.words(memory, position, count), count)]

    def store_words(self, memory: Memory, position: str, words: Sequence[str]) -> str:
        return f"*{self.words(memory, position, len(words))} = {words[0] if len(words) == 1 else self.vector(words)};"
