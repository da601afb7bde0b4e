"""Reads a model's inputs from the files named on the command line, and writes its outputs."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strida import tools
from strida.cli import paths, terminal
from strida.cli.options import parse_sizes
from strida.cli.pictures import Normalization, fit_picture
from strida.errors import InputError
from strida.ir.dtypes import STRING, Array
from strida.runtime.model import Model
from strida.tools.samples import known_sizes
from strida.tools.units import shape_text


class InputReader:
    """Turns files into inputs for one model."""

    def __init__(
        self, model: Model, sizes: Sequence[str] | None, mean: str | None, std: str | None, seed: int = 0
    ) -> None:
        self.model, self.sizes, self.seed = model, parse_sizes(sizes), seed
        self.normalization = Normalization.parse(mean, std)
        self.infos = {info.name: info for info in model.inputs}
        self._made: list[str] = []  # what the last note named

    def calls(self, arguments: Sequence[str]) -> dict[str, list[str]] | None:
        """The arguments for each file of a folder, or of several files for one input. None if there is one call."""
        split = [self._split(argument) for argument in arguments]
        unnamed = [place for place, (name, _) in enumerate(split) if name is None]
        varying = [place for place, (_, path) in enumerate(split) if path.is_dir()]
        if len(unnamed) > 1 and len(self.infos.keys() - {name for name, _ in split}) == 1:
            varying = sorted({*varying, *unnamed})
        elif len(varying) > 1:
            raise InputError("only one input can come from a folder; put each call's inputs in an .npz file")
        calls = {}
        for place in varying:
            name, path = split[place]
            for file in paths.input_files(path):
                own = str(file) if name is None else f"{name}={file}"
                calls[str(file)] = [
                    own if at == place else each
                    for at, each in enumerate(arguments)
                    if at == place or at not in varying
                ]
        return calls or None

    def complete(self, arguments: Sequence[str] | None) -> dict[str, Any]:
        """What `read` gives, with the other inputs made up."""
        given = self.read(arguments or ())
        inputs = tools.make_inputs(self.model, given, sizes=self.sizes, seed=self.seed)
        made = [self._describe(name, x) for name, x in inputs.items() if name not in given]
        if made and made != self._made:
            self._made = made
            terminal.note(f"Made up: {', '.join(made[:6])}{f' and {len(made) - 6} more' if made[6:] else ''}")
        return inputs

    def _describe(self, name: str, value: Any) -> str:
        """With the names of the open sizes, which are what --size takes."""
        pairs = zip(self.infos[name].shape or (), getattr(value, "shape", ()), strict=False)
        return f"{name} {shape_text(f'{size}={actual}' if isinstance(size, str) else size for size, actual in pairs)}"

    def read(self, arguments: Sequence[str]) -> dict[str, Array]:
        """A file without a name goes to the first input that has no value yet."""
        inputs: dict[str, Array] = {}
        for name, path in sorted(map(self._split, arguments), key=lambda pair: pair[0] is None):
            for key, array in self._arrays(path, name, [each for each in self.infos if each not in inputs]):
                if key in inputs:
                    raise InputError(f"the input {key!r} is given twice")
                inputs[key] = array
        return inputs

    def _split(self, argument: str) -> tuple[str | None, Path]:
        name, equals, path = argument.partition("=")
        if not equals or (name not in self.infos and Path(argument).exists()):
            return None, Path(argument).expanduser()
        self._check_name(name)
        return name, Path(path).expanduser()

    def _check_name(self, name: str, where: str = "") -> None:
        if name not in self.infos:
            takes = ", ".join(map(repr, self.infos)) or "none"
            raise InputError(f"the model has no input {name!r}{where}; it takes {takes}")

    def _arrays(self, path: Path, name: str | None, free: Sequence[str]) -> Iterator[tuple[str, Array]]:
        stored = _load(path)
        if stored is None and (kind := paths.kind_of(path)) in (paths.MODEL, paths.TEXT):
            advice = "; labels go after --labels" if kind == paths.TEXT else ""
            raise InputError(f"cannot read the picture or arrays in {path}, which is {kind}{advice}")
        if name is None and not free:
            raise InputError(f"the model takes {len(self.infos)} input(s), so there is none left for {path}")
        if stored is None:
            info = self.infos[name or free[0]]
            sizes = known_sizes(self.model, {}, self.sizes)
            yield info.name, fit_picture(path, info, sizes, self.normalization, self.model.metadata)
        elif name is not None:
            if name not in stored and len(stored) != 1:
                raise InputError(f"{path} has no array {name!r}; it has {', '.join(map(repr, stored)) or 'none'}")
            yield name, stored[name] if name in stored else next(iter(stored.values()))
        else:
            by_position = {f"arr_{position}": each for position, each in enumerate(free)}  # as np.savez names them
            for key, array in stored.items():
                key = key if key in self.infos else by_position.get(key, key)
                self._check_name(key, f", which {path} holds")
                yield key, array


def _load(path: Path) -> dict[str, Array] | None:
    """The arrays in a NumPy file, or None if it is another kind of file. Pickles are never loaded."""
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            return None
        file.seek(0)
        try:
            content = np.load(file, allow_pickle=False)
            return {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read the arrays in {path}: {error}") from error


def flattened(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """With the items of a sequence as NAME.0, NAME.1 and so on, a map's as NAME.KEY, and no empty optionals.

    Maps with the same keys, such as a classifier gives for its rows, make a column for each key.
    """
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, dict):
            arrays |= {f"{name}.{key}": _column([item]).reshape(()) for key, item in value.items()}
        elif isinstance(value, list) and value and all(_has_keys_of(row, value[0]) for row in value):
            arrays |= {f"{name}.{key}": _column([row[key] for row in value]) for key in value[0]}
        elif isinstance(value, list):
            arrays |= flattened({f"{name}.{position}": item for position, item in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays


def _has_keys_of(row: Any, first: Any) -> bool:
    return isinstance(row, dict) and row.keys() == first.keys()


def _column(values: list[Any]) -> Array:
    return np.array(values, STRING if isinstance(values[0], str) else None)


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. np.savez takes the names as keywords, which fails for one such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array), allow_pickle=False)


def storable(array: Array) -> Array:
    """In a type of NumPy's own. float32 holds every value of bfloat16 and the narrow types."""
    if array.dtype == STRING:
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
