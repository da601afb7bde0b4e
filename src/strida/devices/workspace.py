"""The device memory that a run works in, and the launches that were recorded against it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from strida.devices.device import Block, Device, Dispatch

_MOST_SCRIPTS = 32  # sets of sizes


@dataclass
class Script:
    """What is kept of the runs at one set of sizes, in one workspace."""

    recordings: dict[tuple[Dispatch, ...], Callable[[], None]] = field(default_factory=dict)
    whole: list[Callable[[], None]] | None = None  # all of a run, if its path does not depend on data
    flops: int = 0


class Workspace:
    """The memory of one run at a time. All of a model's plans use the same blocks, which grow as they need to."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.blocks: list[Block] = []
        self.status = device.take(4)
        self.status_is_clear = False
        self.scripts: weakref.WeakKeyDictionary[object, Script] = weakref.WeakKeyDictionary()

    def script(self, binding: object, sizes: Sequence[int]) -> Script:
        if script := self.scripts.get(binding):
            return script
        for number, size in enumerate(sizes):
            if number == len(self.blocks):
                self.blocks.append(self.device.take(size))
            elif self.blocks[number].size < size:  # with room to spare, as it is likely to grow again
                self.scripts.clear()
                self.blocks[number] = self.device.take(max(size, min(size + size // 4, self.device.largest_block)))
        if len(self.scripts) >= _MOST_SCRIPTS:
            self.scripts.clear()
        return self.scripts.setdefault(binding, Script())
