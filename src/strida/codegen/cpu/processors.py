"""The processors that have names, and this one."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from strida import system
from strida.codegen.cpu.target import Target
from strida.errors import DeviceError


class Preset(NamedTuple):
    architecture: str  # as a triple begins
    cpu: str
    features: frozenset[str] = frozenset()
    cache_bytes: int = Target.cache_bytes


_AVX2 = frozenset({"sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}
_NEON = frozenset({"neon"})
_WASM = frozenset({"simd128"})
PRESETS = {
    "x86-64": Preset("x86_64", "x86-64"),
    "avx2": Preset("x86_64", "x86-64-v3", _AVX2),
    "avx512": Preset("x86_64", "x86-64-v4", _AVX512),
    "avx512-vnni": Preset("x86_64", "x86-64-v4", _AVX512 | {"avx512vnni"}),
    "neon": Preset("aarch64", "generic", _NEON),
    "neon-dot": Preset("aarch64", "generic", _NEON | {"dotprod"}),
    "neon-fp16": Preset("aarch64", "generic", _NEON | {"dotprod", "fullfp16"}),
    "neon-i8mm": Preset("aarch64", "generic", _NEON | {"dotprod", "fullfp16", "i8mm"}),
    "armv7": Preset("armv7a", "generic", _NEON | {"vfp4"}, 256 << 10),
    "cortex-m3": Preset("thumbv7m", "cortex-m3"),
    "cortex-m4": Preset("thumbv7em", "cortex-m4", frozenset({"dsp"})),
    "simd128": Preset("wasm32", "generic", _WASM),
    "relaxed-simd": Preset("wasm32", "generic", _WASM | {"relaxed-simd"}),
}


@functools.cache
def _host() -> Target:
    """A virtual machine or a system may hide what the core's name implies, so that name only tunes."""
    triple = llvm.get_process_triple()
    if triple.startswith("x86_64"):
        level, features = "x86-64", frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    else:
        level, features = "generic", _NEON | system.arm_features()
    return Target(triple, level, features, system.cache_bytes() or Target.cache_bytes, llvm.get_host_cpu_name())


def native_target() -> Target:
    """This processor, or the lesser one that STRIDA_CPU names."""
    host, name = _host(), os.environ.get("STRIDA_CPU")
    if not name:
        return host
    architecture = "aarch64" if host.is_arm else host.triple.split("-")[0]
    usable = [key for key, x in PRESETS.items() if x.architecture == architecture and x.features <= host.features]
    if name not in usable:
        raise DeviceError(f"STRIDA_CPU is {name!r}, but this processor can run only {', '.join(usable)}")
    return Target(host.triple, PRESETS[name].cpu, PRESETS[name].features, host.cache_bytes)
