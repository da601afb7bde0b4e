"""Reads the tables of a .mnn file by field name."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
from flatbuffers.table import Table

from strida.errors import ModelError
from strida.formats.files import Bytes
from strida.formats.mnn.schema import PARAMETER_TABLES, TABLES

T = TypeVar("T")


class Record:
    """One table, whose fields are attributes. A missing table reads as one with every field at its default."""

    def __init__(self, kind: str, table: Table | None = None) -> None:
        self.kind, self._table = kind, table

    @classmethod
    def root(cls, kind: str, data: Bytes) -> Record:
        return cls(kind, Table(data, struct.unpack_from("<I", data)[0]))

    def __bool__(self) -> bool:
        return self._table is not None

    def __getattr__(self, field: str) -> Any:
        if field not in _fields(self.kind):
            raise AttributeError(f"{self.kind} has no field {field}")
        value = self.__dict__[field] = self._read(*_fields(self.kind)[field])
        return value

    def _read(self, slot: int, kind: str, default: float) -> Any:
        table = self._table
        offset = table.Offset(4 + 2 * slot) if table else 0
        if kind == "union":
            kind = PARAMETER_TABLES.get(self.main_type, "")
        if kind.startswith("["):
            kind = kind[1:-1]
            start, count = (table.Vector(offset), table.VectorLen(offset)) if table and offset else (0, 0)
            if kind == "str" or kind in TABLES:
                return [self._referred(kind, start + 4 * index) for index in range(count)]
            return np.frombuffer(table.Bytes if table else b"", f"<{kind}", count, start)
        if kind in ("str", "") or kind in TABLES:
            if table and offset:
                return self._referred(kind, table.Pos + offset)
            return "" if kind == "str" else Record(kind)
        if table and offset:
            return np.frombuffer(table.Bytes, f"<{kind}", 1, table.Pos + offset).item()
        return default if kind == "f4" else int(default)

    def _referred(self, kind: str, position: int) -> str | Record:
        assert self._table
        if kind == "str":
            return str(self._table.String(position), errors="replace")
        return Record(kind, Table(self._table.Bytes, self._table.Indirect(position)))


@cache
def _fields(kind: str) -> dict[str, tuple[int, str, float]]:
    """The slot, type and default of each field."""
    fields = {}
    for slot, entry in enumerate(TABLES.get(kind, "").split()):
        declaration, _, default = entry.partition("=")
        name, _, field_type = declaration.partition(":")
        fields[name] = slot, field_type, float(default or 0)
    return fields


def item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"there is no {what} {index}, only {len(items)} of them")
    return items[index]
