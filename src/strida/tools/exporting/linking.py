"""Constant tables, globals and symbol names, which code that runs in this process never needs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from strida.codegen.cpu import jit
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, I64, U8, Builder, Type, Value
from strida.codegen.kernel.llvm import Function


def table(k: Builder, words: Sequence[int], type: Type = I64) -> Value:
    """A pointer to constant words."""
    word = f"i{type.bits}"
    content = f"[{len(words)} x {word}] [{', '.join(f'{word} {int(x)}' for x in words)}]"
    name = f"table_{hashlib.sha256(content.encode()).hexdigest()[:20]}"
    return _pointer_to(k, name, type, f"@{name} = private constant {content}, align 8\n")


def global_variable(k: Builder, name: str) -> Value:
    """A pointer to an int32 that begins as 0."""
    return _pointer_to(k, name, I32, f"@{name} = internal global i32 0\n")


def address_of(k: Builder, function: Function) -> Value:
    return _pointer_to(k, function.name, U8, "", function)


def _pointer_to(k: Builder, symbol: str, type: Type, definition: str, *callees: Function) -> Value:
    """Wrapped in a function that gives its address, a symbol travels with its users as any callee does."""
    name = f"at_{symbol}"
    text = f"define ptr @{name}() #0 {{\n  ret ptr @{symbol}\n}}\n{definition}"
    return k.emit("call", type.pointer, (), Function(name, text, frozenset(), callees, f"ptr @{name}()"))


def public_bytes(name: str, content: bytes, alignment: int) -> Function:
    """Constant data under that name, in a form that `link` takes."""
    escaped = "\\" + content.hex("\\")
    text = f'@{name} = constant [{len(content)} x i8] c"{escaped}", align {alignment}\n'
    return Function(name, text, frozenset(), (), "")


def with_attributes(function: Function, attributes: str) -> Function:
    return replace(function, text=function.text.replace(") #0 {", f") #0 {attributes} {{", 1))


def link(public: Mapping[str, Function], target: Target) -> bytes:
    """An object file that shows only the given names, so that two models' kernels never clash."""
    callees = jit.with_callees(callee for function in public.values() for callee in function.callees)
    hidden = [replace(f, text=f.text.replace("define ", "define internal ", 1), callees=()) for f in callees]
    shown = [replace(f, name=name, text=f.text.replace(f.name, name, 1), callees=()) for name, f in public.items()]
    return jit.compile_object([*hidden, *shown], target)
