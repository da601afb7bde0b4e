"""Turns functions into machine code, and loads that into the process."""

from __future__ import annotations

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm

from strida.backends.cpu.target import Target
from strida.kernel.llvm import Function, module

_BATCH = 24  # functions in one object; LLVM cannot be interrupted, but each object repeats the tiles that it calls

_lock = threading.RLock()  # LLVM's objects are not made for threads, nor for a fork in the middle of a call
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_numbers = itertools.count()
_loaded: weakref.WeakValueDictionary[tuple[Target, str], Library] = weakref.WeakValueDictionary()


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in sorted(target.features)]
    if target.is_x86:  # a virtual machine may hide what the processor's name implies
        features += [f"-{name}" for name in ("avx", "avx2", "fma", "avx512f") if name not in target.features]
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def with_callees(functions: Iterable[Function]) -> list[Function]:
    found: dict[str, Function] = {}
    for function in functions:
        found |= {each.name: each for each in (*with_callees(function.callees), function)}
    return list(found.values())


def compile_object(functions: Iterable[Function], target: Target, assembly: bool = False) -> bytes:
    """An object file that needs nothing but libc and libm."""
    bits = 8 * target.vector_bytes
    attributes = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" "no-builtins" noinline'
    with _lock, llvm.create_context() as context:
        machine = _machine(target)
        with llvm.parse_assembly(module(with_callees(functions), attributes), context) as code:
            code.triple, code.data_layout = target.triple, str(machine.target_data)
            # The templates vectorise, unroll and hoist for themselves, so a few cheap passes are enough.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(code, _pass_builder(target))
            return bytes(machine.emit_assembly(code).encode() if assembly else machine.emit_object(code))


def _pass_builder(target: Target) -> Any:
    return llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options(speed_level=1))


class Library:
    """Loaded machine code. It is unloaded when the last program that uses it goes."""

    def __init__(self, code: bytes, names: Sequence[str], target: Target) -> None:
        self.code, self.names = code, list(names)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        with _lock:
            self._tracker = builder.link(_linker(), f"strida{next(_numbers)}")
            _loaded.update({(target, name): self for name in names})

    def address(self, name: str) -> int:
        return int(self._tracker[name])


def load(
    functions: Iterable[Function], target: Target, poll: Callable[[], None] = lambda: None
) -> tuple[dict[str, Library], int]:
    """The library of each function, and how many functions were not in the process yet."""
    wanted = {function.name: function for function in functions}
    found = _already_loaded(wanted, target)
    missing = [name for name in wanted if name not in found]
    for start in range(0, len(missing), _BATCH):
        poll()
        names = missing[start : start + _BATCH]
        found |= load_object(compile_object(map(wanted.__getitem__, names), target), names, target)
    return found, len(missing)


def load_object(code: bytes, names: Sequence[str], target: Target) -> dict[str, Library]:
    with _lock:
        found = _already_loaded(names, target)
        return found if len(found) == len(names) else dict.fromkeys(names, Library(code, names, target))


def _already_loaded(names: Iterable[str], target: Target) -> dict[str, Library]:
    with _lock:
        return {name: library for name in names if (library := _loaded.get((target, name)))}
