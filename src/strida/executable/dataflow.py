"""Works out, for profiles, which of a program's steps feed which, and how much memory is in use at each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from strida.codegen.call import Call
from strida.executable.steps import StepInfo
from strida.ir.sizes import Size
from strida.ir.tensor import Buffer
from strida.passes.schedule import Group, storage_of


class Accesses(NamedTuple):
    """The memory that one step touches."""

    reads: Sequence[Buffer]
    write: Buffer


def describe(calls: Mapping[Group, Call], devices: Sequence[str]) -> list[StepInfo]:
    steps, accesses = [], []
    for group, (source, *_) in calls.items():
        shape, device = group.anchor.shape if group.anchor else group.write.shape, devices[group.device]
        costs = group.flops, group.bytes_moved
        steps.append(StepInfo(source.name, shape, tuple(group.origins), *costs, source.text, device=device))
        *reads, write = (storage_of(x.buffer) for x in group.tensors)
        accesses.append(Accesses(reads, write))
    return with_dataflow(steps, accesses)


def with_dataflow(steps: Sequence[StepInfo], accesses: Sequence[Accesses]) -> list[StepInfo]:
    """Fills in `feeders` and `live_bytes`. A result lives until its last reader, or to the end if it has none."""
    last_read = {buffer: number for number, (reads, _) in enumerate(accesses) for buffer in reads}
    writers: dict[Buffer, list[int]] = defaultdict(list)  # several steps may each write a part
    live: Size = 0
    described = []
    for number, (step, (reads, write)) in enumerate(zip(steps, accesses, strict=True)):
        produced = [buffer for buffer in dict.fromkeys(reads) if buffer in writers]
        feeders = sorted({writer for buffer in produced for writer in writers[buffer]})
        if write not in writers:
            live += write.size * write.dtype.itemsize
        writers[write].append(number)
        described.append(step._replace(feeders=tuple(feeders), live_bytes=live))
        for buffer in produced:
            if last_read[buffer] == number:
                live -= buffer.size * buffer.dtype.itemsize
    return described
