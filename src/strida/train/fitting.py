"""Goes through data in batches, and reports on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from strida.errors import InputError
from strida.ir.dtypes import Array

# A tuple of all the inputs and all the targets; or anything else that yields such a pair for each batch.
Data: TypeAlias = tuple[Any, Any] | Iterable[tuple[Any, Any]]


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None  # with either of the cross-entropies


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1, over all of the trainer's life
    loss: float  # the mean over its batches
    validation: Evaluation | None

    def __str__(self) -> str:
        text = f"Epoch {self.number}: loss {self.loss:.4g}"
        if (held_out := self.validation) is None:
            return text
        accuracy = "" if held_out.accuracy is None else f", accuracy {held_out.accuracy:.1%}"
        return f"{text}, validation loss {held_out.loss:.4g}{accuracy}"


class Batches:
    """One pass. Whole arrays are cut up, in an order that is drawn from `seeds` if there are any."""

    def __init__(self, data: Data, size: int, seeds: list[int] | None = None) -> None:
        if not isinstance(size, int) or size < 1:
            raise InputError(f"batch_size must be a whole number of at least 1, not {size!r}")
        self.data, self.picks = data, None
        if isinstance(data, tuple):
            if len(data) != 2 or len(counts := {len(x) for part in data for x in _arrays(part)}) != 1:
                raise InputError("data is a tuple of the inputs and the targets, with as many of each")
            count = counts.pop()
            order = np.arange(count) if seeds is None else np.random.default_rng(seeds).permutation(count)
            self.picks = [order[start : start + size] for start in range(0, count, size)]
        self.count = len(self.picks) if self.picks is not None else len(data) if isinstance(data, Sized) else None

    def after(self, skipped: int) -> Iterator[tuple[Any, Any]]:
        if self.picks is None:
            return (batch for number, batch in enumerate(self.data) if number >= skipped)
        inputs, targets = self.data
        return ((_picked(inputs, rows), _picked(targets, rows)) for rows in self.picks[skipped:])


def _arrays(part: Any) -> Iterable[Any]:
    return part.values() if isinstance(part, Mapping) else () if part is None else (part,)


def _picked(part: Any, rows: Array) -> Any:
    if isinstance(part, Mapping):
        return {name: _picked(x, rows) for name, x in part.items()}
    if isinstance(part, list | tuple):
        return [part[row] for row in rows]
    return None if part is None else getattr(part, "iloc", part)[rows]
