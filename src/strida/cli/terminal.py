"""Prints results. A model's names may hold anything, so they reach the terminal as plain text only."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED = 10_000  # the width of a table that goes to a file or a pipe


def printable(text: object) -> str:
    """With control characters spelt out, so that none can steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in str(text))


def say(text: object = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    """On standard error, which leaves standard output to the result."""
    print(printable(text), file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" makes a column of numbers."""
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        numeric = heading.startswith(">")
        grid.add_column(heading.lstrip(">"), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


def plain(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become strings."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int) else str(value)
