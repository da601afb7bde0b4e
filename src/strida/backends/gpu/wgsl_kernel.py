"""WGSL lets a compiler reorder arithmetic and assume that nothing is NaN. Results must not depend on that."""

from __future__ import annotations

from collections.abc import Sequence

from strida.backends.gpu.kernel import Kernel
from strida.ir.dtypes import FLOAT32, DType, is_half
from strida.kernel import elementwise, shader_maths
from strida.kernel.ir import F32, I32, Operand, Value


class WgslKernel(Kernel):
    def apply(self, op: str, args: Sequence[Value]) -> Value:
        if args[0].type.wide(1) != F32:
            return super().apply(op, args)
        if op in shader_maths.FUNCTIONS:
            return shader_maths.FUNCTIONS[op](*args)
        result = super().apply(op, args)
        if op == "div":
            result = self._mended_quotient(self._opaque(result), *args)
        return self._opaque(result) if op in ("add", "sub", "mul", "div") else result

    def _opaque(self, x: Value) -> Value:
        """The same value, of whose origin the compiler knows nothing. So it is rounded here, as the model says."""
        return (x.bitcast(I32) ^ self.argument(0)).bitcast(F32)

    def _mended_quotient(self, rough: Value, a: Value, b: Value) -> Value:
        """A quotient may be off by a few bits, which would move a quantised value across a step."""
        mended = rough + self._opaque(self._opaque(self.fma(-rough, b, a)) / b)
        return self.select(shader_maths.is_finite(mended) & rough.ne(0), mended, rough)

    def max(self, a: Operand, b: Operand) -> Value:
        return self._keeping_nan(super().max(a, b), b)

    def min(self, a: Operand, b: Operand) -> Value:
        return self._keeping_nan(super().min(a, b), b)

    def _keeping_nan(self, picked: Value, b: Operand) -> Value:
        if isinstance(b, Value) and b.type.kind == "f" and b.literal is None:
            return self.select(b.ne(b), b, picked)
        return picked

    def function(self, name: str, *operands: Operand) -> Value:
        if name == "copysign":
            return shader_maths.copysign(*self.alike(*operands))
        return super().function(name, *operands)

    def convert(self, x: Value, source: DType, target: DType) -> Value:
        """How WGSL's own conversion to float16 rounds and overflows is left open."""
        if is_half(source):
            x, source = super().convert(x, source, FLOAT32), FLOAT32
        return elementwise.cast(x, source, target, native_float16=False)
