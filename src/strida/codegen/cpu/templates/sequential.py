"""The primitives whose elements depend on each other: scan and update."""

from __future__ import annotations

from collections.abc import Iterator

from strida.codegen.cpu.kernel import Kernel
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import Index, Value
from strida.ir.build import identity_of
from strida.ir.primitives import Scan, Update
from strida.ir.tensor import Buffer, Tensor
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


def update(k: Kernel, group: Group) -> str:
    """A single task, as updates may collide. The base is already in place."""
    op = group.anchor
    assert isinstance(op, Update)
    views = Tensor(op, op.target), *op.operands[1:]
    shape, last = op.target.shape, len(op.target.shape) - 1
    in_rows = not op.op and [x.region.strides[last] for x in views] == [1, 0, 1]

    def visit(axis: int, places: list[Value], width: int = 1) -> None:
        if axis <= last:
            widths = [k.target.lanes] if in_rows and axis == last else [1]
            for index, lanes in k.vectors(0, k.size(shape[axis]), shape[axis], widths):
                moved = (at + index * k.size(x.region.strides[axis]) for at, x in zip(places, views, strict=True))
                visit(axis + 1, list(moved), lanes)
            return
        place, value = places[0] + places[1].load(), places[2].load(width)
        if op.op:
            old, new = (elementwise.from_stored(x, op.dtype) for x in (place.load(), value))
            value = elementwise.to_stored(elementwise.combine(op.op, old, new))
        place.store(value)

    visit(0, [k.address(group.write) + k.size(op.target.offset), *map(k.address, views[1:])])
    return "update"
