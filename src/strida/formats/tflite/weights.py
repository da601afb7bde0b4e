"""Turns the bytes of a constant tensor into an array: plain, packed, in GGML blocks, or sparse."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from circle_schema.v0_10.circle.DimensionType import DimensionType

from strida.errors import ModelError
from strida.formats.tflite.model import Quantization, Tensor
from strida.formats.tflite.schema import enum_names, tables, vector, view_as
from strida.ir.dtypes import FLOAT32, STRING, Array

_PACKED_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}
_GGML_BLOCK = 32  # values that share one float16 scale
_GGML_PAYLOAD = {"GGML_Q4_0": 16, "GGML_Q8_0": 32}  # bytes after that scale


def fill(tensor: Tensor, raw: Array, sparsity: Any) -> None:
    """Gives `tensor` its data from the bytes `raw`."""
    shape = tensor.default_shape
    tensor.shape, tensor.has_rank = shape, True
    if tensor.type_name in _GGML_PAYLOAD:
        tensor.data, tensor.quantization = _ggml_blocks(tensor, raw)
    elif tensor.dtype == STRING:
        tensor.data = _strings(tensor, raw)
    elif sparsity is not None:
        tensor.check_fits_in_memory()
        tensor.data = _densified(tensor, raw, sparsity)
    else:
        shape = (*shape, 2) if tensor.is_complex else shape
        tensor.data = _values(tensor, raw, math.prod(shape)).reshape(shape)


def _expect_bytes(tensor: Tensor, raw: Array, expected: int) -> None:
    if raw.size != expected:
        described = f"{tensor.type_name} {list(tensor.default_shape)}"
        raise ModelError(f'the weight "{tensor.name}" has {raw.size} bytes, but {described} takes {expected}')


def _values(tensor: Tensor, raw: Array, count: int) -> Array:
    bits = _PACKED_BITS.get(tensor.type_name, 8 * tensor.dtype.itemsize)
    _expect_bytes(tensor, raw, (count * bits + 7) // 8)
    if bits >= 8:
        return np.require(raw.view(tensor.dtype), requirements="A")  # a view of the file, unless it is misaligned
    # Each field goes to the top of a byte and back down, which extends its sign. The lowest bits come first.
    raised = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    fields = (raised if tensor.type_name == "UINT4" else raised.view(np.int8)) >> (8 - bits)
    return fields.reshape(-1)[:count].astype(tensor.dtype)


def _strings(tensor: Tensor, raw: Array) -> Array:
    """Their number, then where each begins and the last ends, then the text."""
    count, data = math.prod(tensor.default_shape), raw.tobytes()
    stored, *bounds = np.frombuffer(data, "<i4", count + 2).tolist() if count else (0, 0)
    if stored != count or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(data):
        raise ModelError(f'the strings of "{tensor.name}" do not fit its shape or its {len(data)} bytes')
    texts = [data[start:end].decode(errors="surrogateescape") for start, end in itertools.pairwise(bounds)]
    return np.array(texts, STRING).reshape(tensor.default_shape)


def _ggml_blocks(tensor: Tensor, raw: Array) -> tuple[Array, Quantization]:
    *rows, columns = shape = tensor.default_shape
    block_bytes = 2 + _GGML_PAYLOAD[tensor.type_name]
    _expect_bytes(tensor, raw, math.prod(shape) // _GGML_BLOCK * block_bytes)
    blocks = raw.reshape(*rows, columns // _GGML_BLOCK, block_bytes)
    scale, payload = blocks[..., :2].view(np.float16)[..., 0].astype(FLOAT32), blocks[..., 2:]
    if tensor.type_name == "GGML_Q4_0":  # the low halves of the bytes are the first 16 values, each stored plus 8
        payload = np.concatenate([payload & 15, payload >> 4], axis=-1).view(np.int8) - 8
    quantization = Quantization(scale, np.zeros(scale.shape, tensor.dtype), len(rows), _GGML_BLOCK)
    return payload.astype(tensor.dtype).reshape(shape), quantization


def _densified(tensor: Tensor, raw: Array, sparsity: Any) -> Array:
    """The file stores a tree with one level per axis and then one per block axis, each dense or compressed."""
    shape, order = tensor.default_shape, vector(sparsity, "TraversalOrder").tolist()
    blocked_axes = vector(sparsity, "BlockMap").tolist()
    levels = tables(sparsity, "DimMetadata")
    paths = np.zeros((1, 0), np.int64)  # for each node of the current level, its index at every level so far
    for level in levels:
        if level.Format() == DimensionType.DENSE:
            if len(paths) * level.DenseSize() > math.prod(shape):
                raise ModelError(f'the sparse weight "{tensor.name}" has more values than {list(shape)} holds')
            children = np.full(len(paths), level.DenseSize())
            indices = np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            children = np.diff(_index_vector(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
            if len(children) != len(paths) or children.sum() != len(indices):
                raise ModelError(f'the segments of the sparse weight "{tensor.name}" do not match its indices')
        paths = np.column_stack([paths.repeat(children, axis=0), indices])
    position = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(blocked_axes):
        depth = order.index(len(shape) + block)
        position[axis] = position[axis] * levels[depth].DenseSize() + paths[:, depth]
    dense = np.zeros(math.prod(shape), tensor.dtype)
    dense[np.ravel_multi_index(position, shape)] = _values(tensor, raw, len(paths))
    return dense.reshape(shape)


def _index_vector(kind: int, table: Any) -> Array:
    return vector(view_as(enum_names("SparseIndexVector")[kind], table), "Values").astype(np.int64)
