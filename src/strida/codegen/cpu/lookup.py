"""Looks up a vector of bytes in a table of 256, with the instructions that shuffle bytes within registers."""

from __future__ import annotations

from strida import tuning
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I8, Value


def lookup_steps(target: Target) -> int | None:
    """What a lookup costs, in elementwise operations; None where there are no shuffles for it."""
    if _permutes_bytes(target):
        return tuning.CPU_VPERMI2B_STEPS
    return tuning.CPU_PSHUFB_STEPS if "avx2" in target.features else None


def _permutes_bytes(target: Target) -> bool:
    return target.vector_bytes == 64 and "avx512vbmi" in target.features


def look_up(target: Target, table: Value, codes: Value) -> Value:
    k, count = codes.builder, codes.type.lanes
    lanes = 64 if _permutes_bytes(target) else 16
    pieces = [
        _look_up_vector(table, k.shuffle(codes, codes, [min(first + lane, count - 1) for lane in range(lanes)]))
        for first in range(0, count, lanes)
    ]
    while len(pieces) > 1:
        pairs = zip(pieces[::2], [*pieces[1::2], pieces[-1]], strict=False)
        pieces = [k.shuffle(a, b, range(2 * a.type.lanes)) for a, b in pairs]
    return k.shuffle(pieces[0], pieces[0], range(count))


def _look_up_vector(table: Value, codes: Value) -> Value:
    """The low bits pick from every part of the table, and then each higher bit halves the candidates."""
    k, lanes = codes.builder, codes.type.lanes
    parts = [(table + first).load(lanes, fixed=True) for first in range(0, 256, lanes)]
    type = parts[0].type
    if lanes == 64:
        name, pairs = "llvm.x86.avx512.vpermi2var.qi.512", zip(parts[::2], parts[1::2], strict=True)
        found = [k.emit("call", type, (low, codes, high), name) for low, high in pairs]
    else:
        found = [k.emit("call", type, (part, codes & 15), "llvm.x86.ssse3.pshuf.b.128") for part in parts]
    while len(found) > 1:
        is_set = (codes << len(found).bit_length() - 2).cast(I8) < 0
        found = [k.select(is_set, high, low) for low, high in zip(found[::2], found[1::2], strict=True)]
    return found[0]
