"""An attribute that is computed on first use.

Python 3.11's `functools.cached_property` computes under one lock for the whole class, which a fork can leave held.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class lazy(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, owner: object, kind: object = None) -> T:
        if owner is None:
            return cast(T, self)
        # Two threads may both compute it, but they get the same result.
        return cast(T, vars(owner).setdefault(self.compute.__name__, self.compute(owner)))
