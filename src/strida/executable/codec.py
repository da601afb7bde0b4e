"""Plans as JSON. Unlike a pickle, reading one can build only the plain data types that the reader lists."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from strida.ir.dtypes import named
from strida.ir.sizes import Atom, Sym


def encode(value: Any) -> bytes:
    return json.dumps(_plain(value, {}), separators=(",", ":")).encode()


def _plain(value: Any, atoms: dict[Atom, int]) -> Any:
    """Every JSON object has one key, which names its type. Atoms nest and recur, so each is written only once."""
    match value:
        case None | int() | float() | str():
            return value
        case list():
            return [item if type(item) is int else _plain(item, atoms) for item in value]
        case tuple():
            return {type(value).__name__: _plain(list(value), atoms)}
        case dict():
            return {"dict": [[_plain(key, atoms), _plain(item, atoms)] for key, item in value.items()]}
        case Sym():
            return {"Sym": [_plain(value.terms, atoms)]}
        case np.dtype():
            return {"dtype": [value.name]}
        case Atom() if value in atoms:
            return {"again": [atoms[value]]}
    fields = [_plain(getattr(value, field.name), atoms) for field in dataclasses.fields(value)]
    if isinstance(value, Atom):
        atoms[value] = len(atoms)
    return {type(value).__name__: fields}


def decode(text: bytes, types: Iterable[type]) -> Any:
    atoms: list[Atom] = []

    def atom(*fields: Any) -> Atom:
        atoms.append(Atom(*fields))
        return atoms[-1]

    makers: dict[str, Any] = {"tuple": lambda *items: items, "dict": lambda *pairs: dict(pairs), "dtype": named}
    makers |= {"Atom": atom, "again": atoms.__getitem__} | {kind.__name__: kind for kind in (Sym, *types)}
    return json.loads(text, object_pairs_hook=lambda pairs: makers[pairs[0][0]](*pairs[0][1]))
