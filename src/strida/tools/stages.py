"""Shows a model at each stage of compiling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from strida.errors import InputError
from strida.executable.disassembler import disassemble
from strida.ir.printer import Printer, graph_text
from strida.ir.tensor import Buffer, Tensor
from strida.ir.verifier import verify
from strida.passes.printer import steps_text
from strida.passes.schedule import Step
from strida.runtime.backend import NativeBackend
from strida.runtime.compiled import Compiled, EntryPoint
from strida.runtime.model import Model, session_of
from strida.runtime.program import NativeProgram
from strida.runtime.run import Run
from strida.runtime.session import Session
from strida.tools.samples import make_inputs


class _Recorder:
    """Passes change buffers in place, so each stage is printed at once."""

    def __init__(self) -> None:
        self.printer = Printer()
        self.texts: dict[str, list[str]] = {}  # one for each plan, and for each device in it

    def rewritten(self, name: str, roots: Sequence[Tensor]) -> None:
        verify(roots, name)
        self.texts.setdefault(name, []).append(self.printer.primitives(roots))

    def fused(self, steps: Sequence[Step], missed: Mapping[Buffer, str]) -> None:
        self.texts.setdefault("fused", []).append(steps_text(steps, missed, self.printer))


def stages_of(model: Model, names: Sequence[str], inputs: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Compiles the model afresh for one call, and verifies the primitives after every pass."""
    session, recorder = session_of(model), _Recorder()
    backend, graph = session.compiled.backend, session.compiled.graph
    texts = {"graph": [graph_text(graph)]}
    if isinstance(backend, NativeBackend) and set(names) != {"graph"}:
        fresh = Compiled(graph, backend, EntryPoint(), session.compiled.placement)
        before, backend.listener = backend.listener, recorder
        try:
            Session(fresh, session.memory_limit).run(
                make_inputs(model, inputs), Run(session.token, session.memory_limit)
            )
        finally:
            backend.listener = before
        programs = [program for program in fresh.programs() if isinstance(program, NativeProgram)]
        listings = [disassemble(program.executable, len(program.conditions.expected())) for program in programs]
        texts |= recorder.texts | {"executable": listings}
    if unknown := [name for name in names if name not in texts]:
        raise InputError(f"there is no stage {unknown[0]!r}; this model has {', '.join(texts)}")
    return {name: "\n\n".join(texts[name]) for name in names}
