"""Decision trees."""

from __future__ import annotations

from strida.codegen.gpu.kernel import Kernel
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import I32
from strida.codegen.trees import descend, leaf_mark
from strida.ir.build import identity_of
from strida.ir.primitives import Forest
from strida.passes.schedule import Group


def forest(k: Kernel, group: Group) -> str:
    """Each thread takes one element of the result through all its trees."""
    op = group.anchor
    assert isinstance(op, Forest)
    keys, nodes, roots, leaves = map(k.address, op.operands)
    row, number, column = indices = k.each(*op.shape)
    keys += k.offset([row], op.operands[0].region.strides[:1])
    trees = k.size(op.operands[2].shape[1])
    total = k.variable(identity_of(op.op, op.dtype), elementwise.value_type(op.dtype))
    for tree in k.range(0, trees):
        place = k.variable((roots + (tree + number * trees)).load().cast(I32))
        with k.repeat():
            k.leave_if(leaf_mark(nodes, place.load()).ne(0))
            place.store(descend(nodes, place.load(), keys))
        leaf = leaf_mark(nodes, place.load()).cast(I32) // 2
        total.store(elementwise.combine(op.op, total.load(), (leaves + (leaf * k.size(op.shape[2]) + column)).load()))
    (k.address(op.tensor) + k.offset(indices, op.tensor.region.strides)).store(total.load())
    return "forest"
