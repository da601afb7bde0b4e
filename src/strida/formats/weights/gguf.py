"""Reads GGUF files. The gguf package takes seconds over a vocabulary, which is only stepped over here until needed."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from strida.errors import ModelError, UnsupportedError
from strida.formats.files import Bytes, ModelFile
from strida.formats.weights.stored import Encoding, StoredTensor, check_extents, parsing

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MOST_AXES = 4
_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# By ggml's type number: a block's bytes and values.
_BLOCKS = {
    2: ("q4_0", 18, 32), 3: ("q4_1", 20, 32), 6: ("q5_0", 22, 32), 7: ("q5_1", 24, 32), 8: ("q8_0", 34, 32),
    9: ("q8_1", 36, 32), 10: ("q2_k", 84, 256), 11: ("q3_k", 110, 256), 12: ("q4_k", 144, 256),
    13: ("q5_k", 176, 256), 14: ("q6_k", 210, 256), 15: ("q8_k", 292, 256), 20: ("iq4_nl", 18, 32),
    23: ("iq4_xs", 136, 256), 34: ("tq1_0", 54, 256), 35: ("tq2_0", 66, 256), 39: ("mxfp4", 17, 32),
    40: ("nvfp4", 36, 64), 41: ("q1_0", 18, 128), 42: ("q2_0", 18, 64),
}  # fmt: skip
_ENCODINGS = {
    0: Encoding("float32", 4),
    1: Encoding("float16", 2),
    28: Encoding("float64", 8),
    30: Encoding("bfloat16", 2),
    **{24 + power: Encoding(f"int{8 << power}", 1 << power) for power in range(4)},
    **{number: Encoding(f"gguf:{name}", size, values) for number, (name, size, values) in _BLOCKS.items()},
}
_CODEBOOK_FORMATS = {16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S", 29: "IQ1_M"}


class _Cursor:
    def __init__(self, data: Bytes, position: int) -> None:
        self.data, self.position = data, position

    def advance(self, count: int) -> int:
        """Returns where it was."""
        if self.position + count > len(self.data):
            raise ValueError(f"its header runs past its {len(self.data)} bytes")
        self.position += count
        return self.position - count

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self.advance(count * struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def string(self) -> str:
        start = self.advance(self.integer("Q"))
        return self.data[start : self.position].decode()

    def string_ends(self, count: int) -> list[int]:
        """The loop that opening a file spends its time in."""
        data, position, length_at, ends = self.data, self.position, _LENGTH.unpack_from, []
        self.advance(count * _LENGTH.size)
        try:
            for _ in range(count):
                position += length_at(data, position)[0] + 8
                ends.append(position)
        except (struct.error, OverflowError):
            position = len(data) + 1
        self.advance(position - self.position)
        return ends

    def value(self, kind: int) -> Callable[[], Any]:
        """Steps over a value, and returns a function that decodes it."""
        if kind != _ARRAY:
            scalar = self.string() if kind == _STRING else self.numbers(_code(kind), 1)[0]
            return lambda: scalar
        kind, count = self.integer("I"), self.integer("Q")
        data, start = self.data, self.position
        if kind == _ARRAY:
            items = [self.value(kind) for _ in range(count)]
            return lambda: [item() for item in items]
        if kind == _STRING:
            self.string_ends(count)
            return cache(lambda: _Cursor(data, start).strings(count))
        self.advance(count * struct.calcsize(_code(kind)))
        return cache(lambda: list(_Cursor(data, start).numbers(_code(kind), count)))

    def strings(self, count: int) -> list[str]:
        """Some vocabularies hold tokens that are not UTF-8."""
        data, start, ends = self.data, self.position, self.string_ends(count)
        starts = [start, *ends]
        return [data[first + 8 : end].decode(errors="replace") for first, end in zip(starts, ends, strict=False)]


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"{kind} is no type of metadata")
    return _NUMBERS[kind]


class _Metadata(Mapping[str, Any]):
    def __init__(self, decoders: dict[str, Callable[[], Any]]) -> None:
        self._decoders = decoders

    def __getitem__(self, key: str) -> Any:
        return self._decoders[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._decoders

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoders)

    def __len__(self) -> int:
        return len(self._decoders)


class Contents(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: dict[str, StoredTensor]  # with the axes in NumPy's order
    paths: list[Path]


def part_names(name: str) -> list[str]:
    """The names of all the files of a split model, from that of any one."""
    if not (parts := _SPLIT_NAME.fullmatch(name)) or not int(parts["count"]):
        return [name]
    return [f"{parts['stem']}-{index + 1:05}-of-{parts['count']}.gguf" for index in range(int(parts["count"]))]


def read(path: Path) -> Contents:
    """With the other parts of a split model, which lie beside it."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    parts = [_read_part(each) for each in paths]
    metadata = parts[0].metadata
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise ModelError(f"{path} is one of {count} parts, whose names must end like -00001-of-00002.gguf")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(f"the parts of {path} hold {len(tensors)} tensors, not {count}; they do not belong together")
    return Contents(metadata, tensors, paths)


def _read_part(path: Path) -> Contents:
    data = ModelFile.open(path).data
    if data[: len(MAGIC)] != MAGIC:
        raise ModelError(f"{path} is not a GGUF file: it begins with {data[:24]!r}")
    cursor = _Cursor(data, len(MAGIC))
    with parsing(path):
        if (version := cursor.integer("I")) not in _VERSIONS:
            raise ValueError(f"it claims to be of version {version}; little-endian files of versions 2 and 3 are read")
        tensor_count, key_count = cursor.numbers("Q", 2)
        metadata = _Metadata({cursor.string(): cursor.value(cursor.integer("I")) for _ in range(key_count)})
        tensors = dict(_tensor(cursor, path) for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        data_start = cursor.position + -cursor.position % alignment
        tensors = {name: tensor._replace(start=data_start + tensor.start) for name, tensor in tensors.items()}
        check_extents(tensors, data_start, len(data), alignment)
    return Contents(metadata, tensors, [path])


def _tensor(cursor: _Cursor, path: Path) -> tuple[str, StoredTensor]:
    name, axes = cursor.string(), cursor.integer("I")
    if not 1 <= axes <= _MOST_AXES:
        raise ValueError(f'"{name}" has {axes} axes')
    shape, kind, start = cursor.numbers("Q", axes)[::-1], cursor.integer("I"), cursor.integer("Q")
    if kind in _CODEBOOK_FORMATS:
        raise UnsupportedError(
            f'{path} stores "{name}" as {_CODEBOOK_FORMATS[kind]}, which is not supported; choose a K-quant or IQ4 file'
        )
    if kind not in _ENCODINGS:
        raise ValueError(f'"{name}" has the unknown type {kind}')
    if shape[-1] % _ENCODINGS[kind].block_values:
        raise ValueError(f'the rows of "{name}" are not whole blocks')
    return name, StoredTensor(cursor.data, start, shape, _ENCODINGS[kind])
