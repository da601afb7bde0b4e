"""Exports a model as native code for a C program, which then needs neither Python nor LLVM."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strida.api import load
from strida.errors import InputError
from strida.runtime.backend import NativeBackend
from strida.runtime.model import Model, session_of
from strida.tools.exporting import glue, sources
from strida.tools.exporting.classes import with_numbered_classes
from strida.tools.exporting.examples import example_calls
from strida.tools.exporting.package import Package
from strida.tools.exporting.targets import choose_target


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    target: str
    cpu: str
    files: dict[str, int]  # the bytes of each, by its path
    plans: list[str]  # the calls that each covers


def export(
    model: Model | str | os.PathLike[str] | bytes,
    folder: str | os.PathLike[str],
    *,
    target: str | None = None,
    cpu: str | None = None,
    name: str = "model",
    sizes: Sequence[Mapping[str, int]] = (),
    examples: Sequence[Mapping[str, Any]] = (),
    capacity: int = 1024,
) -> Export:
    """Writes NAME.o, NAME.h, NAME.weights and NAME_example.c. Every C symbol begins with `name`.

    `target` is a triple such as "aarch64-linux-gnu", and `cpu` a name such as "neon-dot"; with neither, the code is
    for this processor. Each item of `sizes` (open sizes by name) and of `examples` (inputs by name) gets a plan,
    which covers all calls that have their sizes of 0 and 1 in the same places. Memory is set aside for
    `capacity` where a size depends on data and has no bound of its own.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"the name {name!r} begins C symbols, so it must be a letter and then letters, digits or _")
    if not isinstance(capacity, numbers.Integral) or capacity < 1:
        raise InputError(f"capacity must be a whole number from 1 up, not {capacity!r}")
    processor, cpu = choose_target(target, cpu)
    model = model if isinstance(model, Model) else load(model, threads=1)
    if isinstance(backend := session_of(model).compiled.backend, NativeBackend) and not backend.gpus:
        features = processor.features - {"amx-bf16"}  # a program would first have to ask the system for it
        processor = replace(processor, features=features, allows_bfloat16=backend.cpu.target.allows_bfloat16)
    model, classes = with_numbered_classes(model)
    package = Package(model, example_calls(model, sizes, examples), processor, int(capacity))
    contents: dict[str, Sequence[bytes | memoryview]] = {
        f"{name}.o": [glue.object_file(package, name)],
        f"{name}.h": [sources.header(package, name, cpu, classes).encode()],
        f"{name}.weights": package.weights.pieces,
        f"{name}_example.c": [sources.example(package, name).encode()],
    }
    files = {}
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for file_name, pieces in contents.items():
            with Path(folder, file_name).open("wb") as file:
                files[file.name] = sum(map(file.write, pieces))
    except OSError as error:
        raise InputError(f"cannot write to {os.fspath(folder)!r}: {error.strerror}") from error
    return Export(processor.triple, cpu, files, package.coverage)
