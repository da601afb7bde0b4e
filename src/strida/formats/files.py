"""A model's bytes, and the files that lie beside it."""

from __future__ import annotations

import hashlib
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from strida.errors import ModelError, UnsupportedError

Bytes = bytes | mmap.mmap

_LARGEST_READ = 32 << 20  # larger files are mapped, so they must not be overwritten in place while a model uses them
_CHUNK = 4 << 20


def digest_of(data: Bytes) -> str:
    if isinstance(data, bytes):
        return hashlib.sha256(data).hexdigest()
    digest = hashlib.sha256()
    for start in range(0, min(len(data), data.size()), _CHUNK):  # reading past a truncated file's end would crash
        digest.update(memoryview(data)[start : min(start + _CHUNK, data.size())])
        data.madvise(mmap.MADV_DONTNEED, start, _CHUNK)  # or the whole file would count as memory in use
    return digest.hexdigest()


def _mapped(path: Path) -> Bytes:
    try:
        with path.open("rb") as file:
            small = os.fstat(file.fileno()).st_size <= _LARGEST_READ
            return file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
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
        if isinstance(source, str) and source.startswith("hf://"):
            return _from_hub(source)
        path = Path(source).expanduser()
        return cls(b"" if path.is_dir() else _mapped(path), path)

    @property
    def name(self) -> str:
        return str(self.path or "the model")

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
        if relative.is_absolute() or ".." in relative.parts or "\0" in location:
            raise outside
        if self.fetch:
            self.fetch(str(relative))
        is_folder = self.path.is_dir()
        folder = self.path if is_folder else self.path.parent
        found = (folder / relative).resolve()
        # A Hugging Face cache links the model and its weights into one folder of blobs.
        linked = not is_folder and found.parent == self.path.resolve().parent
        if not (linked or found.is_relative_to(folder.resolve())):
            raise outside
        if not found.is_file():
            raise ModelError(f'{self.name} needs the file "{location}", which is missing; put it in {folder}')
        return found


def _from_hub(address: str) -> ModelFile:
    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) < 3:
        raise ModelError(f"{address} is not of the form hf://owner/repo/file")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError("hf:// addresses need huggingface_hub: install Strida's `hub` extra") from error
    repo, member = "/".join(parts[:2]), PurePosixPath(parts[2])

    def fetch(name: str) -> Path:
        try:
            return Path(hf_hub_download(repo, str(member.parent / name)))
        except Exception as error:  # the hub client raises HTTP, OS and validation errors with no common base
            raise ModelError(f"cannot fetch {member.parent / name} from {repo}: {error}") from error

    path = fetch(member.name)
    return ModelFile(_mapped(path), path, fetch)
