"""Reads what a model says about itself: the TFLITE_METADATA flatbuffer, and the zip of files that ends the model."""

from __future__ import annotations

import contextlib
import io
import json
import struct
import zipfile
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from strida.formats.files import Bytes

_ZIP_REACH = 32 << 20  # bytes at the end of the file in which the labels are looked for, and the most they unpack to
_TEXTS = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}  # by their slots in the root table
_LABEL_FILES = (2, 3)  # those that name the positions along an axis, and those that name a tensor's values
_IMAGE, _NORMALIZATION = 2, 1  # among the kinds of content, and of processing


class _Slot(IntEnum):
    """Where the schema puts each field in its table."""

    MODEL_SUBGRAPHS = 3
    SUBGRAPH_INPUTS = 2
    SUBGRAPH_OUTPUTS = 3
    TENSOR_CONTENT = 3
    TENSOR_PROCESSING = 4
    TENSOR_FILES = 6
    FILE_NAME = 0
    FILE_KIND = 2
    UNION_KIND = 0
    UNION_MEMBER = 1
    MEAN = 0
    STD = 1


class _Table:
    """A table of a flatbuffer that has no generated accessors. `link` is the place of the offset that leads to it."""

    def __init__(self, data: bytes, link: int) -> None:
        self.data = data
        self.start = link + self._number("I", link)

    def _number(self, code: str, place: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, place)[0])

    def _field(self, slot: int) -> int:
        """Its place, or 0 if it is absent."""
        layout, entry = self.start - self._number("i", self.start), 4 + 2 * slot
        offset = self._number("H", layout + entry) if entry < self._number("H", layout) else 0
        return offset and self.start + offset

    def _items(self, slot: int, size: int) -> range:
        """The places of a vector's items."""
        if not (link := self._field(slot)):
            return range(0)
        head = link + self._number("I", link)
        end = head + 4 + size * self._number("I", head)
        if end > len(self.data):
            raise ValueError("a vector runs past the end")
        return range(head + 4, end, size)

    def byte(self, slot: int) -> int:
        return (place := self._field(slot)) and self.data[place]

    def raw(self, slot: int, size: int = 1) -> bytes:
        places = self._items(slot, size)
        return self.data[places.start : places.stop]

    def text(self, slot: int) -> str:
        return self.raw(slot).decode(errors="replace")

    def table(self, slot: int) -> _Table | None:
        return _Table(self.data, link) if (link := self._field(slot)) else None

    def tables(self, slot: int) -> list[_Table]:
        return [_Table(self.data, link) for link in self._items(slot, 4)]


def described(flatbuffer: bytes, file: Bytes, subgraph: int) -> dict[str, str]:
    """The entries of `Graph.metadata`. The model runs without them, so those that are damaged are left out."""
    entries: dict[str, str] = {}
    for part in (_texts(flatbuffer), _normalization(flatbuffer, subgraph), _labels(flatbuffer, subgraph, file)):
        with contextlib.suppress(Exception):  # struct, zipfile and zlib raise errors with no common base
            entries |= dict(part)
    return entries


def _texts(flatbuffer: bytes) -> Iterator[tuple[str, str]]:
    root = _Table(flatbuffer, 0)
    yield from ((key, text) for key, slot in _TEXTS.items() if (text := root.text(slot)))


def _tensors(flatbuffer: bytes, subgraph: int, side: _Slot) -> list[_Table]:
    subgraphs = _Table(flatbuffer, 0).tables(_Slot.MODEL_SUBGRAPHS)
    return subgraphs[subgraph].tables(side) if subgraph < len(subgraphs) else []


def _normalization(flatbuffer: bytes, subgraph: int) -> Iterator[tuple[str, str]]:
    """Of the first input that is a picture."""
    for tensor in _tensors(flatbuffer, subgraph, _Slot.SUBGRAPH_INPUTS):
        content = tensor.table(_Slot.TENSOR_CONTENT)
        if content is None or content.byte(_Slot.UNION_KIND) != _IMAGE:
            continue
        for step in tensor.tables(_Slot.TENSOR_PROCESSING):
            if step.byte(_Slot.UNION_KIND) == _NORMALIZATION and (options := step.table(_Slot.UNION_MEMBER)):
                mean, std = (np.frombuffer(options.raw(slot, 4), "<f4") for slot in (_Slot.MEAN, _Slot.STD))
                if mean.size and std.size and std.all():
                    for key, values in (("mean", mean), ("std", std)):  # with as few digits as float32 needs
                        yield key, json.dumps([float(str(value)) for value in values], allow_nan=False)
                return
        return


def _labels(flatbuffer: bytes, subgraph: int, file: Bytes) -> Iterator[tuple[str, str]]:
    """Of the first output that has any. Its further label files are translations."""
    for tensor in _tensors(flatbuffer, subgraph, _Slot.SUBGRAPH_OUTPUTS):
        for entry in tensor.tables(_Slot.TENSOR_FILES):
            if entry.byte(_Slot.FILE_KIND) in _LABEL_FILES:
                with zipfile.ZipFile(io.BytesIO(file[-_ZIP_REACH:])) as archive:
                    member = archive.getinfo(entry.text(_Slot.FILE_NAME))
                    content = archive.open(member).read(_ZIP_REACH) if member.file_size <= _ZIP_REACH else b""
                if lines := content.splitlines():
                    yield "labels", b"\n".join(lines).decode("utf-8-sig", errors="replace")
                return
