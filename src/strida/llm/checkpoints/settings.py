"""Checked access to settings that come from a file."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from strida.errors import ModelError, UnsupportedError


class Settings:
    """Remembers what has been read, so that the rest can be refused. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin = values, origin
        self._read: set[str] = set()

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not 0 < value < 1 << 31:
            self.invalid(key, "a positive integer")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value: Any = default if self.get(key) is None else self.get(key)
        if not _is_positive(value):
            self.invalid(key, "a positive number")
        return float(value)

    def reals(self, key: str, length: int) -> list[float]:
        if len(values := self.items(key)) != length or not all(map(_is_positive, values)):
            self.invalid(key, f"{length} positive numbers")
        return values

    def items(self, key: str) -> list[Any]:
        if not isinstance(values := self.get(key) or [], list):
            self.invalid(key, "a list")
        return values

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(values := self.get(key) or {}, dict):
            self.invalid(key, "a table of settings")
        return values

    def choice(self, key: str, choices: Collection[str]) -> str:
        if not isinstance(value := self.get(key), str):
            self.invalid(key, "a name")
        if value not in choices:
            raise UnsupportedError(f'{self.origin}: {key} "{value}" is not supported; these are: {", ".join(choices)}')
        return value

    def invalid(self, key: str, wanted: str) -> NoReturn:
        found = f"is {self.values[key]!r:.60}" if key in self.values else "is missing"
        raise ModelError(f"{self.origin}: {key} {found}; it must be {wanted}")

    def refuse_unread(self, keys: Collection[str]) -> None:
        """Settings that are switched off lose nothing by being ignored."""
        for key in keys:
            if key not in self._read and self.values.get(key):
                raise UnsupportedError(f"{self.origin}: the setting {key} = {self.values[key]!r:.80} is not supported")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
