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
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def _plain(value: Any) -> Any:
    """Every JSON object has one key, which names its type."""
    match value:
        case None | int() | float() | str():
            return value
        case list():
            return [item if type(item) is int else _plain(item) for item in value]
        case tuple():
            return {type(value).__name__: _plain(list(value))}
        case dict():
            return {"dict": [[_plain(key), _plain(item)] for key, item in value.items()]}
        case Sym():
            return {"Sym": [_plain(value.terms)]}
        case np.dtype():
            return {"dtype": [value.name]}
    return {type(value).__name__: [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]}


def decode(text: bytes, types: Iterable[type]) -> Any:
    makers: dict[str, Any] = {"tuple": lambda *items: items, "dict": lambda *pairs: dict(pairs), "dtype": named}
    makers |= {kind.__name__: kind for kind in (Sym, Atom, *types)}
    return json.loads(text, object_pairs_hook=lambda pairs: makers[pairs[0][0]](*pairs[0][1]))
