"""Shows a person at a terminal that a long compile is under way."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from strida.background import start_thread

_PATIENCE = 1.0  # seconds before anything is shown


@contextmanager
def compiling() -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    done = threading.Event()
    reporter = start_thread(_report, done)
    try:
        yield
    finally:
        done.set()
        if reporter:
            reporter.join()


def _report(done: threading.Event) -> None:
    started, line = time.monotonic(), ""
    while not done.wait(0.1 if line else _PATIENCE):
        line = f"Strida is compiling the model for this processor... {time.monotonic() - started:.0f} s"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
    if line:
        print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
