"""The attributes of a Flex operator. Its options are a list of its name and TensorFlow's serialised NodeDef."""

from __future__ import annotations

from typing import Any

from flatbuffers import flexbuffers
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

_ATTRIBUTES, _KEY, _VALUE = 5, 1, 2  # field numbers: of NodeDef's map, and within an entry of it


def _fields(message: bytes) -> list[tuple[int, Any]]:
    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(message))]


def flex_attributes(options: bytes) -> dict[str, Any]:
    """Integers, booleans and types come as numbers, and the other kinds as bytes."""
    definition = bytes(flexbuffers.GetRoot(options).AsVector[1].AsStringBytes)
    entries = [dict(_fields(entry)) for number, entry in _fields(definition) if number == _ATTRIBUTES]
    return {entry[_KEY].decode(): value for entry in entries for _, value in _fields(entry[_VALUE])}
