"""Divides a plan's primitives among devices, in stages that run one after another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from strida.ir.primitives import After, Input, Measure, Write, in_order, scopes_of
from strida.ir.tensor import Buffer, Scope, Tensor, placed


@dataclass(eq=False)
class Stage:
    device: int
    number: int = 0
    roots: dict[object, Tensor] = field(default_factory=dict)  # by a buffer that is read later, or a root's number
    imports: dict[Buffer, Input] = field(default_factory=dict)  # what stands for each buffer of an earlier stage


def divide(roots: Sequence[Tensor], device_of: Callable[[Sequence[Buffer]], int]) -> list[Stage]:
    """Each unit joins the earliest stage on its device that comes after all that it reads, and after every Measure."""
    roots = [x if _is_computed(x.buffer) else x.copy() for x in roots]
    stages: list[Stage] = []
    stage_of: dict[Buffer, Stage] = {}
    measured = 0  # the stage of the latest Measure

    def place(device: int, earliest: int) -> Stage:
        if (stage := next((each for each in stages[earliest:] if each.device == device), None)) is None:
            stages.append(stage := Stage(device, len(stages)))
        return stage

    for members in _units(roots):
        sources = (stage_of.get(x.buffer) for buffer in members for x in buffer.operands)
        stage = place(device_of(members), max([measured, *(source.number for source in sources if source)]))
        stage_of |= dict.fromkeys(members, stage)
        for buffer in members:
            buffer.operands = tuple(_seen_from(stage, x, stage_of) for x in buffer.operands)
            measured = stage.number if isinstance(buffer, Measure) else measured
    for number, x in enumerate(roots):
        home = stage_of.get(x.buffer)
        if not isinstance(x.buffer, Measure) and (home is None or not x.region.is_whole(x.buffer.size)):
            home = place(home.device if home else device_of([x.buffer]), max(measured, home.number if home else 0))
        assert home is not None
        home.roots[number] = _seen_from(home, x, stage_of)
    for buffer in (buffer for stage in stages for buffer in stage.imports):
        stage_of[buffer].roots[buffer] = buffer.tensor
    return stages


def _is_computed(buffer: Buffer) -> bool:
    return bool(buffer.operands) and not buffer.constant


def _units(roots: Sequence[Tensor]) -> list[list[Buffer]]:
    """The computed buffers in order, with those together that belong to one branch or loop at the top level."""
    order = list(filter(_is_computed, in_order(x.buffer for x in roots)))
    owners: dict[Scope | Buffer | None, Buffer] = {}
    for buffer in reversed(order):  # a control comes after all that it holds
        if scopes := scopes_of(buffer):
            held = [x.buffer for x in buffer.operands if isinstance(x.buffer, Write | Measure)]
            owners |= dict.fromkeys([*scopes, *held], owners.get(buffer.scope, buffer))
    units: dict[Buffer, list[Buffer]] = defaultdict(list)
    for buffer in order:
        last = buffer.operands[-1].buffer
        own = last if isinstance(buffer, After | Measure) and scopes_of(last) else buffer
        units[owners.get(buffer.scope) or owners.get(buffer, own)].append(buffer)
    return [units[buffer] for buffer in order if buffer in units]


def _seen_from(stage: Stage, x: Tensor, stage_of: Mapping[Buffer, Stage]) -> Tensor:
    """`x`, or a view of the copy through which its buffer reaches this stage."""
    buffer = x.buffer
    if stage_of.get(buffer, stage) is stage:
        return x
    with placed(scope=None):
        return Tensor(stage.imports.setdefault(buffer, Input(buffer.dtype, buffer.shape, (), "")), x.region)
