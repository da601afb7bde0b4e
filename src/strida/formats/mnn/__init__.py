"""MNN's .mnn files, translated into ONNX operators."""

import struct
from collections.abc import Mapping, Sequence

from strida.formats.files import Bytes, ModelFile
from strida.ir.graph import Graph

_OPS_SLOT, _TENSOR_NAMES_SLOT = 3, 7


def recognises(data: Bytes) -> bool:
    """The format has no signature, so this looks for a root table with a list of operators and one of names."""

    def number(code: str, position: int) -> int:
        if not 0 <= position <= len(data) - struct.calcsize(code):
            raise IndexError(position)
        return int(struct.unpack_from(code, data, position)[0])

    def follow(position: int) -> int:
        distance = number("<I", position)
        if distance == 0 or (position + distance) % 4:
            raise IndexError(position)
        return position + distance

    def field_offsets(table: int) -> list[int]:
        vtable = table - number("<i", table)
        size, table_size = number("<H", vtable), number("<H", vtable + 2)
        offsets = [number("<H", vtable + entry) for entry in range(4, min(size, 64), 2)]
        if size % 2 or not 4 < size <= 64 or any(offset and not 4 <= offset < table_size for offset in offsets):
            raise IndexError(table)
        return offsets

    def first_item(table: int, slot: int) -> int:
        offset = field_offsets(table)[slot]
        vector = follow(table + offset)
        if not offset or not 0 < number("<I", vector) <= (len(data) - vector) // 4:
            raise IndexError(slot)
        return follow(vector + 4)

    try:
        net = follow(0)
        field_offsets(first_item(net, _OPS_SLOT))
        name = first_item(net, _TENSOR_NAMES_SLOT)
        return number("B", name + 4 + number("<I", name)) == 0  # a string ends with a zero byte
    except IndexError:
        return False


def read(file: ModelFile, shapes: Mapping[str, Sequence[int | str]] | None = None) -> Graph:
    """`shapes` replaces those that the file declares, by input name. A name among the sizes leaves one open."""
    from strida.formats.mnn import reader  # it loads onnx, which files of other formats may not need

    return reader.read(file, shapes or {})
