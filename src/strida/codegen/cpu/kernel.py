"""What every CPU kernel has in common: its arguments, its scratch memory, and its split into tasks.

A kernel is `void f(int64 *arguments, int64 first_task, int64 end_task, char *scratch)`. Sizes and strides are
arguments rather than constants, so that one kernel serves many layers and every length.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from strida import tuning
from strida.codegen.call import Argument, BadIndex, Call, Report
from strida.codegen.cpu.lookup import look_up
from strida.codegen.cpu.target import Target
from strida.codegen.kernel import maths
from strida.codegen.kernel.elementwise import cast, stored_type
from strida.codegen.kernel.ir import BF16, F32, I32, I64, U8, U16, Index, Type, Value
from strida.codegen.kernel.llvm import emit
from strida.codegen.plan_kernel import PlanKernel
from strida.codegen.point import fold_lanes
from strida.ir.dtypes import ALIGNMENT, FLOAT32, DType
from strida.ir.sizes import Size, product, round_up
from strida.ir.tensor import Tensor


def first_element(x: Tensor) -> Tensor:
    return x.view([])


class Kernel(PlanKernel):
    def __init__(self, target: Target) -> None:
        super().__init__([I64.pointer, I64, I64, U8.pointer])
        self.target = target
        self.arguments: list[Argument] = []
        self.task_count: Size = 1
        self.most_parts: Size = tuning.CPU_PARTS_PER_THREAD
        self.scratch_bytes: Size = 0
        self.extra_work: Size = 0  # that its operations and operands do not show

    def call(self, kind: str) -> Call:
        costs = self.most_parts, self.scratch_bytes, self.extra_work
        return Call(emit(self, kind), self.arguments, self.task_count, *costs)

    def argument(self, argument: Argument, type: Type = I64) -> Value:
        self.arguments.append(argument)
        with self.at_entry():
            return (self.parameters[0] + (len(self.arguments) - 1)).cast(type.pointer).load(fixed=True)

    def size(self, size: Size) -> Index:
        """0 and 1 are compiled in, as they make for much simpler code."""
        return size if isinstance(size, int) and size in (0, 1) else self.argument(size)

    def address(self, x: Tensor) -> Value:
        return self.argument(first_element(x), stored_type(x.dtype).pointer)

    def number(self, value: float, type: Type) -> Value:
        """A number that is likely to differ from layer to layer is an argument too."""
        if value in (0, 0.5, 1, -1, 2, 3, 6) or (type.kind != "f" and type.bits != 8):
            return self.value(value, type)
        if type.kind != "f":  # a zero point
            with self.at_entry():
                return self.argument(int(value)).cast(type)
        (bits,) = struct.unpack("<q", struct.pack("<f4x" if type == F32 else "<d", value))
        with self.at_entry():
            return self.argument(bits).cast(I32 if type == F32 else I64).bitcast(type)

    def apply(self, op: str, args: Sequence[Value]) -> Value:
        x = args[0]
        if op == "round" and x.type.wide(1) == F32 and not self.target.has_rounding:
            return maths.nearest_even(x)
        if op not in ("sin", "cos") or x.type.wide(1) != F32:
            return super().apply(op, args)
        result = self.variable(maths.sine(x, 0.5 if op == "cos" else 0))
        huge = self.function("fabs", x) > maths.WIDEST_ANGLE
        with self.when(fold_lanes("max", huge)):  # libm takes one lane at a time
            result.store(self.select(huge, self.function(op, x), result.load()))
        return result.load()

    def convert(self, x: Value, source: DType, target: DType) -> Value:
        rounds = self.target.allows_bfloat16 and "avx512bf16" in self.target.features  # it flushes subnormals to 0
        if rounds and (source, target.name) == (FLOAT32, "bfloat16"):
            return x.cast(BF16).bitcast(U16)
        return cast(x, source, target, self.target.converts_float16)

    def fail(self, origin: str, index: Value, size: Value) -> None:
        report = self.argument(Report(), I64.pointer)
        with self.when(report.load().eq(0)):  # later failures may only follow from the first
            for word, value in enumerate((self.argument(BadIndex(origin)), index, size)):
                (report + word).store(value)

    def gather(self, place: Value, distances: Value) -> Value:
        assert place.type.element
        if distances.type.bits == 8:
            return look_up(self.target, place, distances)
        return self.emit("gather", place.type.element.wide(distances.type.lanes), (place, distances))

    def scratch(self, type: Type, count: Size) -> Value:
        """Uninitialised memory of this thread's own."""
        start = self.scratch_bytes
        self.scratch_bytes = start + round_up(count * (type.bits // 8), ALIGNMENT)
        with self.at_entry():
            return (self.parameters[3] + self.size(start)).cast(type.pointer)

    def tasks(self, *sizes: Size) -> Iterator[tuple[list[Index], Value, Value]]:
        """Declares a grid of independent tasks, and loops over this call's share of it.

        Each round gives the indices along all axes but the last, and a start and stop along the last.
        """
        self.task_count = product(sizes)
        _, first, end, _ = self.parameters
        if all(size == 1 for size in sizes[:-1]):
            yield [0] * (len(sizes) - 1), first, end
            return
        task, length = self.variable(first), self.size(sizes[-1])
        with self.repeat():
            self.leave_if(task.load() >= end)
            *outer, start = self.unravel(task.load(), sizes)
            stop = self.min(length, end - task.load() + start)
            task.store(task.load() + stop - start)
            yield outer, self.value(start), stop

    def vectors(self, start: Index, stop: Index, length: Size, widths: Sequence[int]) -> Iterator[tuple[Index, int]]:
        """Covers part of an axis of `length` elements with (index, width) pieces, the widest first.

        `start` is a multiple of the first width, and so is `stop` unless it is the axis's end. No piece reaches
        past that end, so there are no padding lanes.
        """
        *whole, last = self.widths(length, widths)
        for width in whole:
            end = stop - (stop - start) % width
            for index in self.range(start, end, width):
                yield index, width
            start = end
        for index in self.range(start, stop, last):
            yield index, last

    @staticmethod
    def widths(length: Size, preferred: Sequence[int]) -> list[int]:
        """The widths that `vectors` uses. A fixed length ends in one odd vector, an open one in single elements."""
        if not isinstance(length, int):
            return list(dict.fromkeys([*preferred, 1]))
        widths = []
        for width in preferred:
            if length >= width:
                widths.append(width)
                length %= width
        return [*widths, length] if length else widths
