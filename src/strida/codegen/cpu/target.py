"""What the templates know about a processor. Every vector width and tile shape follows from this."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm

from strida.errors import DeviceError
from strida.lazy import lazy

# The instruction that sums integer products into each lane: two of int16, or four of bytes with unsigned or signed
# activations. Other processors than x86 spell pmaddwd out.
IntegerDot = Literal["pmaddwd", "vpdpbusd", "sdot"]


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    cache_bytes: int = 512 << 10  # the second-level cache of one core
    allows_bfloat16: bool = False  # the user accepts products of rounded operands
    allows_int8: bool = False  # and of quantised weights with activations that are rounded to 8 bits in blocks

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @lazy
    def vector_bytes(self) -> int:
        return 64 if {"avx512bw", "avx512vl"} <= self.features else 32 if "avx2" in self.features else 16

    @property
    def lanes(self) -> int:
        """Of float32 or int32."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.is_arm else 16

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.is_arm

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.is_arm

    @property
    def multiplies_bfloat16(self) -> bool:
        """Intel's processors have the instruction too, but there it is slower than float32, and AMX far faster."""
        return self.allows_bfloat16 and "avx512bf16" in self.features and self.cpu.startswith("znver")

    @property
    def has_matrix_unit(self) -> bool:
        return self.allows_bfloat16 and "amx-bf16" in self.features

    @property
    def integer_dot(self) -> IntegerDot:
        if ("avx512vnni" if self.vector_bytes == 64 else "avxvnni") in self.features:
            return "vpdpbusd"
        # AVX2's own byte product, vpmaddubsw, saturates on weights that use their full range.
        return "sdot" if "dotprod" in self.features else "pmaddwd"


_AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "f16c", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_X86, _ARM = "x86_64", "aarch64"
# name: (architecture, LLVM's name for the processor, features)
PRESETS: dict[str, tuple[str, str, frozenset[str]]] = {
    "x86-64": (_X86, "x86-64", frozenset()),
    "avx2": (_X86, "x86-64-v3", _AVX2),
    "avx512": (_X86, "x86-64-v4", _AVX512),
    "avx512-vnni": (_X86, "x86-64-v4", _AVX512 | {"avx512vnni"}),
    "neon": (_ARM, "generic", frozenset({"neon"})),
    "neon-dot": (_ARM, "generic", frozenset({"neon", "dotprod"})),
}


@functools.cache
def _host() -> Target:
    triple = llvm.get_process_triple()
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if triple.startswith("arm64-apple"):  # LLVM reports no features there
        features |= {"neon", "dotprod"}
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    cache = int(size.read_text().strip().removesuffix("K")) << 10 if size.exists() else Target.cache_bytes
    return Target(triple, llvm.get_host_cpu_name(), frozenset(features), cache)


@functools.cache
def may_use_matrix_unit() -> bool:
    """Linux makes a process ask first, with arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18)))


def native_target() -> Target:
    """This processor, or the lesser one that STRIDA_CPU names."""
    host, name = _host(), os.environ.get("STRIDA_CPU")
    if not name:
        return host
    architecture = _ARM if host.is_arm else host.triple.split("-")[0]
    usable = [key for key, (kind, _, needs) in PRESETS.items() if kind == architecture and needs <= host.features]
    if name not in usable:
        raise DeviceError(f"STRIDA_CPU is {name!r}, but this processor can run only {', '.join(usable)}")
    return Target(host.triple, *PRESETS[name][1:], host.cache_bytes)
