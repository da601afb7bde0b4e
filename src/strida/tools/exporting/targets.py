"""From the triple and the processor that a user names to a Target."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from strida.codegen.cpu.processors import PRESETS, native_target
from strida.codegen.cpu.target import Target
from strida.errors import InputError, UnsupportedError
from strida.tools.exporting.processor_check import CHECKED


class _Architecture(NamedTuple):
    usual_cpu: str
    usual_system: str
    systems: str  # a pattern for the rest of a triple, with its vendor
    in_words: str


_LINUX, _APPLE = r"\w+-linux(-(gnu|musl|android\d*))?", r"\w+-(darwin|macosx?|ios)[\d.]*"
_ARCHITECTURES = {
    "x86_64": _Architecture(
        "avx2",
        "linux-gnu",
        rf"{_LINUX}|{_APPLE}|\w+-windows(-(msvc|gnu))?",
        "Linux, Android, Windows or one of Apple's",
    ),
    "aarch64": _Architecture("neon", "linux-gnu", f"{_LINUX}|{_APPLE}", "Linux, Android or one of Apple's"),
    "armv7a": _Architecture(
        "armv7",
        "linux-gnueabihf",
        r"\w+-linux-((gnu|musl)eabihf|androideabi\d*)",
        "linux-gnueabihf or linux-androideabi",
    ),
    "thumbv7m": _Architecture("cortex-m3", "none-eabi", r"\w+-none-eabi", "none-eabi"),
    "thumbv7em": _Architecture("cortex-m4", "none-eabihf", r"\w+-none-eabi(hf)?", "none-eabi or none-eabihf"),
    "wasm32": _Architecture("relaxed-simd", "unknown-unknown", "unknown-unknown", "left out"),
}
_ALIASES = {"amd64": "x86_64", "arm64": "aarch64", "arm": "armv7a", "armv7": "armv7a", "armv7l": "armv7a"}
_NATIVE = "native"


def choose_target(triple: str | None, cpu: str | None) -> tuple[Target, str]:
    """Also gives the name of the processor, which may have been left to a default."""
    host = native_target()
    if cpu not in (None, _NATIVE, *PRESETS):
        raise InputError(f"there is no cpu {cpu!r}; choose from {', '.join([_NATIVE, *PRESETS])}")
    if triple is None:
        cpu = cpu or _NATIVE
        foreign = cpu in PRESETS and PRESETS[cpu].architecture != _architecture(host.triple)
        triple = PRESETS[cpu].architecture if foreign else host.triple
    architecture = _architecture(triple)
    triple, cpu = _complete(triple), cpu or _ARCHITECTURES[architecture].usual_cpu
    usable = [name for name, preset in PRESETS.items() if preset.architecture == architecture]
    usable += [_NATIVE] * (architecture == _architecture(host.triple))
    if cpu not in usable:
        raise InputError(f"the cpu {cpu!r} does not suit {triple}; choose from {', '.join(usable)}")
    if cpu == _NATIVE:  # AMX is among what this leaves out, as a program would first have to ask the system for it
        return replace(host, triple=triple, features=host.features & CHECKED), cpu
    return Target(triple, *PRESETS[cpu][1:]), cpu


def _architecture(triple: str) -> str:
    first = triple.partition("-")[0]
    if (architecture := _ALIASES.get(first, first)) not in _ARCHITECTURES or triple.startswith("arm-none"):
        raise UnsupportedError(f"cannot export for {triple!r}; a target begins with one of {', '.join(_ARCHITECTURES)}")
    return architecture


def _complete(triple: str) -> str:
    """LLVM reads a triple by position, and the names of compilers leave out the vendor."""
    architecture = _ARCHITECTURES[_architecture(triple)]
    rest = (triple.partition("-")[2] or architecture.usual_system).replace("mingw32", "windows-gnu")
    rest = f"unknown-{rest}" if rest.startswith(("linux", "windows", "none")) else rest
    if not re.fullmatch(architecture.systems, rest, re.ASCII):
        raise UnsupportedError(f"cannot export for {triple!r}; the system must be {architecture.in_words}")
    return f"{_architecture(triple)}-{rest}"
