"""Reads the JSON of a request, which may hold anything."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from strida.errors import InputError

_DEEPEST = 64
_WORDS = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


def parsed(body: bytes) -> dict[str, Any]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError("the body must be a JSON object")
    return content


def field(owner: Any, name: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
    """null counts as absent. Without a default, the field is required."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    if not isinstance(owner, Mapping):
        raise InputError(f'expected an object with "{name}", not {owner!r:.100}')
    if (value := owner.get(name)) is None and default is not ...:
        return default
    if type(value) not in kinds:
        raise InputError(f'"{name}" must be {" or ".join(_WORDS[each] for each in kinds)}, not {value!r:.100}')
    return value


def check_size(name: str, value: Any, limit: int) -> None:
    """For what is handed on whole to code that recurses."""
    level, depth = [value], 0
    while level := [x for each in level if isinstance(each, dict | list) for x in _items(each)]:
        if (depth := depth + 1) > _DEEPEST:
            raise InputError(f'"{name}" is nested more than {_DEEPEST} deep')
    if (size := len(json.dumps(value))) > limit:
        raise InputError(f'"{name}" has {size:,} bytes, and the limit is {limit:,}')


def _items(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def refuse_option(name: str) -> NoReturn:
    raise InputError(f'"{name}" is not supported with this value')
