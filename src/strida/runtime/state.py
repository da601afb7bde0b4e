"""The tensors that last from run to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.ir.graph import TensorInfo
from strida.runtime.inputs import as_array, nearest
from strida.runtime.locks import Lock


class Variables:
    """Each lies on the device that last used it. Runs change them in place, so nobody else may hold one.

    `values` is replaced and never changed, which is how a routine knows whether its state is still the present one.
    """

    def __init__(self, initial: Mapping[str, Array], values: Mapping[str, Any] | None = None) -> None:
        self.initial, self.lock = dict(initial), Lock()
        self.values: dict[str, Any] = _copies(initial if values is None else values)

    def adopt(self, initial: Mapping[str, Array]) -> None:
        """Adds those that it lacks."""
        with self.lock:
            new = {name: array for name, array in initial.items() if name not in self.initial}
            self.initial, self.values = self.initial | new, self.values | _copies(new)

    def copy(self) -> Variables:
        with self.lock:
            return Variables(self.initial, self.values)

    def snapshot(self) -> dict[str, Array]:
        with self.lock:
            return _copies(self.values)

    def reset(self) -> None:
        with self.lock:
            self.values = _copies(self.initial)


def _copies(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.array(x, order="C") for name, x in values.items()}


class State(Mapping[str, Array]):
    """Reading gives a copy, and assigning sets the value that the next run sees."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def __getitem__(self, name: str) -> Array:
        with self._variables.lock:
            return np.array(self._variables.values[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Sets several values: all of them, or none if one does not fit."""
        variables, checked = self._variables, {}
        with variables.lock:
            for name, value in values.items():
                if (old := variables.values.get(name)) is None:
                    raise InputError(f"the model has no state {name!r}{nearest(name, variables.values)}")
                checked[name] = as_array(TensorInfo(name, old.dtype, old.shape), value, "state")
            variables.values = variables.values | _copies(checked)

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables.values)

    def __len__(self) -> int:
        return len(self._variables.values)

    def __repr__(self) -> str:
        return f"State({self._variables.snapshot()})"
