"""TensorFlow's tensor lists, which Keras' recurrent layers leave behind as Flex operators.

A list is one tensor with its items along the first axis, so they all have one shape. Where the file leaves that
open, as it does for the batch, the list has no elements until the first item is stored and shows it.
"""

from __future__ import annotations

import numpy as np

from strida.formats.tflite.flex import flex_attributes
from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.operators.movement import AFTER_END
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import INT32, INT64, STRING, Array, DType, named

# By the numbers of TensorFlow's DataType.
_ITEM_TYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "object", 9: "int64"}
_ITEM_TYPES |= {10: "bool", 14: "bfloat16", 17: "uint16", 19: "float16", 22: "uint32", 23: "uint64"}


def _zero(dtype: DType) -> Array:
    return np.array("" if dtype == STRING else 0, dtype)


def _positions(op: Op, position: int) -> str:
    """Indices as a vector. A negative one is an error, where ONNX would count from the end."""
    indices = op.flat_integers(position)
    return op.node("Where", op.fold("Less", indices, ints(0)), ints(AFTER_END), indices)


def _reserved(op: Op, length: int | Value, item_shape: int) -> str:
    number = flex_attributes(op.options)["element_dtype"]
    if number not in _ITEM_TYPES:
        raise op.unsupported(f"lists of TensorFlow's type {number}")
    sizes = op.node("Max", op.flat_integers(item_shape), ints(0))  # -1 is an open size, or an open rank
    return op.node("Expand", _zero(named(_ITEM_TYPES[number])), op.vector(length, sizes))


def _holding(op: Op, items: str, like: str, dtype: DType) -> str:
    """The list with its items shaped as those of `like`: unchanged, unless it had no elements yet."""
    shape = op.vector(op.size(items, 0), op.sizes(like, 1))
    is_blank = op.node("Equal", op.node("Size", items), ints(0))
    missing = op.node("Where", is_blank, op.node("ReduceProd", shape), ints(0))
    return op.reshape(op.node("Concat", op.reshape(items, -1), op.node("Expand", _zero(dtype), missing), axis=0), shape)


def _resized(op: Op, items: str, length: Value) -> str:
    return op.node("Pad", items, op.vector(0, op.node("Sub", length, op.size(items, 0))), None, ints(0))


def _stored_at(op: Op, items: str, positions: str, new: str, dtype: DType, grows: bool) -> str:
    if grows:
        needed = op.node("ReduceMax", op.vector(op.size(items, 0), op.node("Add", positions, ints(1))))
        items = _resized(op, items, needed)
    return op.node("ScatterND", _holding(op, items, new, dtype), op.node("Unsqueeze", positions, ints(1)), new)


@translates("FlexTensorListReserve")
def reserve(op: Op) -> str:
    return _reserved(op, op.flat_integers(1), item_shape=0)


@translates("FlexEmptyTensorList")
def empty(op: Op) -> str:
    return _reserved(op, 0, item_shape=0)


@translates("FlexTensorListFromTensor", "FlexTensorListStack")
def same_tensor(op: Op) -> str:
    return op.stored(0)


@translates("FlexTensorListLength")
def length(op: Op) -> str:
    return op.cast(op.reshape(op.size(op.stored(0), 0)), INT32)


@translates("FlexTensorListResize")
def resize(op: Op) -> str:
    return _resized(op, op.stored(0), op.flat_integers(1))


@translates("FlexTensorListGetItem", "FlexTensorListGather")
def get(op: Op) -> str:
    positions = _positions(op, 1)
    return op.node("Gather", op.stored(0), op.reshape(positions) if op.name.endswith("Item") else positions)


@translates("FlexTensorListSetItem")
def set_item(op: Op) -> str:
    grows = bool(flex_attributes(op.options).get("resize_if_index_out_of_bounds"))
    item = op.node("Unsqueeze", op.stored(2), ints(0))
    return _stored_at(op, op.stored(0), _positions(op, 1), item, op.input(2).dtype, grows)


@translates("FlexTensorListScatter", "FlexTensorListScatterV2")
def scatter(op: Op) -> str:
    least = op.node("Max", op.flat_integers(3), ints(0)) if op.has(3) else 0
    return _stored_at(op, _reserved(op, least, 2), _positions(op, 1), op.stored(0), op.input(0).dtype, grows=True)


@translates("FlexTensorListScatterIntoExistingList")
def scatter_into(op: Op) -> str:
    return _stored_at(op, op.stored(0), _positions(op, 2), op.stored(1), op.input(1).dtype, grows=True)


@translates("FlexTensorListPushBack")
def push(op: Op) -> str:
    item = op.node("Unsqueeze", op.stored(1), ints(0))
    return op.node("Concat", _holding(op, op.stored(0), item, op.input(1).dtype), item, axis=0)


@translates("FlexTensorListPopBack")
def pop(op: Op) -> list[str]:
    return [op.slice(op.stored(0), 0, 0, -1), op.node("Gather", op.stored(0), np.array(-1, INT64))]


@translates("FlexTensorListConcat", "FlexTensorListConcatV2")
def concatenate(op: Op) -> list[str]:
    """The items joined along their first axis, and each one's size there."""
    items = op.stored(0)
    count, rows = op.size(items, 0), op.size(items, 1)
    return [op.reshape(items, op.node("Mul", count, rows), op.sizes(items, 2)), op.node("Expand", rows, count)]
