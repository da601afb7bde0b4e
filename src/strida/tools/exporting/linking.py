"""Constant tables and symbol names, which code that runs in this process never needs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from strida.codegen.cpu import jit
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I64, Builder, Value
from strida.codegen.kernel.llvm import Function


def table(k: Builder, words: Sequence[int | Function]) -> Value:
    """A pointer to constant words. A function stands for its address."""
    items = (f"i64 ptrtoint (ptr @{x.name} to i64)" if isinstance(x, Function) else f"i64 {int(x)}" for x in words)
    content = f"[{len(words)} x i64] [{', '.join(items)}]"
    name = f"table_{hashlib.sha256(content.encode()).hexdigest()[:20]}"
    # Wrapped in a function that gives its address, a table travels with its users as any callee does.
    text = f"define ptr @{name}() #0 {{\n  ret ptr @{name}.words\n}}\n@{name}.words = private constant {content}\n"
    callees = tuple(x for x in words if isinstance(x, Function))
    return k.emit("call", I64.pointer, (), Function(name, text, frozenset(), callees, f"ptr @{name}()"))


def link(public: Mapping[str, Function], target: Target) -> bytes:
    """An object file that shows only the given names, so that two models' kernels never clash."""
    callees = jit.with_callees(callee for function in public.values() for callee in function.callees)
    hidden = [replace(f, text=f.text.replace("define ", "define internal ", 1), callees=()) for f in callees]
    shown = [replace(f, name=name, text=f.text.replace(f.name, name, 1), callees=()) for name, f in public.items()]
    return jit.compile_object([*hidden, *shown], target)
