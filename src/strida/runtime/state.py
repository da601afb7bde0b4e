"""The tensors that last from run to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.ir.graph import TensorInfo
from strida.runtime.inputs import as_array, nearest
from strida.runtime.locks import Lock


class State(Mapping[str, Array]):
    """Reading gives a copy, and assigning sets the value that the next run sees."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        # Arrays in here are replaced, never changed, so a stopped run has nothing to undo.
        self._arrays, self._initial = dict(arrays), dict(arrays)
        self._lock = Lock()

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name].copy()

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._arrays:
            raise InputError(f"the model has no state {name!r}{nearest(name, self._arrays)}")
        with self._lock:
            old = self._arrays[name]
            self._arrays[name] = as_array(TensorInfo(name, old.dtype, old.shape), value, "state").copy()

    def update(self, values: Mapping[str, Any]) -> None:
        """Sets several values: all of them, or none if one does not fit."""
        with self._lock:
            changed = State(self._arrays)
            for name, value in values.items():
                changed[name] = value
            self._arrays = changed._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"State({self._arrays})"
