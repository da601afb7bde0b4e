"""From primitives to kernels, for any mix of devices: place, rewrite, fuse, alias, generate and plan memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from strida.codegen.call import Call, Source
from strida.codegen.placement import Stage, divide
from strida.ir.lowered import Lowered
from strida.ir.primitives import Update
from strida.ir.sizes import Size, varies_in_run
from strida.ir.tensor import IOTA, Buffer, Tensor, attributes
from strida.passes.aliasing import update_in_place
from strida.passes.fusion import fuse
from strida.passes.memory import Slot, plan_memory
from strida.passes.rewrite import scalar_of
from strida.passes.schedule import Anchor, Checkpoint, Control, Group, Step, Transfer, groups_in, storage_of, walk

Rewrite: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


class Pipeline(ABC):
    """What the driver asks of each kind of device. It needs only a description, so the device may be absent."""

    most_buffers: int  # that one formula may load from

    def can_compute(self, buffer: Buffer) -> bool:
        """Whether it can, exactly as the model says. What it cannot is placed on the CPU."""
        return True

    @abstractmethod
    def rewrites(self) -> Mapping[str, Rewrite]:
        """In order, by name. One of them chooses the templates."""

    @abstractmethod
    def generate(self, group: Group) -> Call: ...

    @abstractmethod
    def address(self, x: Tensor) -> Tensor:
        """The argument through which a kernel reaches `x`."""


class Listener(Protocol):
    """Sees each stage of compiling."""

    def rewritten(self, name: str, roots: Sequence[Tensor]) -> None:
        """After each pass over the primitives of one device."""

    def fused(self, steps: Sequence[Step], missed: Mapping[Buffer, str]) -> None: ...


@dataclass
class Code:
    steps: list[Step] = field(default_factory=list)
    # For each output, its buffer and device. New state that took the old one's place is that Input.
    results: list[tuple[Buffer, int]] = field(default_factory=list)
    calls: dict[Group, Call] = field(default_factory=dict)
    slots: dict[Buffer, Slot] = field(default_factory=dict)

    def constants(self, device: int) -> list[Buffer]:
        read = [x for group, call in self.calls.items() if group.device == device for x in call.arguments]
        read += [x for s in walk(self.steps) if isinstance(s, Control) and s.device == device for x in s.scalars]
        buffers = dict.fromkeys(x.buffer for x in read if isinstance(x, Tensor))
        return [buffer for buffer in buffers if buffer.constant and buffer is not IOTA]


def generate(
    lowered: Lowered,
    pipelines: Sequence[Pipeline],
    home: int = 0,
    pins: Mapping[str, int] | None = None,
    listener: Listener | None = None,
    poll: Callable[[], None] = lambda: None,
    generated: Callable[[Source], None] = lambda source: None,
) -> Code:
    """`pipelines` begins with the CPU's. A node runs on the device that `pins` gives for its label, else at `home`.

    `generated` gets each kernel as soon as it is written, so that it can be compiled meanwhile.
    """

    def rewritten(name: str, roots: Sequence[Tensor]) -> None:
        poll()
        if listener:
            listener.rewritten(name, roots)

    def device_of(members: Sequence[Buffer]) -> int:
        wanted = next((pins[buffer.origin] for buffer in members if pins and buffer.origin in pins), home)
        return wanted if all(map(pipelines[wanted].can_compute, members)) else 0

    outputs = [x for _, x in lowered.outputs]
    unchanged = {n: old for n, old in lowered.state.items() if outputs[n] == old.tensor}
    computed = [n for n, x in enumerate(outputs) if n not in unchanged]
    roots = [*lowered.measures, *(outputs[n] for n in computed)]
    rewritten("lowered", roots)
    stages = divide(roots, device_of) if len(pipelines) > 1 else [Stage(0, roots=dict(enumerate(roots)))]
    code, made, missed = Code(), dict[object, tuple[Buffer, int]](), dict[Buffer, str]()
    for stage in stages:
        pipeline, results = pipelines[stage.device], list(stage.roots.values())
        for name, rewrite in pipeline.rewrites().items():
            rewritten(name, results := rewrite(results))
        fused = fuse(results, stage.device, pipeline.most_buffers)
        code.steps += [Transfer(*made[source], copy, stage.device) for source, copy in stage.imports.items()]
        code.steps += fused.steps
        made |= {key: (buffer, stage.device) for key, buffer in zip(stage.roots, fused.results, strict=True)}
        missed |= fused.missed
    found = {n: made[key] for key, n in enumerate(computed, len(lowered.measures))}
    state = {found[n][0]: old for n, old in lowered.state.items() if n in found}
    update_in_place(code.steps, [buffer for buffer, _ in found.values()], state, lowered.rolls_back)
    found |= {n: (old, home) for n, old in unchanged.items()}
    code.results = [(storage_of(found[n][0]), found[n][1]) for n in range(len(outputs))]
    _add_conditions(code.steps)
    if listener:
        listener.fused(code.steps, missed)
    _generate_kernels(code, pipelines, generated)
    pairs = zip(code.results, outputs, strict=True)
    measured = {buffer: device for (buffer, device), x in pairs if any(map(varies_in_run, (buffer.size, *x.shape)))}
    code.slots = plan_memory(code.steps, {*lowered.inputs, *(x for x, _ in code.results)} - set(measured), measured)
    return code


def _add_conditions(block: list[Step]) -> None:
    """Skips each kernel that turns out to have nothing to do, and branches between an anchor's alternatives."""
    steps: list[Step] = []
    for step in block:
        for inner in step.blocks if isinstance(step, Control) else ():
            _add_conditions(inner)
        if isinstance(step, Group | Checkpoint):
            group = step if isinstance(step, Group) else step.undo
            count = group.anchor.target.shape if isinstance(group.anchor, Update) else group.write.unbroadcast().shape
            group.conditions = tuple(size - 1 for size in count if varies_in_run(size))
        if isinstance(step, Group) and isinstance(step.anchor, Anchor):
            for margin, anchor in step.anchor.alternatives():
                steps.append(replace(step, anchor=anchor, conditions=(*step.conditions, margin)))
                step.conditions += (-margin - 1,)
        steps.append(step)
    block[:] = steps


