"""One step through the table of a Forest's nodes, on any device."""

from __future__ import annotations

from strida.codegen.kernel.ir import Value
from strida.ir.primitives import Forest


def descend(nodes: Value, place: Value, keys: Value) -> Value:
    """The place of the node to which this one sends a row of keys."""
    bound, column, child = ((nodes + place + field).load() for field in (Forest.BOUND, Forest.COLUMN, Forest.CHILD))
    is_above = (keys + column.cast(place.type)).load() > bound
    return (child + is_above.cast(child.type)).cast(place.type)


def leaf_mark(nodes: Value, place: Value) -> Value:
    return (nodes + place + Forest.LEAF).load()
