"""Exports a model as native code for a C or JavaScript program, which then needs neither Python nor LLVM."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from strida.api import load
from strida.errors import InputError
from strida.runtime.backend import NativeBackend
from strida.runtime.devices import check_precision
from strida.runtime.model import Model, session_of
from strida.tools.exporting import c_files, web_files
from strida.tools.exporting.classes import with_numbered_classes
from strida.tools.exporting.examples import example_calls
from strida.tools.exporting.package import Package
from strida.tools.exporting.targets import choose_target
from strida.tools.units import amount

_WEIGHTS = ("fastest", "small", "fp16")
_NOTABLE_GROWTH = 1.25  # of the weights, and
_NOTABLE_BYTES = 100_000


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    target: str
    cpu: str
    files: dict[str, int]  # the bytes of each, by its path
    plans: list[str]  # the calls that each covers
    notes: list[str] = field(default_factory=list)  # what might surprise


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
    weights: Literal["fastest", "small", "fp16"] | None = None,
    precision: str | None = None,
) -> Export:
    """Writes code, weights, and a C header or a JavaScript module. Each file and C symbol begins with `name`.

    `target` is a triple such as "aarch64-linux-gnu" or "wasm32", and `cpu` a name such as "neon-dot"; with neither,
    the code is for this processor. Each item of `sizes` (open sizes by name) and of `examples` (inputs by name) gets
    a plan, which covers all calls that have their sizes of 0 and 1 in the same places. Memory is set aside for
    `capacity` where a size depends on data and has no bound of its own. `weights` are stored in the "fastest" form,
    as "small" as the model has them (the default for WebAssembly and microcontrollers), or rounded to "fp16".
    `precision` is as in `strida.load`, and by default the model's.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"the name {name!r} begins C symbols, so it must be a letter and then letters, digits or _")
    if not isinstance(capacity, numbers.Integral) or capacity < 1:
        raise InputError(f"capacity must be a whole number from 1 up, not {capacity!r}")
    if weights not in (None, *_WEIGHTS):
        raise InputError(f"weights must be one of {', '.join(_WEIGHTS)}, not {weights!r}")
    check_precision(precision or "fp32")
    processor, cpu = choose_target(target, cpu)
    weights = weights or ("fastest" if processor.is_hosted else "small")
    processor = replace(processor, keeps_weights_small=weights != "fastest", halves_weights=weights == "fp16")
    model = model if isinstance(model, Model) else load(model, threads=1)
    precision = precision or _precision_of(model)
    processor = replace(processor, allows_bfloat16=precision == "bf16", allows_float16=precision == "fp16")
    model, classes = with_numbered_classes(model)
    calls = example_calls(model, sizes, examples, batched=not processor.is_microcontroller)
    package = Package(model, calls, processor, int(capacity))
    if processor.is_wasm:
        contents = web_files.files(package, name, classes)
    else:
        contents = c_files.files(package, name, cpu, classes)
    notes = _note_on_growth(package)
    if precision == "fp16" and not processor.multiplies_float16:
        notes.append(f"Strida has no fp16 arithmetic for the cpu {cpu}, so it computes in float32")
    project, ours = Path(folder, c_files.PROJECT), b"".join(contents.get(c_files.PROJECT, ()))
    if ours and project.is_file() and project.read_bytes() != ours:
        notes.append(f"{project} was left as it is; add include({name}.strida.cmake) to it")
        del contents[c_files.PROJECT]
    return Export(processor.triple, cpu, _write(Path(folder), contents), package.coverage, notes)


def _precision_of(model: Model) -> str:
    backend = session_of(model).compiled.backend
    return backend.precision if isinstance(backend, NativeBackend) and not backend.gpus else "fp32"


def _note_on_growth(package: Package) -> list[str]:
    before, after = package.source_bytes, package.weights.size
    if after < max(_NOTABLE_GROWTH * before, before + _NOTABLE_BYTES):
        return []
    remedy = "" if package.target.keeps_weights_small else ', for speed; weights="small" or "fp16" would save space'
    return [f"the weights have grown from {amount(before)} to {amount(after)}{remedy}"]


def _write(folder: Path, contents: Mapping[str, Sequence[bytes | memoryview]]) -> dict[str, int]:
    files = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file_name, pieces in contents.items():
            with (folder / file_name).open("wb") as file:
                files[file.name] = sum(map(file.write, pieces))
    except OSError as error:
        raise InputError(f"cannot write to {os.fspath(folder)!r}: {error.strerror}") from error
    return files
