"""Prints results. A model's names may hold anything, so they reach the terminal as plain text only."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from strida.tools import progress

_UNLIMITED = 10_000  # the width of a table that goes to a file or a pipe
_QUIET_SECONDS = 5  # between two lines of progress in a file or a pipe
_ERASE_LINE = "\x1b[K"


def printable(text: object) -> str:
    """With control characters spelt out, so that none can steer the terminal or begin a line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def say(*lines: object) -> None:
    print("\n".join(map(printable, lines)))


def note(text: str) -> None:
    """On standard error, which leaves standard output to the result. It replaces any line of progress."""
    print((_ERASE_LINE if sys.stderr.isatty() else "") + printable(text), file=sys.stderr)


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


class Progress(logging.Handler):
    """One line that is rewritten on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self.last_shown = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():
            self._rewrite(printable(record.getMessage())[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self.last_shown >= _QUIET_SECONDS:
            note(record.getMessage())
            self.last_shown = time.monotonic()

    def close(self) -> None:
        if sys.stderr.isatty():
            self._rewrite("")
        super().close()

    def _rewrite(self, text: str) -> None:
        print(_ERASE_LINE + text, end="\r", file=sys.stderr, flush=True)


@contextmanager
def showing(name: str, handler: logging.Handler) -> Iterator[None]:
    """Sends all that a logger gets to `handler`."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


def progress_shown() -> AbstractContextManager[None]:
    return showing(progress.logger.name, Progress())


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
