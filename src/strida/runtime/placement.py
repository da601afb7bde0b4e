"""Divides a plan among devices. Pinned nodes go where they are told, and what a GPU cannot compute to the CPU.

Each stretch on one device is a program of its own. Tensors pass between them through the host's memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strida.executable.run import Backend, Launch, PartialBackend, Program, Run, SharingBackend, StepInfo
from strida.ir.graph import Node
from strida.ir.primitives import After, Branch, Input, Loop, Write, in_order
from strida.ir.tensor import Buffer, Scope, Tensor, placed


@dataclass(eq=False)
class Stage:
    device: str
    number: int
    inputs: dict[Buffer, Input] = field(default_factory=dict)  # by the buffer that each stands for
    outputs: dict[object, Tensor] = field(default_factory=dict)  # by a buffer that is read later, or a result's number


class PlacedBackend:
    def __init__(self, home: str, backends: Mapping[str, Backend], pins: Mapping[str, str]) -> None:
        """`backends` holds the home device, the CPU and every device in `pins`, whose keys are nodes or operators."""
        self.home, self.backends, self.pins = home, backends, pins

    def compile(self, inputs: Sequence[Input], outputs: Sequence[Tensor], run: Run) -> Program:
        stages = self._divide(inputs, outputs)
        programs = [
            self.backends[s.device].compile(list(s.inputs.values()), list(s.outputs.values()), run) for s in stages
        ]
        shares = [isinstance(self.backends[stage.device], SharingBackend) for stage in stages]
        return PlacedProgram(inputs, len(outputs), stages, programs, shares)

    def _pin(self, origin: str) -> str | None:
        op, name = Node.parts_of_label(origin)
        return self.pins.get(name) or self.pins.get(op)

    def _device(self, members: Sequence[Buffer]) -> str:
        wanted = next(filter(None, (self._pin(buffer.origin) for buffer in members)), self.home)
        backend = self.backends[wanted]
        return wanted if not isinstance(backend, PartialBackend) or all(map(backend.can_compute, members)) else "cpu"

    def _divide(self, inputs: Sequence[Input], outputs: Sequence[Tensor]) -> list[Stage]:
        """Each unit joins the earliest stage on its device that comes after all that it reads."""
        outputs = [x if _is_computed(x.buffer) else x.copy() for x in outputs]
        stages: list[Stage] = []
        stage_of: dict[Buffer, Stage] = {}

        def place(device: str, earliest: int) -> Stage:
            if (stage := next((each for each in stages[earliest:] if each.device == device), None)) is None:
                stages.append(stage := Stage(device, len(stages)))
            return stage

        for members in _units(outputs):
            sources = (stage_of.get(x.buffer) for buffer in members for x in buffer.operands)
            stage = place(self._device(members), max((source.number for source in sources if source), default=0))
            stage_of |= dict.fromkeys(members, stage)
            for buffer in members:
                buffer.operands = tuple(_seen_from(stage, x, stage_of) for x in buffer.operands)
        for number, x in enumerate(outputs):
            (stage_of.get(x.buffer) or place(self._device([x.buffer]), 0)).outputs[number] = x
        return stages


def _is_computed(buffer: Buffer) -> bool:
    return bool(buffer.operands) and not buffer.constant


def _units(outputs: Sequence[Tensor]) -> list[list[Buffer]]:
    """The computed buffers in order, with those together that belong to one branch or loop at the top level."""
    order = list(filter(_is_computed, in_order(x.buffer for x in outputs)))
    owners: dict[Scope | Buffer | None, Buffer] = {}
    for buffer in reversed(order):  # a control comes after all that it holds
        if isinstance(buffer, Branch | Loop):
            scopes = buffer.scopes if isinstance(buffer, Branch) else (buffer.body,)
            writes = [x.buffer for x in buffer.operands if isinstance(x.buffer, Write)]
            owners |= dict.fromkeys([*scopes, *writes], owners.get(buffer.scope, buffer))
    units: dict[Buffer, list[Buffer]] = defaultdict(list)
    for buffer in order:
        own = buffer.operands[0].buffer if isinstance(buffer, After) else buffer
        units[owners.get(buffer.scope) or owners.get(buffer, own)].append(buffer)
    return [units[buffer] for buffer in order if buffer in units]


def _seen_from(stage: Stage, x: Tensor, stage_of: Mapping[Buffer, Stage]) -> Tensor:
    """`x`, or a view of the input through which its buffer reaches this stage."""
    buffer = x.buffer
    if isinstance(buffer, Input):
        stage.inputs[buffer] = buffer
    elif stage_of.get(buffer, stage) is not stage:
        stage_of[buffer].outputs[buffer] = buffer.tensor
        with placed(scope=None):
            return Tensor(stage.inputs.setdefault(buffer, Input(buffer.dtype, buffer.shape, (), "")), x.region)
    return x


class PlacedProgram:
    def __init__(
        self,
        inputs: Sequence[Input],
        results: int,
        stages: Sequence[Stage],
        programs: Sequence[Program],
        shares: Sequence[bool],
    ) -> None:
        self.inputs, self.results, self.stages, self.programs, self.shares = inputs, results, stages, programs, shares

    @property
    def steps(self) -> list[StepInfo]:
        """They are all in `programs`."""
        return []

    def bind(self, values: Mapping[str, int]) -> Launch:
        launches = [program.bind(values) for program in self.programs]

        def launch(arrays: Sequence[Any], run: Run) -> list[Any]:
            known: dict[object, Any] = dict(zip(self.inputs, arrays, strict=True))
            for stage, shares, each in zip(self.stages, self.shares, launches, strict=True):
                given = [known[buffer] if shares else np.asarray(known[buffer]) for buffer in stage.inputs]
                known.update(zip(stage.outputs, each(given, run), strict=True))
            return [known[number] for number in range(self.results)]

        return launch
