"""Places the buffers of a plan in one arena, from their lifetimes. The offsets are right for every size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from strida.ir.dtypes import ALIGNMENT
from strida.ir.primitives import Input, Loop
from strida.ir.sizes import Size, hint, maximum, round_up
from strida.ir.tensor import Buffer
from strida.passes.schedule import Group, Step, storage_of


class Arena(NamedTuple):
    """Buffers that are never alive together share a shelf. The shelves lie end to end."""

    shelves: list[Size]  # in bytes
    shelf_of: dict[Buffer, int]


def plan_arena(steps: Sequence[Step], outputs: Collection[Buffer]) -> Arena:
    starts: dict[int, list[Buffer]] = defaultdict(list)
    ends: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, (first, last) in _lifetimes(steps).items():
        if not (buffer.constant or isinstance(buffer, Input) or buffer in outputs):
            starts[first].append(buffer)
            ends[last].append(buffer)
    sizes: list[set[Size]] = []
    room: list[int] = []
    free: list[int] = []  # the last one was freed last, and so is the likeliest to be in the cache
    shelf_of: dict[Buffer, int] = {}
    for time in sorted(starts.keys() | ends.keys()):
        for buffer in starts[time]:
            size = buffer.size * buffer.dtype.itemsize
            needed = hint(size)
            # Neither spend a large shelf on a small buffer, nor grow a shelf while another would do.
            fitting = [shelf for shelf in free if needed <= room[shelf] <= max(16 * needed, 4096)]
            smaller = [shelf for shelf in free if room[shelf] < needed]
            shelf = fitting[-1] if fitting else max(smaller, key=room.__getitem__, default=len(sizes))
            if shelf == len(sizes):
                sizes.append(set())
                room.append(0)
            else:
                free.remove(shelf)
            sizes[shelf].add(size)
            room[shelf], shelf_of[buffer] = max(room[shelf], needed), shelf
        free += [shelf_of[buffer] for buffer in ends[time]]
    return Arena([round_up(maximum(shelf), ALIGNMENT) for shelf in sizes], shelf_of)


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    """The first and last moment at which each buffer is needed."""
    spans: dict[Buffer, list[int]] = {}
    now = 0

    def touch(buffer: Buffer) -> None:
        spans.setdefault(storage_of(buffer), [now, now])[1] = now

    def walk(block: Sequence[Step]) -> None:
        nonlocal now
        for step in block:
            now += 1
            if isinstance(step, Group):
                for x in step.tensors:
                    touch(x.buffer)
            elif isinstance(loop := step.primitive, Loop):
                entry = now
                pairs = [slot for pair in loop.swaps for slot in pair]
                for slot in [*pairs, *filter(None, [loop.going]), *loop.stacks]:
                    touch(slot)
                walk(step.blocks[0])
                for span in spans.values():  # the next trip needs again whatever came from outside
                    if span[0] <= entry <= span[1]:
                        span[1] = now
                twins.extend(loop.swaps)
            else:
                touch(step.primitive.operands[0].buffer)
                for inner in step.blocks:
                    walk(inner)

    twins: list[tuple[Buffer, Buffer]] = []
    walk(steps)
    for old, new in twins:  # after an odd number of trips, each lies on the other's shelf
        spans[old] = spans[new] = [spans[old][0], max(spans[old][1], spans[new][1])]
    return spans
