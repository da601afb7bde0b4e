"""Decodes stored tensors: constants, external data, and compressed convolution weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op
from strida.formats.mnn.schema import DATA_TYPES, Layout
from strida.formats.mnn.values import Value
from strida.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType, named
from strida.limits import check_fits_in_memory

_RUNTIME_DTYPES = {
    **dict.fromkeys(["FLOAT", "DOUBLE", "HALF", "BFLOAT16"], FLOAT32),
    **dict.fromkeys(["INT32", "INT64", "BOOL", "QINT32"], INT32),
    **dict.fromkeys(["UINT8", "QUINT8"], UINT8),
    **dict.fromkeys(["INT8", "QINT8"], INT8),
}
_BLOB_FIELDS = {FLOAT32: "float32s", INT32: "int32s", UINT8: "uint8s", INT8: "int8s"}
_HALF_TYPES = {"HALF": "float16", "BFLOAT16": "bfloat16"}

_DENSE, _SPARSE, _FLOAT16, _RAW_INT8 = 1, 2, 3, 4  # IDSTQuan.type
_MOST_WEIGHTS = 2**31  # MNN counts them in an int; a sparse encoding could claim any number


def runtime_dtype(code: int) -> DType:
    """The type in which MNN computes with values of this DataType."""
    name = DATA_TYPES.get(code, str(code))
    if name not in _RUNTIME_DTYPES:
        raise UnsupportedError(f"the data type {name} is not supported")
    return _RUNTIME_DTYPES[name]


def stored(op: Op, *inline: Array) -> list[Array]:
    """The operator's arrays: the `inline` ones, or their replacements from the weights file."""
    if not len(op.params.external):
        return list(inline)
    file = op.scope.model.file
    location = op.record.externalPath or f"{file.path.name if file.path else '<model>'}.weight"
    data = file.neighbour(location)
    position, *lengths = op.params.external.tolist()
    arrays = list(inline)
    for index, length in enumerate(lengths[: len(arrays)]):
        if position < 0 or length < 0 or position + length > len(data):
            raise ModelError(f'its weights lie outside "{location}", which may be truncated')
        if length:
            arrays[index] = np.frombuffer(data, inline[index].dtype, length // inline[index].itemsize, position)
        position += length
    return arrays


def shaped(array: Array, shape: Sequence[int]) -> Array:
    """Checks a stored array's size. One size may be -1."""
    known = math.prod(size for size in shape if size != -1)
    fits = known > 0 and array.size > 0 and array.size % known == 0 if -1 in shape else array.size == known
    if not fits or min(shape, default=0) < -1:
        raise ModelError(f"it stores {array.size} values for the shape {list(shape)}")
    return array.reshape(shape)


def along_channels(x: Value, numbers: Array) -> Array:
    """One number for each channel of `x`, or one for all, shaped to broadcast."""
    return shaped(numbers, [] if numbers.size == 1 else [-1] + [1] * (x.rank - 2))


def blob(g: Emitter, op: Op) -> Value:
    params, type_name = op.params, DATA_TYPES.get(op.params.dataType)
    dtype, dims, layout = runtime_dtype(params.dataType), params.dims.tolist(), Layout(params.dataFormat)
    if type_name in _HALF_TYPES:
        array = stored(op, params.uint8s)[0].view(named(_HALF_TYPES[type_name]))
    elif len(params.int64s):
        array = params.int64s.clip(-(2**31), 2**31 - 1).astype(INT32)
    else:
        (array,) = stored(op, getattr(params, _BLOB_FIELDS[dtype]))
    if layout == Layout.NC4HW4 and len(dims) > 1:
        array = _unpacked_channels(array, dims)
    return g.cast(g.constant(shaped(array, dims), layout=layout), dtype)


def _unpacked_channels(array: Array, dims: list[int]) -> Array:
    batch, channels, area = dims[0], dims[1], math.prod(dims[2:])
    blocks = -(-channels // 4)
    packed = shaped(array, (blocks, batch, area, 4))
    return packed.transpose(1, 0, 3, 2).reshape(batch, blocks * 4, area)[:, :channels]


def convolution_weights(g: Emitter, op: Op, shape: Sequence[int]) -> tuple[Value, Array]:
    """The float32 weights, which stay compressed in the graph, and the bias."""
    params, packing = op.params, op.params.quanParameter
    if not packing:
        weights, bias = stored(op, params.weight, params.bias)
        return g.constant(shaped(weights, shape)), bias
    scales = packing.alphaFp16 if packing.scaleStorage == 1 else packing.alpha
    buffer, scales, bias, positions = stored(op, packing.buffer, scales, params.bias, packing.index)
    if len(positions):
        weights = np.zeros(_checked_count(packing.weightSize, FLOAT32), FLOAT32)
        weights[positions] = scales
        return g.constant(shaped(weights, shape)), bias
    if packing.type == _FLOAT16:
        return g.cast(g.constant(shaped(buffer.view("<f2"), shape)), FLOAT32), bias
    steps, offsets = _steps_and_offsets(packing, scales.astype(FLOAT32))
    return dequantized(g, shaped(_codes(packing, buffer, steps, offsets), shape), steps, offsets), bias


def _steps_and_offsets(packing: Record, scales: Array) -> tuple[Array, Array]:
    """For each group of weights, such that weight = code * step + offset."""
    old_asymmetric = packing.type == _RAW_INT8 and packing.aMin == 0 and packing.quantScale == 0
    if not (packing.has_scaleInt or old_asymmetric):
        scales = scales * np.float32(packing.quantScale)
    if not (packing.readType or old_asymmetric):
        return shaped(scales, [-1]), np.zeros_like(scales)
    lows, steps = shaped(scales, [-1, 2]).T
    lowest_code = min(packing.aMin or -128, 0)
    return steps.copy(), lows - lowest_code * steps


def _checked_count(count: int, dtype: DType) -> int:
    if count >= _MOST_WEIGHTS:
        raise ModelError(f"it claims to have {count} weights")
    check_fits_in_memory("weights", [count], dtype)
    return count


class _Stream:
    """Reads the consecutive parts of a compressed buffer."""

    def __init__(self, data: Array) -> None:
        self._rest = data

    def array(self, dtype: str, count: int) -> Array:
        size = count * np.dtype(dtype).itemsize
        if size > len(self._rest):
            raise ModelError("its compressed weights are cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.view(dtype)

    def number(self, dtype: str) -> int:
        return int(self.array(dtype, 1)[0])

    def bit_fields(self, width: int, count: int) -> Array:
        if not 1 <= width <= 8:
            raise ModelError(f"its compressed weights have fields of {width} bits")
        data = self.array("u1", (width * count + 7) // 8)
        if 8 % width == 0:
            shifts = np.arange(8 - width, -1, -width, dtype=UINT8)
            return np.ravel((data[:, None] >> shifts) & (2**width - 1))[:count]
        bits = np.unpackbits(data, count=width * count).reshape(count, width)
        return np.packbits(bits, axis=1).ravel() >> (8 - width)

    def table_entries(self, count: int) -> Array:
        table = np.sort(self.array("i1", self.number("u1") or 256))
        index_bits = max(1, (len(table) - 1).bit_length())
        return table.take(self.bit_fields(index_bits, count))


def _codes(packing: Record, buffer: Array, steps: Array, offsets: Array) -> Array:
    if packing.type == _RAW_INT8:
        return buffer.view(INT8)
    if packing.type not in (_DENSE, _SPARSE):
        raise UnsupportedError(f"weight encoding {packing.type} is not supported")
    stream = _Stream(buffer)
    sizes = stream.array("<u4" if packing.shapeInt32 else "<u2", stream.number("u1"))
    count = _checked_count(math.prod(sizes.tolist()), INT8)
    if packing.type == _DENSE:
        return stream.table_entries(count)
    entries = stream.number("<u4")
    positions = np.cumsum(stream.bit_fields(stream.number("u1"), entries), dtype=np.int64)
    codes = np.repeat(_zero_codes(steps, offsets).clip(-128, 127).astype(INT8), count // len(steps))
    codes[positions] = stream.table_entries(entries)
    return codes


def _zero_codes(steps: Array, offsets: Array) -> Array:
    """The code of each group that comes closest to a real zero."""
    return np.asarray(np.rint(np.divide(-offsets, steps, out=np.zeros_like(steps), where=steps != 0)))


def dequantized(g: Emitter, codes: Array, steps: Array, offsets: Array) -> Value:
    """Codes times steps plus offsets, where each step covers an equal run of consecutive codes."""
    shape, run = codes.shape, shaped(codes, [len(steps), -1]).shape[1]
    dtype, limit = (named("int4"), 8) if codes.min() >= -8 and codes.max() < 8 else (INT8, 128)
    zeros = _zero_codes(steps, offsets)
    whole = bool(np.all((zeros >= -limit) & (zeros < limit) & (np.abs(zeros * steps + offsets) <= 1e-5 * abs(steps))))

    if len(steps) == shape[0]:
        group_shape, attributes = [-1], {"axis": 0}
    elif len(steps) % shape[0] == 0:
        codes, group_shape, attributes = codes.reshape(shape[0], -1), [shape[0], -1], {"axis": 1, "block_size": run}
    else:
        codes, group_shape, attributes = codes.reshape(-1, run), [-1], {"axis": 0}
    # Zero points of 0 are written too: onnxruntime's mode for exact 8-bit sums fails without them.
    zero_points = np.where(whole, zeros, 0).astype(INT8).astype(dtype).reshape(group_shape)
    codes = codes.astype(dtype, copy=False)
    weights = g.node("DequantizeLinear", codes, steps.reshape(group_shape), zero_points, **attributes)
    if not whole:
        if "block_size" in attributes:
            weights = g.reshape(weights, [len(steps), run])
        weights = g.node("Add", weights, offsets.reshape([-1] + [1] * (weights.rank - 1)))
    return g.reshape(weights, shape)
