"""Operators that read or write at positions given by data."""

from __future__ import annotations

import numpy as np

from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.operators.elementwise import choose
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, is_float


def _look_up(op: Op, table: int, indices: int, axis: int) -> str:
    """A Gather. A quantised table that gives floats is dequantised afterwards where ONNX can say that."""
    tensor, rows = op.input(table), op.stored(indices)
    if tensor.quantization is None or not is_float(op.output.dtype):
        return op.node("Gather", op.stored(table), rows, axis=axis)
    stored, quantization = op.stored_weights(table)
    if quantization and tensor.dtype.kind in "iu" and quantization.axis is None:
        y = op.dequantize(op.node("Gather", stored, rows, axis=axis), quantization)
    elif quantization and tensor.dtype.kind in "iu" and quantization.axis == axis == 0 and not quantization.block_size:
        flat = op.reshape(rows, -1)
        parts = (op.node("Gather", part, flat) for part in (stored, quantization.scale, quantization.zero_point))
        y = op.reshape(op.node("DequantizeLinear", *parts, axis=0), op.sizes(rows), op.sizes(stored, 1))
    else:
        y = op.node("Gather", op.dequantize(stored, quantization), rows, axis=axis)
    return y if op.output.dtype == FLOAT32 else op.cast(y, op.output.dtype)


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(op: Op) -> str:
    return _look_up(op, table=1, indices=0, axis=0)


@translates("GATHER")
def gather(op: Op) -> str:
    axis, batch = op.options.Axis(), op.options.BatchDims()
    rank, index_rank = op.input(0).rank, op.input(1).rank
    batch += index_rank if batch < 0 else 0
    if batch == 0:
        return _look_up(op, table=0, indices=1, axis=axis)
    # GatherND indexes the axis right after the batch, so the axes in between go behind it and then come back.
    axis += rank if axis < 0 else 0
    x = op.transpose(op.stored(0), *range(batch), axis, *range(batch, axis), *range(axis + 1, rank))
    y = op.node("GatherND", x, op.node("Unsqueeze", op.integers(1), ints(-1)), batch_dims=batch)
    behind, end = index_rank + axis - batch, index_rank + rank - batch - 1
    return op.transpose(y, *range(batch), *range(index_rank, behind), *range(batch, index_rank), *range(behind, end))


@translates("GATHER_ND")
def gather_nd(op: Op) -> str:
    return op.node("GatherND", op.stored(0), op.integers(1))


@translates("SCATTER_ND")
def scatter_nd(op: Op) -> str:
    zeros = op.node("Expand", np.zeros((), op.output.dtype), op.integers(2))
    return op.node("ScatterND", zeros, op.integers(0), op.stored(1), reduction="add")


@translates("SPARSE_TO_DENSE")
def sparse_to_dense(op: Op) -> str:
    positions = op.integers(0) if op.input(0).rank == 2 else op.reshape(op.integers(0), -1, 1)
    values = op.node("Expand", op.stored(2), op.size(positions, 0))
    return op.node("ScatterND", op.node("Expand", op.stored(3), op.integers(1)), positions, values)


@translates("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(op: Op) -> str:
    x, update = op.stored(0), op.stored(1)
    # Trailing axes that are replaced whole need no indices.
    pairs = enumerate(zip(op.input(0).shape, op.input(1).shape, strict=True))
    depth = max((axis + 1 for axis, (whole, part) in pairs if whole is None or whole != part), default=0)
    if depth == 0:
        return update
    room = op.node("Sub", op.sizes(x), op.sizes(update))
    starts = op.node("Min", op.node("Max", op.integers(2), ints(0)), room)
    grid: list[Value] = []
    for axis in range(depth):
        along = op.node("Add", op.count_to(op.size(update, axis)), op.slice(starts, 0, axis, axis + 1))
        along = op.node("Unsqueeze", along, ints(*range(1, depth - axis + 1)))
        grid.append(op.node("Expand", along, op.vector(op.sizes(update, 0, depth), 1)))
    return op.node("ScatterND", x, op.node("Concat", *grid, axis=-1), update)


@translates("ONE_HOT")
def one_hot(op: Op) -> str:
    """A negative index gives no hot element, where ONNX's OneHot would count from the end."""
    axis, rank = op.options.Axis(), op.input(0).rank + 1
    classes = op.reshape(op.count_to(op.integers(1)), -1, *[1] * (rank - 1 - axis % rank))
    hot = op.node("Equal", op.node("Unsqueeze", op.integers(0), ints(axis)), classes)
    return choose(op, hot, op.reshape(op.stored(2)), op.reshape(op.stored(3)))


def _on_diagonal(op: Op, rows: str, columns: str) -> str:
    return op.node("Equal", op.node("Unsqueeze", op.count_to(rows), ints(1)), op.count_to(columns))


@translates("MATRIX_DIAG")
def matrix_diag(op: Op) -> str:
    x = op.stored(0)
    side = op.size(x, -1)
    return choose(op, _on_diagonal(op, side, side), op.node("Unsqueeze", x, ints(-1)), np.zeros((), op.output.dtype))


@translates("MATRIX_SET_DIAG")
def matrix_set_diag(op: Op) -> str:
    x, diagonal = op.stored(0), op.stored(1)
    rows = op.size(x, -2)
    by_row = op.node("Pad", diagonal, op.vector(0, op.node("Sub", rows, op.size(diagonal, -1))), None, ints(-1))
    return choose(op, _on_diagonal(op, rows, op.size(x, -1)), op.node("Unsqueeze", by_row, ints(-1)), x)
