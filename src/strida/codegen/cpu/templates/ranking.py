"""The kernels that take elements in the order of their values, from a heap: sort and non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from strida import tuning
from strida.codegen.call import IN_ORDER
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.templates.sequential import each_row
from strida.codegen.kernel.ir import F32, I32, I64, U32, Index, Value
from strida.codegen.point import fold_lanes
from strida.ir import guards
from strida.ir.primitives import Sort, Suppress
from strida.ir.tensor import Tensor
from strida.passes.schedule import Group

_INDEX_MASK = 2**32 - 1


class Heap(NamedTuple):
    """int64 entries, with the one on top that precedes no other."""

    k: Kernel
    entries: Value
    precedes: Callable[[Value, Value], Value]

    def sink(self, entry: Value, start: Index, size: Value) -> None:
        """Puts `entry` at `start`, or below it if it precedes what is there."""
        k, entries, hole = self.k, self.entries, self.k.variable(start)
        with k.repeat():
            first = hole.load() * 2 + 1
            k.leave_if(first >= size)
            second = k.min(first + 1, size - 1)
            child = k.select(self.precedes((entries + first).load(), (entries + second).load()), second, first)
            k.leave_if(~self.precedes(entry, (entries + child).load()))
            (entries + hole.load()).store((entries + child).load())
            hole.store(child)
        (entries + hole.load()).store(entry)

    def build(self, entry_at: Callable[[Value], Value], size: Value) -> None:
        for done in self.k.range(1, size + 1):
            self.sink(entry_at(size - done), size - done, size)

    def pop(self, left: Value) -> Value:
        """Takes the top, which leaves so many entries."""
        top = self.entries.load()
        self.sink((self.entries + left).load(), 0, left)
        return top


def _ranked(value: Value, index: Value, descending: bool) -> Value:
    """A value of up to 32 bits and its index, as one integer that sorts as they should."""
    if value.type == F32:
        bits = (value + 0.0).bitcast(I32)  # -0 ties with 0
        value = value.builder.select(value.ne(value), 2**31 - 1, bits ^ (bits >> 31 & 2**31 - 1))
    rank = value.cast(I64) - 2**31 if value.type == U32 else value.cast(I64)
    return (~rank if descending else rank) << 32 | index


def sort(k: Kernel, group: Group) -> str:
    """Keeps the best entries so far in a heap with the worst on top, then pops them into place."""
    op = group.anchor
    assert isinstance(op, Sort)
    length, stride = op.operands[0].region.axes[-1]
    count, step = k.value(k.size(op.shape[-1])), k.size(stride)
    packs = op.operands[0].dtype.itemsize <= 4 and guards.surely_at_most(
        length, _INDEX_MASK
    )  # else an entry is an index
    for source, result in each_row(k, op):

        def entry(index: Value, source: Value = source) -> Value:
            return _ranked((source + index * step).load(), index, op.descending) if packs else index

        def precedes(i: Value, j: Value, source: Value = source) -> Value:
            if packs:
                return i < j
            a, b = (source + i * step).load(), (source + j * step).load()
            low, high = (b, a) if op.descending else (a, b)
            return k.select(a.eq(b) | (a.ne(a) & b.ne(b)), i < j, (low < high) | high.ne(high))

        heap = Heap(k, result, precedes)
        heap.build(entry, count)
        for index in k.range(count, k.size(length)):
            with k.when(precedes(new := entry(index), result.load())):
                heap.sink(new, 0, count)
        for done in k.range(1, count + 1):
            worst = heap.pop(count - done)
            (result + (count - done)).store(worst & _INDEX_MASK if packs else worst)
    return "sort"


def suppress(k: Kernel, group: Group) -> str:
    """Each class's survivors follow the last one's, so the tasks run in order. Boxes are ranked only as far as needed.

    A task looks at a few candidates, and leaves its counts in scratch memory for the next.
    """
    op = group.anchor
    assert isinstance(op, Suppress)
    scores, eligible, corners, overlap = op.operands
    batch, classes, boxes = scores.shape
    heap = Heap(k, k.scratch(I64, boxes), lambda a, b: a > b)
    kept, result, waiting = _KeptBoxes(k, op), k.address(op.tensor), k.scratch(I64, 1)
    k.most_parts, k.extra_work = IN_ORDER, scores.size * op.limit

    def read(x: Tensor, *indices: Index) -> Value:
        return (k.address(x) + k.offset(indices, x.region.strides)).load()

    with k.when(k.parameters[1].eq(0)):
        result.store(0)
    for (item, label), first, last in k.tasks(batch, classes, boxes // tuning.CPU_BOXES_PER_TASK + 1):
        with k.when(first.eq(0)):
            count = k.variable(0)
            for box in k.range(0, k.size(boxes)):
                with k.when(read(eligible, item, label, box).ne(0)):
                    (heap.entries + count.load()).store(_ranked(read(scores, item, label, box), box, descending=True))
                    count.store(count.load() + 1)
            heap.build(lambda place: (heap.entries + place).load(), count.load())
            waiting.store(count.load())
            kept.count.store(0)
        left = k.max(waiting.load() - (last - first) * tuning.CPU_BOXES_PER_TASK, 0)
        with k.repeat():
            k.leave_if((waiting.load() <= left) | (kept.count.load() >= k.size(op.limit)))
            waiting.store(waiting.load() - 1)
            box = heap.pop(waiting.load()) & _INDEX_MASK
            top, left_edge, bottom, right = (read(corners, item, box, side) for side in range(4))
            candidate = _Box(top, left_edge, bottom, right, (bottom - top) * (right - left_edge))
            with k.when(~kept.overlaps(candidate, read(overlap))):
                kept.add(candidate)
                result.store(total := result.load() + 1)
                (result + total).store((item * k.size(classes) + label) * k.size(boxes) + box)
    return "suppress"


class _Box(NamedTuple):
    top: Value
    left: Value
    bottom: Value
    right: Value
    area: Value


class _KeptBoxes:
    """One array for each field. A vector of NaN follows the last box, and overlaps nothing."""

    def __init__(self, k: Kernel, op: Suppress) -> None:
        self.k, self.lanes, self.count = k, k.target.lanes, k.scratch(I64, 1)
        self.fields = [k.scratch(F32, op.limit + self.lanes) for _ in _Box._fields]

    def add(self, box: _Box) -> None:
        count = self.count.load()
        for field, value in zip(self.fields, box, strict=True):
            (field + count).store(value)
            (field + count + 1).store(self.k.value(math.nan, F32.wide(self.lanes)))
        self.count.store(count + 1)

    def overlaps(self, box: _Box, most: Value) -> Value:
        k, first = self.k, self.k.variable(0)
        with k.repeat():
            k.leave_if(first.load() >= self.count.load())
            others = _Box(*((field + first.load()).load(self.lanes) for field in self.fields))
            height = k.min(others.bottom, box.bottom) - k.max(others.top, box.top)
            width = k.min(others.right, box.right) - k.max(others.left, box.left)
            shared = k.max(height, 0.0) * k.max(width, 0.0)
            k.leave_if(fold_lanes("max", shared / (others.area + box.area - shared) > most))
            first.store(first.load() + self.lanes)
        return first.load() < self.count.load()
