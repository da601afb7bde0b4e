"""Decision trees. A row goes down several at once and without branches, so that their loads overlap."""

from __future__ import annotations

import functools
import operator

from strida import tuning
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import Value
from strida.codegen.trees import descend, leaf_mark
from strida.ir.build import identity_of
from strida.ir.primitives import Forest
from strida.passes.schedule import Group


def forest(k: Kernel, group: Group) -> str:
    """A block of rows passes through a few trees at a time, which stay in the cache meanwhile."""
    op = group.anchor
    assert isinstance(op, Forest)
    keys, nodes, roots, leaves = map(k.address, op.operands)
    (rows, groups, width), trees = op.shape, op.operands[2].shape[1]
    identity = k.value(identity_of(op.op, op.dtype), elementwise.value_type(op.dtype))
    k.extra_work = tuning.FOREST_STEP_WORK * op.flops
    for (number,), first, last in k.tasks(groups, rows):

        def result(row: Value, number: Value | int = number) -> Value:
            return k.address(op.tensor) + (row * k.size(groups) + number) * k.size(width)

        for start in k.range(first, last, tuning.FOREST_ROWS):
            stop = k.min(start + tuning.FOREST_ROWS, last)
            for row in k.range(start, stop):
                for column, lanes in k.vectors(0, k.size(width), width, [k.target.lanes]):
                    (result(row) + column).store(identity.splat(lanes))
            for tree, count in k.vectors(0, k.size(trees), trees, [tuning.FOREST_CHAINS]):
                starts = roots + (tree + number * k.size(trees))
                for row in k.range(start, stop):
                    reached = _leaves(k, keys + row * k.size(op.operands[0].region.strides[0]), nodes, starts, count)
                    for column, lanes in k.vectors(0, k.size(width), width, [k.target.lanes]):
                        total = (result(row) + column).load(lanes)
                        for leaf in reached:
                            total = elementwise.combine(
                                op.op, total, (leaves + (leaf * k.size(width) + column)).load(lanes)
                            )
                        (result(row) + column).store(total)
    return "forest"


def _leaves(k: Kernel, keys: Value, nodes: Value, roots: Value, count: int) -> list[Value]:
    """A leaf leads to itself, so all the walks can go on until the last has arrived."""
    places = [k.variable((roots + tree).load().cast(k.index_type)) for tree in range(count)]
    with k.repeat():
        for _ in range(tuning.FOREST_STEPS):
            for place in places:
                place.store(descend(nodes, place.load(), keys))
        marks = functools.reduce(operator.and_, (leaf_mark(nodes, place.load()) for place in places))
        k.leave_if((marks & 1).ne(0))
    return [(leaf_mark(nodes, place.load()) >> 1).cast(k.index_type) for place in places]
