"""Conveniences around the accessors that circle-schema generates."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.ir.dtypes import Array


class NoOptions:
    """An operator may leave out its table of options, and then every option is zero."""

    def __getattr__(self, name: str) -> Callable[[], int]:
        return lambda: 0


def generated(name: str) -> Any:
    """The class of the schema's table or enum `name`."""
    return getattr(importlib.import_module(f"circle_schema.v0_10.circle.{name}"), name)


def enum_names(name: str) -> dict[int, str]:
    return {number: member for member, number in vars(generated(name)).items() if not member.startswith("_")}


def view_as(name: str, member: Any) -> Any:
    """The member of a union as the table `name`."""
    table = generated(name)()
    table.Init(member.Bytes, member.Pos)
    return table


def tables(owner: Any, field: str) -> list[Any]:
    return [getattr(owner, field)(index) for index in range(getattr(owner, f"{field}Length")())]


def newer_vector(owner: Any, slot: int, dtype: str) -> Array:
    """A vector that TFLite has added to a table since Circle's schema was made, so that no accessor reads it."""
    table = owner._tab
    if isinstance(owner, NoOptions) or not (offset := table.Offset(4 + 2 * slot)):
        return np.zeros(0, dtype)
    return np.frombuffer(table.Bytes, dtype, table.VectorLen(offset), table.Vector(offset))


def vector(owner: Any, field: str) -> Array:
    """A vector of numbers as a view of the file; the accessors give 0 for one that is absent."""
    values = getattr(owner, f"{field}AsNumpy")()
    return values if isinstance(values, np.ndarray) else np.zeros(0, np.uint8)
