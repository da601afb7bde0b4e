"""Tells what the paths on a command line are, so that folders can be searched and mix-ups named."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from strida.cli import terminal
from strida.errors import InputError
from strida.formats.hub import SCHEME

MODEL, PICTURE, ARRAYS, TEXT = "a model", "a picture", "NumPy arrays", "text"
_SUFFIXES = {
    MODEL: ".onnx .tflite .lite .circle .mnn .ort .pt .pth .pte .pb .h5 .keras .gguf .safetensors .mlmodel .engine",
    PICTURE: ".jpg .jpeg .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm",
    ARRAYS: ".npy .npz",
    TEXT: ".txt .csv .tsv .json .yaml .yml .xml .html .htm .c .h",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_NAMED = 3  # of the files that a folder's search passes over


def kind_of(path: str | Path) -> str | None:
    """What its name says that it holds."""
    return _KINDS.get(Path(path).suffix.lower())


def is_model(argument: str) -> bool:
    """Whether this, among a command's inputs, is a model: by its name, or as an address or an nnpackage's folder."""
    if not Path(argument).is_dir():
        return kind_of(argument) == MODEL or argument.startswith(SCHEME)
    from strida.formats.nnpackage import MANIFEST

    return Path(argument, MANIFEST).exists()


def check_order(source: str, others: Iterable[str | Path | None]) -> None:
    """`source` should be the model, and `others` should not."""
    kind = kind_of(source)
    if kind in (PICTURE, ARRAYS, TEXT) or (Path(source).is_dir() and not is_model(source)):
        if model := next((other for other in others if other and kind_of(other) == MODEL), None):
            raise InputError(f"{source} and {model} are swapped: the model comes first")
        if kind == PICTURE:
            raise InputError(f"{source} is a picture, not a model; the model comes first")


def check_suffix(path: Path | None, content: str, *fitting: str) -> None:
    """Refuses to write `content` under a name that promises something else."""
    if path and kind_of(path) and path.suffix.lower() not in fitting and not path.is_dir():
        better = path.with_suffix(fitting[0] if fitting else "")
        raise InputError(f"{path} would be {content}, which {path.suffix} does not stand for; call it {better}")


def input_files(path: Path) -> list[Path]:
    """A file itself, or the pictures and NumPy files in and below a folder. Hidden ones do not count."""
    if not (path := path.expanduser()).is_dir():
        return [path]
    usable = {file: _holds_inputs(file) for file in _files_below(path, set())}
    if others := [str(file.relative_to(path)) for file, fits in usable.items() if not fits]:
        names = ", ".join(others[:_NAMED]) + (", ..." if others[_NAMED:] else "")
        terminal.note(f"Skipped {len(others)} file(s) in {path}, being neither pictures nor NumPy arrays: {names}")
    if not any(usable.values()):
        raise InputError(f"the folder {path} holds no pictures or NumPy files")
    return [file for file, fits in usable.items() if fits]


def _files_below(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())  # a link may lead back up
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in visited:
            yield from _files_below(entry, visited)


def _holds_inputs(file: Path) -> bool:
    """One that is named like an input counts even if it is damaged, so that the damage is reported."""
    if kind := kind_of(file):
        return kind in (PICTURE, ARRAYS)
    with file.open("rb") as opened:
        head = opened.read(1024)
    if head.startswith(b"\x93NUMPY") or (head.startswith(b"PK") and b".npy" in head):
        return True
    with suppress(ImportError, OSError):
        from PIL import Image

        with Image.open(file):
            return True
    return False
