"""Conveniences around the accessors that circle-schema generates."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from strida.ir.dtypes import Array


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


def vector(owner: Any, field: str) -> Array:
    """A vector of numbers as a view of the file; the accessors give 0 for one that is absent."""
    values = getattr(owner, f"{field}AsNumpy")()
    return values if isinstance(values, np.ndarray) else np.zeros(0, np.uint8)
