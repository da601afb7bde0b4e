"""The primitives whose elements depend on each other: scan, sort and update."""

from __future__ import annotations

from collections.abc import Sequence

from strida import tuning
from strida.codegen.gpu.kernel import Kernel, every
from strida.codegen.gpu.templates.teams import RowTeams, team_size
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import BOOL, I32, I64, U32, Index, Value
from strida.ir.build import identity_of
from strida.ir.guards import surely_at_most
from strida.ir.primitives import Scan, Sort, Update
from strida.ir.sizes import ceil_div, product
from strida.passes.schedule import Group

LONGEST_SORT = 1 << 15  # the work grows with the square of a row's length


def scan(k: Kernel, group: Group) -> str:
    """Each member of a team totals one stretch of the row, and then runs along it from the total before it."""
    op = group.anchor
    assert isinstance(op, Scan)
    source, (*outer, length) = op.operands[0], op.shape
    teams = RowTeams(k, product(outer), team_size(k, product(outer), length // tuning.GPU_SHORT_SCAN))
    k.await_inputs()
    row = k.address(source) + k.offset(k.unravel(teams.row, outer), source.region.strides[:-1])
    stretch = k.size(ceil_div(length, teams.size))
    start = k.value(teams.member * stretch)
    stop = k.min(start + stretch, k.size(length))
    identity = k.value(identity_of(op.op, op.dtype), elementwise.value_type(op.dtype))
    total = k.variable(identity)

    def add(index: Value) -> None:
        value = (row + index * k.size(source.region.strides[-1])).load()
        total.store(elementwise.combine(op.op, total.load(), elementwise.from_stored(value, op.dtype)))

    if teams.size > 1:
        for index in k.range(start, stop):
            add(index)

        def earlier(distance: int) -> Value:
            (value,) = teams.exchange(total.load(), [k.max(teams.member - distance, 0)])
            return k.select(k.value(teams.member) >= distance, value, identity)

        for power in range(teams.size.bit_length() - 1):
            total.store(elementwise.combine(op.op, earlier(1 << power), total.load()))
        total.store(earlier(1))
    with k.provided(teams.is_real):
        for index in k.range(start, stop):
            add(index)
            (k.address(op.tensor) + (teams.row * k.size(length) + index)).store(elementwise.to_stored(total.load()))
    return "scan"


def sort(k: Kernel, group: Group) -> str:
    """Each element's thread counts those that precede it, which is its place."""
    op = group.anchor
    assert isinstance(op, Sort)
    source = op.operands[0]
    length, stride = map(k.size, source.region.axes[-1])
    *outer, own = k.each(*source.shape)
    row = k.address(source) + k.offset(outer, source.region.strides[:-1])
    mine, place = (row + own * stride).load(), k.variable(0)
    for index in k.range(0, length):
        other = (row + index * stride).load()
        low, high = (mine, other) if op.descending else (other, mine)
        tied = k.select(low.ne(low) | high.ne(high), low.ne(low) & high.ne(high), low.eq(high))
        precedes = k.select(tied, index < own, high.ne(high) | (~low.ne(low) & (low < high)))
        place.store(place.load() + precedes.cast(I32))
    with k.when(place.load() < k.size(op.shape[-1])):
        result = k.address(op.tensor) + k.offset(outer, op.tensor.region.strides[:-1])
        (result + place.load()).store(k.value(own).cast(I64))
    return "sort"


def has_few_rivals(op: Update) -> bool:
    """Two updates can collide only if they differ along no axes but those that the target does not step through."""
    return surely_at_most(product(size for size, step in op.target.axes if step == 0), tuning.FEW_RIVAL_UPDATES)


def update(k: Kernel, group: Group) -> str:
    """One thread for each update. The base is already in place."""
    op = group.anchor
    assert isinstance(op, Update)
    indices = k.each(*op.target.shape)

    def read(at: Sequence[Index]) -> tuple[Value, Value]:
        offset, value = ((k.address(x) + k.offset(at, x.region.strides)).load() for x in op.operands[1:])
        return offset.cast(I32), value

    offset, value = read(indices)
    place = k.address(group.write) + (offset + k.offset(indices, op.target.strides) + k.size(op.target.offset))
    if op.distinct:
        place.store(value)
    elif op.op and op.dtype.itemsize == 4:
        _combine_atomically(k, op.op, place, value)
    else:  # the last of the updates that collide applies them all
        free = {axis: size for axis, (size, step) in enumerate(op.target.axes) if step == 0}
        result, is_last = k.variable(place.load() if op.op else value), k.variable(1, BOOL)
        for rival in k.range(0, k.size(product(free.values()))):
            at = dict(enumerate(indices)) | dict(zip(free, k.unravel(rival, list(free.values())), strict=True))
            other_offset, other = read(list(at.values()))
            with k.when(other_offset.eq(offset)):
                is_last.store(every([k.value(at[axis]).eq(indices[axis]) for axis in free]))
                if op.op:
                    old, new = (elementwise.from_stored(x, op.dtype) for x in (result.load(), other))
                    result.store(elementwise.to_stored(elementwise.combine(op.op, old, new)))
        with k.when(is_last.load()):
            place.store(result.load())
    return "update"


def _combine_atomically(k: Kernel, op: str, place: Value, value: Value) -> None:
    """In any order."""
    seen = k.variable(place.load().bitcast(U32))
    with k.repeat():
        old = seen.load()
        new = elementwise.combine(op, old.bitcast(value.type), value)
        seen.store(k.emit("swap", U32, (place, old, new.bitcast(U32))))
        k.leave_if(seen.load().eq(old))
