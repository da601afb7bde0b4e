"""The primitives whose elements depend on each other: scan and scatter. They are scalar code."""

from __future__ import annotations

from collections.abc import Iterator

from strida.codegen.cpu.kernel import Kernel
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import I64, Index, Value
from strida.ir.build import identity_of
from strida.ir.primitives import Scan, Scatter
from strida.ir.tensor import Buffer
from strida.passes.schedule import Group


def each_row(k: Kernel, op: Buffer) -> Iterator[tuple[Value, Value]]:
    """One task for each row; gives where it starts in the operand and in the result."""
    source = op.operands[0]
    for outer, first, last in k.tasks(*source.shape[:-1] or [1]):
        for row in k.range(first, last):
            indices: list[Index] = [*outer, row][: source.rank - 1]
            yield tuple(k.address(x) + k.offset(indices, x.region.strides[:-1]) for x in (source, op.tensor))  # type: ignore[misc]


def scan(k: Kernel, group: Group) -> str:
    op = group.anchor
    assert isinstance(op, Scan)
    for source, result in each_row(k, op):
        total = k.variable(identity_of(op.op, op.dtype), elementwise.value_type(op.dtype))
        for index in k.range(0, k.size(op.shape[-1])):
            value = (source + index * k.size(op.operands[0].region.strides[-1])).load()
            total.store(elementwise.combine(op.op, total.load(), elementwise.from_stored(value, op.dtype)))
            (result + index).store(elementwise.to_stored(total.load()))
    return "scan"


def scatter(k: Kernel, group: Group) -> str:
    """A single task, as updates may collide. An earlier step has copied the base."""
    op = group.anchor
    assert isinstance(op, Scatter)
    _, offsets, updates = op.operands

    def visit(axis: int, offset: Value, update: Value) -> None:
        if axis < updates.rank:
            steps = [k.size(x.region.strides[axis]) for x in (offsets, updates)]
            for index in k.range(0, k.size(updates.shape[axis])):
                visit(axis + 1, offset + index * steps[0], update + index * steps[1])
            return
        place, value = k.address(op.tensor) + offset.load().cast(I64), update.load()
        if op.op:
            old, new = (elementwise.from_stored(x, op.dtype) for x in (place.load(), value))
            value = elementwise.to_stored(elementwise.combine(op.op, old, new))
        place.store(value)

    visit(0, k.address(offsets), k.address(updates))
    return "scatter"
