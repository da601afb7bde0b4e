"""The steps that fusion produces, as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from strida.ir.printer import Printer, formula_text
from strida.ir.tensor import Buffer
from strida.passes.schedule import Checkpoint, Commit, Control, Group, Step, storage_of


def steps_text(steps: Sequence[Step], missed: Mapping[Buffer, str], printer: Printer) -> str:
    lines = list(_lines(steps, printer, ""))
    if missed:
        lines += ["", "Missed fusions:"]
        lines += [f"{printer.name(buffer)} of {buffer.origin}: {why}" for buffer, why in reversed(list(missed.items()))]
    return "\n".join(lines)


def _lines(steps: Sequence[Step], printer: Printer, indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Group):
            yield indent + _kernel(step, printer)
        elif isinstance(step, Checkpoint):
            yield f"{indent}if the run fails from here on: {_kernel(step.undo, printer)}"
        elif isinstance(step, Commit):
            yield f"{indent}from here on, the run cannot be stopped"
        elif isinstance(step, Control):
            yield indent + printer.call(step.primitive)
            for number, block in enumerate(step.blocks):
                yield from [f"{indent}else"] * number
                yield from _lines(block, printer, indent + "  ")
        else:
            yield f"{indent}{printer.name(step.target)} = {printer.name(step.source)}, copied to device {step.device}"


def _kernel(group: Group, printer: Printer) -> str:
    parts = []
    if anchor := group.anchor:  # its other attributes are a device's business, and show in the kernel's source
        parts = [f"anchor = {type(anchor).__name__}({', '.join(map(printer.tensor, anchor.operands))})"]
    formula = formula_text(group.formula.terms, list(map(printer.tensor, group.formula.reads))) or "anchor"
    *named, value = formula.split("; ")
    text = "; ".join([*parts, *named, f"{printer.tensor(group.write)} = {value}"])
    if (storage := storage_of(group.write.buffer)) is not group.write.buffer:
        text += f", in place of {printer.name(storage)}"
    return text + "".join(f", if {size} >= 0" for size in group.conditions) + f"  # {', '.join(group.origins)}"
