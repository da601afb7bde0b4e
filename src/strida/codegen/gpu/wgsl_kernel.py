"""WGSL lets a compiler reorder arithmetic and assume that nothing is NaN or infinite. Results must not depend on that.

A compiler can only rewrite what it sees through. So each of a model's operations gets operands that are opaque: their
bits have passed through an integer operation with an argument that is always 0. And NaN is told by its bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from strida.codegen.gpu.kernel import Kernel
from strida.codegen.gpu.target import Target
from strida.codegen.kernel import elementwise, shader_maths
from strida.codegen.kernel.ir import F32, I32, Operand, Type, Value
from strida.ir.dtypes import FLOAT32, DType, is_half

_MOVES = ("splat", "lane", "vector", "shuffle")
_CANCELLING = ("add", "sub", "div")  # x + -x, x - x and x / x


class WgslKernel(Kernel):
    def __init__(self, target: Target) -> None:
        self._opaque_values: set[Value] = set()
        super().__init__(target)

    def emit(self, op: str, type: Type, args: Sequence[Value], detail: Any = None) -> Value:
        """What comes from a tensor is opaque as it is."""
        result = super().emit(op, type, args, detail)
        if (op == "load" and detail) or (op in _MOVES and self._opaque_values.issuperset(args)):
            self._opaque_values.add(result)
        return result

    def _opaque(self, x: Value) -> Value:
        """The same value, of whose origin the compiler knows nothing. So it is rounded here, as the model says."""
        if x.type.wide(1) == F32 and x not in self._opaque_values:
            self._opaque_values.add(x := (x.bitcast(I32) + self.argument(0)).bitcast(F32))
        return x

    def _distinct(self, x: Value) -> Value:
        """The same value, which the compiler cannot match with any opaque one, not even with `x`."""
        return (x.bitcast(I32) ^ self.argument(0) >> 1).bitcast(F32)  # an opaque 0 is the argument itself

    def number(self, value: float, type: Type) -> Value:
        """A known zero would swallow the NaN of a product, or lose its sign. Other numbers help, as exponents do."""
        number = super().number(value, type)
        return self._opaque(number) if value == 0 else number

    def apply(self, op: str, args: Sequence[Value]) -> Value:
        if args[0].type.wide(1) != F32 or op == "copy":
            return super().apply(op, args)
        if op in _CANCELLING:
            args = self._opaque(args[0]), self._distinct(args[1])
        else:
            args = [x if x.literal is not None else self._opaque(x) for x in args]
        if op in shader_maths.FUNCTIONS:
            return shader_maths.FUNCTIONS[op](*args)
        result = super().apply(op, args)
        return self._opaque(result) if op in (*_CANCELLING, "mul") else result

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        """The compiler's own comparison counts only between numbers: it may invert one, or make a maximum of it."""
        result = super().binary(op, a, b)
        if result.type.kind != "b":
            return result
        floats = [x for x in dict.fromkeys((a, b)) if isinstance(x, Value) and x.type.kind == "f"]
        if not (tests := [self._is_nan(x) for x in floats if x.literal is None or x.literal != x.literal]):
            return result
        unordered = functools.reduce(operator.or_, tests)
        if op == "ne":
            return unordered if a is b else result | unordered
        return result & ~unordered

    def _is_nan(self, x: Value) -> Value:
        """The bound is hidden, or a compiler could recognise the test and drop it."""
        return (x.bitcast(I32) & 0x7FFFFFFF) > (self.argument(0) | 0x7F800000)

    def function(self, name: str, *operands: Operand) -> Value:
        if name == "copysign":
            return shader_maths.copysign(*self.alike(*operands))
        return super().function(name, *operands)

    def convert(self, x: Value, source: DType, target: DType) -> Value:
        """How WGSL's own conversion to float16 rounds and overflows is left open."""
        if is_half(source):
            x, source = super().convert(x, source, FLOAT32), FLOAT32
        result = elementwise.cast(x, source, target, native_float16=False)
        # A compiler would skip the rounding of a large integer, and take a product with a boolean for a choice.
        return result if source == FLOAT32 else self._opaque(result)
