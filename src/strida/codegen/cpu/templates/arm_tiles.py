"""The register tiles for AArch64's extensions whose sums do not lie one to a lane of 32 bits.

They take the arguments of `strida.codegen.cpu.templates.tile`'s, and leave their sums in the same way.
"""

from __future__ import annotations

import functools

from strida import tuning
from strida.codegen.kernel.ir import F16, F32, I8, I32, I64, U8, Builder, Type, Value
from strida.codegen.kernel.llvm import Function, emit

# (rows, vectors of sums) that fill the 32 registers, with the weights of one step and a word of the left operand.
SHAPES = {"smmla": [(10, 1), (10, 2), (8, 3)], "float16": [(10, 2), (10, 4), (8, 6)]}


def _builder(operand: Type, result: Type) -> Builder:
    return Builder([operand.pointer.pointer, operand.pointer, result.pointer, I64, I64, I64, U8.pointer, I64])


def _pinned(x: Value) -> Value:
    return x.builder.emit("pin", x.type, (x,), "w")


@functools.lru_cache(maxsize=64)
def smmla(rows: int, columns: int, height: int) -> Function:
    """One instruction multiplies two rows of eight bytes by two such columns, into a 2 x 2 block of sums."""
    k = _builder(I64, I32)
    table, panel, result, depth, taps, *_ = k.parameters
    tops, lefts = range(0, height, 2), range(0, columns, 2)
    sums = {(top, left): k.variable(0, I32.wide(4)) for top in tops for left in lefts}
    for tap in k.range(0, taps):
        starts = [(table + tap * rows + min(row, height - 1)).load() for row in range(height + height % 2)]
        for step in k.range(0, depth):
            weights = [(panel + (tap * depth + step) * columns + left).load(2).bitcast(I8) for left in lefts]
            for top in tops:
                pair = k.vector([(start + step).load() for start in starts[top : top + 2]]).bitcast(I8)
                for left, right in zip(lefts, weights, strict=True):
                    operands = sums[top, left].load(), pair, right
                    total = k.emit("call", I32.wide(4), operands, "llvm.aarch64.neon.smmla.v4i32.v16i8")
                    sums[top, left].store(_pinned(total))
    for row in range(height):
        picks = [2 * (row % 2) + lane for lane in (0, 1, 4, 5)]
        for left in range(0, columns, 4):
            first, second = (sums[row - row % 2, left + offset].load() for offset in (0, 2))
            (result + (row * columns + left)).store(k.shuffle(first, second, picks))
    return emit(k, "tile")


@functools.lru_cache(maxsize=64)
def float16(rows: int, columns: int, height: int) -> Function:
    """Sums stay in 16 bits only for a short run of steps, and are then added to the result in 32."""
    k, lanes = _builder(F16, F32), 8
    table, panel, result, depth, taps, *_ = k.parameters
    lefts, pending = range(0, columns, lanes), k.variable(0)
    sums = {(row, left): k.variable(0, F16.wide(lanes)) for row in range(height) for left in lefts}
    for row, left in sums:
        (result + (row * columns + left)).store(k.value(0, F32.wide(lanes)))
    for tap in k.range(0, taps):
        starts = [(table + tap * rows + row).load() for row in range(height)]
        for first in k.range(0, depth, tuning.TILE_FLOAT16_STEPS):
            end = k.min(first + tuning.TILE_FLOAT16_STEPS, depth)
            for step in k.range(first, end):
                weights = [(panel + (tap * depth + step) * columns + left).load(lanes) for left in lefts]
                for row, start in enumerate(starts):
                    word = (start + step).load().splat(lanes)
                    for left, right in zip(lefts, weights, strict=True):
                        sums[row, left].store(_pinned(k.fma(word, right, sums[row, left].load())))
            pending.store(pending.load() + end - first)
            with k.when((pending.load() >= tuning.TILE_FLOAT16_STEPS) | (end.eq(depth) & (tap + 1).eq(taps))):
                pending.store(0)
                for (row, left), total in sums.items():
                    place = result + (row * columns + left)
                    place.store(place.load(lanes) + total.load().cast(F32))
                    total.store(0)
    return emit(k, "tile")


FUNCTIONS = {"smmla": smmla, "float16": float16}
