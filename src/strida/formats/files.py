"""A model's bytes, and the files that lie beside it."""

from __future__ import annotations

import hashlib
import mmap
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from strida import system
from strida.errors import ModelError
from strida.formats import hub
from strida.ir.graph import Graph

Bytes = bytes | mmap.mmap

_LARGEST_READ = 32 << 20  # larger files are mapped, so they must not be overwritten in place while a model uses them
_CHUNK = 4 << 20
_COARSEST_CLOCK = 2  # seconds; two writes within one tick of a file system's clock leave the same time


def digest_of(data: Bytes) -> str:
    if isinstance(data, bytes):
        return hashlib.sha256(data).hexdigest()
    digest = hashlib.sha256()
    for start in range(0, min(len(data), data.size()), _CHUNK):  # reading past a truncated file's end would crash
        digest.update(memoryview(data)[start : min(start + _CHUNK, data.size())])
        system.drop_pages(data, start, _CHUNK)  # or the whole file would count as memory in use
    return digest.hexdigest()


class _MappedFile(mmap.mmap):
    """Its content follows the file's, so it remembers when that was last written."""

    def __new__(cls, descriptor: int) -> _MappedFile:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)
        written = system.changed_at(descriptor)
        self.written = written if time.time() - written > _COARSEST_CLOCK else None

    def may_have_changed(self) -> bool:
        return system.changed_at(self.descriptor) != self.written


def _mapped(path: Path) -> Bytes:
    try:
        with system.open_to_map(path) as file:
            small = os.fstat(file.fileno()).st_size <= _LARGEST_READ
            return file.read() if small else _MappedFile(file.fileno())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


@dataclass
class ModelFile:
    """Where a model comes from. `path` is None for bytes, and a folder has no `data`."""

    data: Bytes
    path: Path | None = None
    fetch: Callable[[str], object] | None = None  # makes sure that a neighbouring file is on disk
    neighbours: dict[str, Bytes] = field(default_factory=dict)

    @classmethod
    def open(cls, source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> ModelFile:
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source))
        if isinstance(source, str) and source.startswith(hub.SCHEME):
            path, fetch = hub.download(source)
            return cls(_mapped(path), path, fetch)
        path = Path(source).expanduser()
        return cls(b"" if path.is_dir() else _mapped(path), path)

    @property
    def name(self) -> str:
        return str(self.path or "the model")

    def may_have_changed(self) -> bool:
        return any(isinstance(x, _MappedFile) and x.may_have_changed() for x in (self.data, *self.neighbours.values()))

    def neighbour(self, location: str) -> Bytes:
        """The content of a file that the model names, which must lie in or below the model's folder."""
        if location not in self.neighbours:
            self.neighbours[location] = _mapped(self._locate(location))
        return self.neighbours[location]

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f'the model keeps its weights in "{location}"; load it by its path, not as bytes')
        relative = PurePosixPath(location.replace("\\", "/"))
        outside = ModelError(f'{self.name} refers to "{location}", which is outside its own folder')
        if relative.is_absolute() or Path(location).drive or ".." in relative.parts or "\0" in location:
            raise outside
        if self.fetch:
            self.fetch(str(relative))
        is_folder = self.path.is_dir()
        folder = self.path if is_folder else self.path.parent
        found = (folder / relative).resolve()
        linked_alike = not is_folder and found.parent == self.path.resolve().parent
        if not (linked_alike or found.is_relative_to(folder.resolve()) or hub.is_blob_of(folder, found)):
            raise outside
        if not found.is_file():
            raise ModelError(f'{self.name} needs the file "{location}", which is missing; put it in {folder}')
        return found


class Recipe(ModelFile):
    """A model that code builds. The cache knows it by what `describe` says, and may spare that work."""

    def __init__(self, path: Path | None, describe: Callable[[], bytes], build: Callable[[], Graph]) -> None:
        super().__init__(describe(), path)
        self.describe, self.build = describe, build

    def may_have_changed(self) -> bool:
        self.data = self.describe()
        return True


def version_of(path: Path) -> object:
    """It differs once the file has been written, and unlike a digest it costs nothing for a file of gigabytes."""
    status = path.stat()
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
