"""Gives each buffer of a plan a slot of working memory, from their lifetimes. The slots are right for every size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from strida import tuning
from strida.ir.primitives import Loop
from strida.ir.sizes import Size, expected, varies_in_run
from strida.ir.tensor import Buffer, Iota
from strida.passes.schedule import Checkpoint, Control, Group, Step, Transfer, storage_of


@dataclass(eq=False)
class Slot:
    """Buffers that are never alive together share one. It is as large as the largest."""

    device: int
    is_dynamic: bool  # its sizes are known only during the run, which lets it grow
    sizes: set[Size] = field(default_factory=set)  # in bytes
    room: int = 0  # that it is expected to need


def plan_memory(steps: Sequence[Step], outside: Collection[Buffer], kept: Mapping[Buffer, int]) -> dict[Buffer, Slot]:
    """The caller supplies the memory of the buffers `outside`, and reads those `kept` on a device after the run.

    Those are in dynamic slots, as is every buffer whose size is measured.
    """
    starts: dict[int, list[Buffer]] = defaultdict(list)
    ends: dict[int, list[Buffer]] = defaultdict(list)
    lifetimes = _Lifetimes(steps, kept)
    for buffer, (first, last) in lifetimes.spans.items():
        if not (buffer.constant or isinstance(buffer, Iota) or buffer in outside):
            starts[first].append(buffer)
            ends[last].append(buffer)
    free: dict[tuple[int, bool], list[Slot]] = defaultdict(list)  # the last was freed last, so it may be in the cache
    slot_of: dict[Buffer, Slot] = {}
    for time in sorted(starts.keys() | ends.keys()):
        for buffer in starts[time]:
            size = buffer.size * buffer.dtype.itemsize
            kind = lifetimes.devices[buffer], varies_in_run(size) or buffer in kept
            slot_of[buffer] = slot = _take(free[kind], expected(size)) or Slot(*kind)
            slot.sizes.add(size)
            slot.room = max(slot.room, expected(size))
        for slot in map(slot_of.__getitem__, ends[time]):
            free[slot.device, slot.is_dynamic].append(slot)
    return slot_of


def _take(free: list[Slot], needed: int) -> Slot | None:
    """Neither spends a large slot on a small buffer, nor grows a slot while another would do."""
    fitting = [slot for slot in free if needed <= slot.room <= max(tuning.MOST_SLOT_WASTE * needed, 4096)]
    smaller = [slot for slot in free if slot.room < needed]
    slot = fitting[-1] if fitting else max(smaller, key=lambda slot: slot.room, default=None)
    if slot:
        free.remove(slot)
    return slot


class _Lifetimes:
    """The first and last moment at which each buffer is needed, and its device."""

    def __init__(self, steps: Sequence[Step], kept: Mapping[Buffer, int]) -> None:
        self.now = 0
        self.spans: dict[Buffer, list[int]] = {}
        self.devices: dict[Buffer, int] = {}
        self.twins: list[tuple[Buffer, Buffer]] = []
        self.walk(steps)
        self.walk([step.undo for step in steps if isinstance(step, Checkpoint)])
        for buffer, device in kept.items():
            self.touch(device, buffer)
        for old, new in self.twins:  # after an odd number of trips, each lies in the other's slot
            self.spans[old] = self.spans[new] = [self.spans[old][0], max(self.spans[old][1], self.spans[new][1])]

    def touch(self, device: int, *buffers: Buffer) -> None:
        for buffer in map(storage_of, buffers):
            self.spans.setdefault(buffer, [self.now, self.now])[1] = self.now
            self.devices[buffer] = device

    def walk(self, block: Sequence[Step]) -> None:
        for step in block:
            self.now += 1
            if isinstance(step, Group):
                self.touch(step.device, *(x.buffer for x in step.tensors))
            elif isinstance(step, Transfer):
                self.touch(step.source_device, step.source)
                self.touch(step.device, step.target)
            elif isinstance(step, Control):
                self.control(step)

    def control(self, step: Control) -> None:
        entry, loop = self.now, step.primitive
        self.touch(step.device, *(x.buffer for x in step.scalars))
        if isinstance(loop, Loop):
            self.touch(step.device, *(variable for pair in loop.swaps for variable in pair), *loop.filled)
            self.twins += loop.swaps
        for block in step.blocks:
            self.walk(block)
        for span in self.spans.values() if isinstance(loop, Loop) else ():
            if span[0] <= entry <= span[1]:  # the next trip needs again whatever came from outside
                span[1] = self.now
