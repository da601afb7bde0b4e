"""A trainer's state as a safetensors file."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from strida.errors import InputError, ModelError, UnsupportedError, how_to_install
from strida.ir.dtypes import Array

_KEY, _VERSION = "strida.checkpoint", 1


@dataclass
class Position:
    """How far `fit` is."""

    epochs: int = 0  # that are complete
    epoch_start: int | None = None  # the batches that had been seen when the one that is under way began


def write(path: Path, state: Mapping[str, Array], position: Position) -> None:
    """Replaces `path` in one step, so that a failure leaves the last checkpoint whole."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    safetensors = _library()
    try:
        safetensors.numpy.save_file(dict(state), draft, {_KEY: json.dumps({"version": _VERSION, **asdict(position)})})
        draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, expected: Mapping[str, Array]) -> tuple[dict[str, Array], Position]:
    safetensors = _library()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            notes = json.loads((file.metadata() or {})[_KEY])
            if (version := notes.pop("version")) != _VERSION:
                raise ModelError(f"{path} is a checkpoint of version {version}, which needs a newer Strida")
            state, position = {name: file.get_tensor(name) for name in file.keys()}, Position(**notes)  # noqa: SIM118
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a whole checkpoint of a trainer ({error})") from error
    shapes, wanted = ({name: x.shape for name, x in each.items()} for each in (state, expected))
    if odd := sorted(name for name in shapes.keys() | wanted.keys() if shapes.get(name) != wanted.get(name)):
        found, needed = (list(each[odd[0]]) if odd[0] in each else "absent" for each in (shapes, wanted))
        raise InputError(f"{path} is of other weights or another optimiser: {odd[0]!r} is {found} there, not {needed}")
    return state, position


def _library() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise UnsupportedError(f"checkpoints need safetensors; {how_to_install('train')}") from error
    return safetensors
