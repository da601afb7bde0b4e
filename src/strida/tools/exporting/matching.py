"""Generates the test of whether a plan fits a call, and the arithmetic on that call's sizes."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from strida.codegen.kernel.ir import BOOL, F64, I64, Builder, Type, Value
from strida.executable.interpreter import floor_divide
from strida.ir.guards import Guard
from strida.ir.sizes import Atom, Size, Sym
from strida.runtime.plan import Pattern
from strida.tools.exporting.package import Status
from strida.tools.exporting.threads import fail_if, is_null

_LARGEST = 2.0**52  # no memory is this large, and many such terms still add up within 64 bits


class Field(enum.IntEnum):
    """The words of the header's tensor struct."""

    DATA = 0
    BYTES = enum.auto()
    RANK = enum.auto()
    SHAPE = enum.auto()


class Matcher:
    """`Plan.match` and `evaluate` as generated code. The function under construction returns on a mismatch."""

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.symbols: dict[str, Value] = {}
        self.atoms: dict[Atom, Value] = {}
        self.overflowed = k.variable(0, BOOL)

    def require(self, condition: Value) -> None:
        fail_if(~condition, Status.ERROR_SIZES)

    def shape(self, pattern: Pattern, tensor: Value) -> None:
        self.require((tensor + Field.RANK).load().eq(len(pattern.shape)))
        for axis, size in enumerate(pattern.shape):
            actual = (tensor + Field.SHAPE + axis).load()
            self._bind(size, actual)
            if isinstance(size, Sym):
                self.require(actual >= 2)

    def elements(self, pattern: Pattern, address: Value) -> None:
        """Checks the content of an input that the plan read by value. Its shape has matched already."""
        element = Type("i" if pattern.dtype.kind == "i" else "u", 8 * pattern.dtype.itemsize)
        data = address.cast(element.pointer)
        fail_if(is_null(data), Status.ERROR_ARGUMENT)
        for place, expected in enumerate(pattern.elements or ()):
            self._bind(expected, (data + place).load().cast(I64))

    def guard(self, guard: Guard) -> None:
        value = self.evaluate(guard.size)
        if guard.relation == ">=":
            self.require(value >= 0)
        else:
            self.require(value.eq(0) if guard.relation == "==" else value.ne(0))

    def evaluate(self, size: Size) -> Value:
        """Reuses earlier results, so it must not be called inside a branch."""
        if isinstance(size, int):
            return self.k.value(size)
        terms = [self._multiply([self.k.value(n), *map(self._atom, atoms)]) for atoms, n in size.terms.items()]
        return sum(terms[1:], terms[0])

    def product(self, sizes: Sequence[Size]) -> Value:
        return self._multiply([self.k.value(1), *map(self.evaluate, sizes)])

    def _bind(self, expected: Size, actual: Value) -> None:
        known = self.symbols.setdefault(str(expected), actual) if isinstance(expected, Sym) else expected
        if known is not actual:
            self.require(actual.eq(known))

    def _multiply(self, factors: Sequence[Value]) -> Value:
        """Notes a product that could wrap around, which would make too little memory look like enough."""
        result, *others = factors
        for other in others:
            magnitude = self.k.function("fabs", result.cast(F64) * other.cast(F64))
            self.overflowed.store(self.overflowed.load() | (magnitude > _LARGEST))
            result = result * other
        return result

    def _atom(self, atom: Atom) -> Value:
        if not atom.args:
            return self.symbols[atom.text]
        if atom not in self.atoms:
            result, *others = map(self.evaluate, atom.args)
            for other in others:
                result = floor_divide(result, other) if atom.kind == "floor" else self.k.max(result, other)
            self.atoms[atom] = result
        return self.atoms[atom]
