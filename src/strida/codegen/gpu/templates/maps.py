"""The kernel for formulas with no anchor and no reduction: elementwise work, gathers and rasters.

A raster takes one of three paths: a blit of whole vectors, one conversion of layout through tiles, or the general copy.
"""

from __future__ import annotations

from dataclasses import replace

from strida import tuning
from strida.codegen.gpu.kernel import LANES, Kernel, divides, is_aligned
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import Type
from strida.codegen.point import Point
from strida.ir.estimates import may_reach
from strida.ir.sizes import ceil_div
from strida.ir.tensor import Iota
from strida.passes.formula import Formula
from strida.passes.schedule import Group


def elementwise_kernel(k: Kernel, group: Group) -> str:
    """Writes the kernel, and says which way it took."""
    group = _in_memory_order(group)
    if (across := _crossing_axis(group)) is not None:
        _through_tiles(k, group, across)
        return "transpose"
    *outer, length = group.write.shape
    lanes = lanes_for(group, -1)
    *indices, last = k.each(*outer, length // lanes)
    point = Point(k, group.formula, group.write.rank, group.write).moved(dict(enumerate(indices)))
    point.widened(len(outer), last * lanes, lanes).finish()
    if any(term.op not in ("load", "copy", "number") for term in group.formula.terms):
        return "map"
    if not group.formula.reads:
        return "fill"
    return "blit" if all(is_aligned(x, -1, lanes) for x in group.tensors) and lanes > 1 else "copy"


def lanes_for(group: Group, axis: int) -> int:
    """Whole vectors, if they fill the axis and some member can move them in one piece."""
    wide = divides(LANES, group.write.shape[axis]) and any(is_aligned(x, axis, LANES) for x in group.tensors)
    return LANES if wide else 1


def _in_memory_order(group: Group) -> Group:
    """Neighbouring threads then write neighbouring elements."""
    order = group.write.region.memory_order()
    formula = Formula(group.formula.terms, [x.transpose(order) for x in group.formula.reads])
    return replace(group, formula=formula, write=group.write.transpose(order))


def _crossing_axis(group: Group) -> int | None:
    """An axis along which the data is read, if none of it lies along the axis that is written."""
    shape = group.write.shape
    reads = [x for x in group.formula.reads if x.region.strides[-1] != 0 and not isinstance(x.buffer, Iota)]
    if not may_reach(shape[-1], tuning.GPU_SHORTEST_TILED) or any(x.region.strides[-1] in (1, -1) for x in reads):
        return None
    axes = (axis for x in reads for axis, stride in enumerate(x.region.strides) if stride == 1)
    return next((axis for axis in axes if may_reach(shape[axis], tuning.GPU_SHORTEST_TILED)), None)


def _through_tiles(k: Kernel, group: Group, across: int) -> None:
    """A group computes a square with its threads along `across`, and stores it with them along the last axis."""
    shape, last, side = group.write.shape, group.write.rank - 1, tuning.GPU_TRANSPOSE_SIDE
    counts = [ceil_div(size, side) if axis in (across, last) else size for axis, size in enumerate(shape)]
    indices = dict(enumerate(k.grid(k.target.threads, *counts)))
    top, left = indices.pop(across) * side, indices.pop(last) * side
    k.await_inputs()
    corner = Point(k, group.formula, len(shape), group.write).moved(indices)
    stored = elementwise.stored_type(group.write.dtype)
    held = Type(stored.kind, max(stored.bits, 32))
    pitch = side + 1  # so that a column lies in all the banks of shared memory
    tile, near = k.shared(held, side * pitch), k.thread % side
    lines = [k.thread // side + first for first in range(0, side, k.threads // side)]
    for line in lines:
        at = {across: k.clamp(top + near, shape[across], side), last: k.clamp(left + line, shape[last], side)}
        (tile + (line * pitch + near)).store(elementwise.to_stored(corner.moved(at).result()).cast(held))
    k.barrier()
    for line in lines:
        with k.provided(k.bounds(top + line, shape[across], side) + k.bounds(left + near, shape[last], side)):
            value = (tile + (near * pitch + line)).load().cast(stored)
            corner.moved({across: top + line, last: left + near}).store(value)
