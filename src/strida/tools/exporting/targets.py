"""From the triple and the processor that a user names to a Target."""

from __future__ import annotations

import re

from strida.codegen.cpu.target import PRESETS, Target, native_target
from strida.errors import InputError, UnsupportedError

_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_USUAL_CPU = {"x86_64": "avx2", "aarch64": "neon"}
_NATIVE = "native"


def choose_target(triple: str | None, cpu: str | None) -> tuple[Target, str]:
    """Also gives the name of the processor, which may have been left to a default."""
    host = native_target()
    if cpu not in (None, _NATIVE, *PRESETS):
        raise InputError(f"there is no cpu {cpu!r}; choose from {', '.join([_NATIVE, *PRESETS])}")
    if triple is None:
        cpu = cpu or _NATIVE
        foreign = cpu in PRESETS and PRESETS[cpu][0] != _architecture(host.triple)
        triple = PRESETS[cpu][0] if foreign else host.triple
    architecture = _architecture(triple)
    triple, cpu = _complete(triple), cpu or _USUAL_CPU[architecture]
    usable = [name for name, preset in PRESETS.items() if preset[0] == architecture]
    usable += [_NATIVE] * (architecture == _architecture(host.triple))
    if cpu not in usable:
        raise InputError(f"the cpu {cpu!r} does not suit {triple}; choose from {', '.join(usable)}")
    if cpu == _NATIVE:
        return Target(triple, host.cpu, host.features, host.cache_bytes), cpu
    return Target(triple, *PRESETS[cpu][1:]), cpu


def _architecture(triple: str) -> str:
    first = triple.partition("-")[0]
    if (architecture := _ALIASES.get(first, first)) not in _USUAL_CPU:
        raise UnsupportedError(f"cannot export for {triple!r}; a target begins with {' or '.join(_USUAL_CPU)}")
    return architecture


def _complete(triple: str) -> str:
    """LLVM reads a triple by position, and the names of compilers leave out the vendor."""
    rest = triple.partition("-")[2] or "linux-gnu"
    rest = f"unknown-{rest}" if rest.startswith("linux") else rest
    if not re.fullmatch(r"\w+-(linux(-(gnu|musl|android\d*))?|(darwin|macosx?|ios)[\d.]*)", rest, re.ASCII):
        raise UnsupportedError(f"cannot export for {triple!r}; the system must be Linux, Android or one of Apple's")
    return f"{_architecture(triple)}-{rest}"
