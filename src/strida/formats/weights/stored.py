"""A tensor as it lies in a file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from strida.errors import ModelError
from strida.formats.files import Bytes
from strida.ir.dtypes import Array, named


class Encoding(NamedTuple):
    """An element type, or a format of blocks as DequantizePacked names it."""

    name: str
    block_bytes: int
    block_values: int = 1


class StoredTensor(NamedTuple):
    file: Bytes
    start: int
    shape: tuple[int, ...]
    encoding: Encoding

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) // self.encoding.block_values * self.encoding.block_bytes

    @property
    def format(self) -> str | None:
        return self.encoding.name if self.encoding.block_values > 1 else None

    def view(self) -> Array:
        """Blocks come as bytes, with one row of them for each row of values."""
        data = np.frombuffer(self.file, np.uint8, self.end - self.start, self.start)
        if self.format:
            return data.reshape(*self.shape[:-1], -1)
        return data.view(named(self.encoding.name)).reshape(self.shape)


def check_extents(tensors: dict[str, StoredTensor], data_start: int, size: int, alignment: int = 1) -> None:
    """Both formats lay tensors end to end, so a gap or an overlap shows a wrong offset, size or type."""
    position = data_start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != position:
            raise ValueError(f'"{name}" starts at byte {tensor.start}, not {position}')
        if tensor.end > size:
            raise ValueError(f'"{name}" ends at byte {tensor.end} of {size}')
        position = tensor.end + -tensor.end % alignment
    if position < size:
        raise ValueError(f"its last {size - position} bytes belong to no tensor")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from error