def _generate_kernels(code: Code, pipelines: Sequence[Pipeline], generated: Callable[[Source], None]) -> None:
    """Repeated layers differ only in where their tensors lie, so only the first of each kind is generated."""
    firsts: dict[object, tuple[Call, list[Tensor]]] = {}
    for group in groups_in(code.steps):
        pipeline, tensors = pipelines[group.device], group.tensors
        addresses = list(map(pipeline.address, tensors))
        if (key := _structure(group, tensors, addresses)) not in firsts:
            firsts[key] = pipeline.generate(group), addresses
        call, old = firsts[key]
        moved = dict(zip(old, addresses, strict=True))
        code.calls[group] = call._replace(arguments=[moved[x] if isinstance(x, Tensor) else x for x in call.arguments])
        generated(call.source)


def _structure(group: Group, tensors: Sequence[Tensor], addresses: Sequence[Tensor]) -> object:
    """All that a template can see of a group."""
    first_use = {address: place for place, address in reversed(list(enumerate(addresses)))}

    def view(x: Tensor, address: Tensor) -> object:
        offset: Size = x.region.offset if x.buffer is IOTA else x.region.offset - address.region.offset
        number = None if x.rank else repr(scalar_of(x))
        return (
            x.dtype,
            x.shape,
            x.region.strides,
            offset,
            x.buffer.constant,
            x.buffer is IOTA,
            number,
            first_use[address],
        )

    anchor = group.anchor and attributes(group.anchor)
    return group.device, anchor, repr(group.formula.terms), group.inner, tuple(map(view, tensors, addresses))
