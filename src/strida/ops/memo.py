"""What a host step keeps between calls. A vocabulary takes far longer to index than a sentence to look up."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from strida.ir.graph import Node

T = TypeVar("T")

_kept: dict[int, tuple[object, Any]] = {}  # by the identity of the node


def kept_for(node: Node, make: Callable[[], T], key: object = None) -> T:
    """What `make` last gave for this node, unless the key has changed since."""
    entry = _kept.get(id(node))
    if entry is None:
        entry = _kept[id(node)] = key, make()
        weakref.finalize(node, _kept.pop, id(node), None)
    elif entry[0] != key:
        entry = _kept[id(node)] = key, make()
    value: T = entry[1]
    return value
