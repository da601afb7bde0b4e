"""A plan: compiled code for a stretch of a graph, and the conditions under which it is right."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strida.executable.run import DeviceArray, Program
from strida.ir.dtypes import DType
from strida.ir.guards import Guard
from strida.ir.sizes import Shape, Sym

SEED = "#seed"  # the hidden input of random operators

# For each tensor, which sizes are expected to stay (numbers) and which to change (names; equal names, together).
# It only shapes the plan: if it is wrong, the plan's patterns fail to match and another is made.
Advice: TypeAlias = dict[str, tuple[int | str, ...]]


class Position(NamedTuple):
    """Where a plan starts: before a node, with some of that node's data-dependent sizes already measured."""

    node: int
    measured: int = 0

    @property
    def measurement(self) -> str:
        """The name under which the next measured size is passed on."""
        return f"#{self.node}.{self.measured}"


@dataclass
class Pattern:
    """What a plan takes as one input. Each size and element is a constant to match, or a symbol to bind."""

    name: str
    dtype: DType
    shape: Shape
    elements: Shape | None = None  # only where the plan read the input's content; see `as_integers`


def as_integers(array: Any) -> list[int]:
    """The elements of an array; those of floats as their bits, so that NaN matches itself."""
    array = np.asarray(array)
    return list((array if array.dtype.kind in "iub" else array.view(f"u{array.itemsize}")).ravel().tolist())


@dataclass
class Plan:
    inputs: list[Pattern]
    guards: list[Guard]
    outputs: list[str]
    advice: Advice  # on its outputs, for the plans that follow
    program: Program | None  # None if there is nothing to compute
    end: Position
    then_host: bool  # the node at `end` runs on the host
    is_whole_graph: bool  # it reaches the end, and computes all the graph's outputs itself

    def match(self, values: Mapping[str, Any]) -> dict[str, int] | None:
        """The values of the symbols, if this plan fits the call."""
        symbols: dict[str, int] = {}
        for pattern in self.inputs:
            array = values[pattern.name]
            if (
                not isinstance(array, np.ndarray | DeviceArray)
                or array.dtype != pattern.dtype
                or array.ndim != len(pattern.shape)
            ):
                return None
            if not _bind(pattern.shape, array.shape, symbols, least=2):
                return None
            if pattern.elements is not None and not _bind(pattern.elements, as_integers(array), symbols):
                return None
        return symbols if all(guard.holds(symbols) for guard in self.guards) else None


def _bind(expected: Shape, actual: Any, symbols: dict[str, int], least: float = -np.inf) -> bool:
    return len(expected) == len(actual) and all(
        value >= least and symbols.setdefault(str(size), value) == value if isinstance(size, Sym) else size == value
        for size, value in zip(expected, actual, strict=True)
    )
