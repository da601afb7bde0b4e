"""A stretch of a model as primitives, and the calls for which it is right."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strida.ir.dtypes import DType
from strida.ir.guards import Guard
from strida.ir.primitives import Input
from strida.ir.sizes import Shape, Sym, varies_in_run
from strida.ir.tensor import Tensor


@dataclass
class Pattern:
    """What a plan takes as one input. Each size and element is a constant to match, or a symbol to bind."""

    name: str
    dtype: DType
    shape: Shape
    elements: Shape | None = None  # only where the plan read the input's content; see `as_integers`


def as_integers(array: Any) -> list[int]:
    """The elements of an array, in 64 bits with a sign; those of floats as their bits, so that NaN matches itself."""
    array = np.asarray(array)
    bits = array if array.dtype.kind in "iub" else array.view(f"u{array.itemsize}")
    return list(bits.astype(np.int64).ravel().tolist())


@dataclass
class Conditions:
    """What a call must meet. An executable begins with the same checks."""

    patterns: list[Pattern]
    guards: list[Guard]

    def parameters(self, values: Mapping[str, Any]) -> list[int] | None:
        """The sizes of each input, followed by any elements that matter. None if a type or a rank does not fit."""
        numbers: list[int] = []
        for pattern in self.patterns:
            array = values[pattern.name]
            if not hasattr(array, "dtype") or array.dtype != pattern.dtype or len(array.shape) != len(pattern.shape):
                return None
            numbers += array.shape
            if pattern.elements is not None:
                if array.size != len(pattern.elements):
                    return None
                numbers += as_integers(array)
        return numbers

    def expected(self) -> Shape:
        """What each of the parameters is held against."""
        return tuple(size for pattern in self.patterns for size in (*pattern.shape, *(pattern.elements or ())))

    def hold(self, parameters: list[Any]) -> tuple[Any, dict[str, Any]]:
        """Whether they fit, and the symbols' values. With arrays as parameters it answers for many calls at once."""
        fits, symbols = True, dict[str, Any]()
        for size, value in zip(self.expected(), parameters, strict=True):
            if isinstance(size, Sym):
                fits = fits & (value >= 2) if is_size_symbol(size) else fits
                size = symbols.setdefault(str(size), value)
            fits = fits & (size == value)
        for guard in self.guards:
            fits = fits & guard.holds(symbols)
        return fits, symbols

    def match(self, values: Mapping[str, Any]) -> dict[str, int] | None:
        """The values of the symbols, if the call fits."""
        if (parameters := self.parameters(values)) is None:
            return None
        fits, symbols = self.hold(parameters)
        return symbols if fits else None


def is_size_symbol(symbol: Sym) -> bool:
    ((atom,),) = symbol.terms
    return atom.kind == "size"


@dataclass
class Lowered:
    inputs: dict[Input, Pattern]
    guards: Mapping[Guard, None]  # the passes add to them
    measures: list[Tensor]
    outputs: list[tuple[str, Tensor]]
    state: dict[int, Input] = field(default_factory=dict)  # the input that some outputs replace, and may overwrite
    rolls_back: bool = True  # see Graph

    @property
    def conditions(self) -> Conditions:
        return Conditions(list(self.inputs.values()), [guard for guard in self.guards if not varies_in_run(guard.size)])
