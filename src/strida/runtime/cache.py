"""The folder in which compiled models are kept between processes: one subfolder, or entry, for each.

Files appear in one step and never change, so readers need no locks. Each carries a checksum. Whatever goes wrong
here only means that something is compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from strida import system
from strida.errors import InputError

_DEFAULT_LIMIT = 8 << 30  # bytes
_MOST_ENTRIES = 1000
_SUFFIX = ".model"  # tells our entries from whatever else lies in a folder that the user chose
_TRIM_EVERY = 64 << 20  # bytes written; each file counts as at least a hundredth of this
_HUGE_PAGE = 2 << 20
_ABANDONED_AFTER = 600  # seconds since its last write

_written = _TRIM_EVERY


def folder() -> Path:
    if chosen := os.environ.get("STRIDA_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("strida")


def limit() -> int:
    """In bytes. 0 turns the cache off."""
    text = os.environ.get("STRIDA_CACHE_LIMIT") or str(_DEFAULT_LIMIT)
    if not text.isdecimal():
        raise InputError(f"STRIDA_CACHE_LIMIT must be a number of bytes, not {text!r}")
    return int(text)


def entry_path(key: str) -> Path:
    return folder() / (key + _SUFFIX)


def _entries() -> list[tuple[float, int, Path]]:
    """When each was last used, and its bytes; the most recent first."""
    found = []
    for path in folder().glob("?" * 32 + _SUFFIX):
        with contextlib.suppress(OSError):  # another process may be removing it
            found.append((path.stat().st_mtime, sum(file.stat().st_size for file in os.scandir(path)), path))
    return sorted(found, reverse=True)


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    entries = _entries()
    return len(entries), sum(size for _, size, _ in entries)


def clear() -> None:
    for _, _, path in _entries():
        shutil.rmtree(path, ignore_errors=True)


def _trim() -> None:
    room = limit()
    for number, (_, size, path) in enumerate(_entries()):
        room -= size
        if room < 0 or number >= _MOST_ENTRIES:
            shutil.rmtree(path, ignore_errors=True)


def write(path: Path, pieces: Iterable[Any]) -> bool:
    """Writes these buffers as one file. Returns whether that worked."""
    global _written
    draft = path.with_name(f"{os.urandom(8).hex()}.tmp")
    try:
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)  # it holds code that this user will run
        path.parent.mkdir(0o700, exist_ok=True)
        _remove_abandoned(path.parent)
        with draft.open("wb") as file:
            file.writelines(_in_pages(pieces))
            _written += max(file.tell(), _TRIM_EVERY // 100)
        system.replace(draft, path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    if _written >= min(_TRIM_EVERY, limit() // 100):
        _written = 0
        _trim()
    return True


def _remove_abandoned(entry: Path) -> None:
    """What writers that were killed have left."""
    for draft in entry.glob("*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()


def _in_pages(pieces: Iterable[Any]) -> Iterator[bytearray]:
    """Written in whole huge pages, a file stays in them in memory, where weights stream faster."""
    page = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            room = _HUGE_PAGE - len(page)
            page += rest[:room]
            rest = rest[room:]
            if len(page) == _HUGE_PAGE:
                yield page
                page = bytearray()
    yield page


def write_record(path: Path, content: bytes) -> None:
    write(path, [hashlib.sha256(content).digest(), content])


class Binaries:
    """A GPU's compiled kernels. All models share them, so they lie in one entry for the device."""

    def __init__(self, device: str) -> None:
        self.path = entry_path(_name(device))

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self.path)
        return read_record(self.path / _name(key))

    def put(self, key: str, binary: bytes) -> None:
        write_record(self.path / _name(key), binary)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def read_record(path: Path) -> bytes | None:
    """The content, or None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(memoryview(data)[32:]).digest() == data[:32]:
            return data[32:]
        path.unlink()
    return None
