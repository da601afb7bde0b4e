"""Operators that read or change only a shape, or make a tensor from one."""

from __future__ import annotations

import numpy as np

from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import translates
from strida.formats.tflite.schema import vector
from strida.ir.dtypes import FLOAT32, is_integer, onnx_number


@translates("SHAPE")
def shape(op: Op) -> str:
    return op.cast(op.sizes(op.stored(0)), op.output.dtype)


@translates("RANK")
def rank(op: Op) -> str:
    return op.cast(op.node("Size", op.sizes(op.stored(0))), op.output.dtype)


@translates("RESHAPE")
def reshape(op: Op) -> str:
    sizes: Value
    if op.has(1) and op.input(1).rank == 1 and is_integer(op.input(1).dtype):
        sizes = op.integers(1)
    else:  # old files give the shape as an option, and write a scalar's as [0]
        listed = vector(op.options, "NewShape").tolist()
        sizes = ints() if listed == [0] else ints(*listed)
    return op.reshape(op.stored(0), sizes, *[2] * op.output.is_complex)


def _past_complex_axis(op: Op, axes: list[int]) -> Value:
    return ints(*(axis - (axis < 0 and op.output.is_complex) for axis in axes))


@translates("SQUEEZE")
def squeeze(op: Op) -> str:
    axes = vector(op.options, "SqueezeDims").tolist()
    return op.node("Squeeze", op.stored(0), *([_past_complex_axis(op, axes)] if axes else []))


@translates("EXPAND_DIMS")
def expand_dims(op: Op) -> str:
    return op.node("Unsqueeze", op.stored(0), _past_complex_axis(op, [op.axis(1)]))


@translates("BROADCAST_TO")
def broadcast_to(op: Op) -> str:
    return op.node("Expand", op.stored(0), op.integers(1))


@translates("BROADCAST_ARGS")
def broadcast_args(op: Op) -> str:
    lengths = [op.axis_count(position) for position in (0, 1)]
    first, second = (op.vector(*[1] * (max(lengths) - lengths[i]), op.integers(i)) for i in (0, 1))
    return op.cast(op.fold("Where", op.fold("Equal", first, ints(1)), second, first), op.output.dtype)


@translates("FILL")
def fill(op: Op) -> str:
    return op.node("Expand", op.stored(1), op.integers(0))


@translates("ZEROS_LIKE")
def zeros_like(op: Op) -> str:
    return op.node("Expand", op.output.zero, op.sizes(op.stored(0)))


@translates("RANGE")
def arithmetic_range(op: Op) -> str:
    return op.node("Range", *map(op.stored, range(3)))


@translates("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(op: Op) -> str:
    kind = "RandomUniformLike" if op.name == "RANDOM_UNIFORM" else "RandomNormalLike"
    return op.node(kind, op.node("Expand", np.zeros((), FLOAT32), op.integers(0)), seed=_seed(op))


@translates("MULTINOMIAL")
def multinomial(op: Op) -> str:
    samples, dtype = int(op.constant(1).item()), onnx_number(op.output.dtype)
    return op.node("Multinomial", op.stored(0), sample_size=samples, dtype=dtype, seed=_seed(op))


def _seed(op: Op) -> float | None:
    """Two zeros ask for other numbers each time. ONNX's seed is a float32, which holds 24 bits."""
    seeds = (op.options.Seed(), op.options.Seed2())
    return float(hash(seeds) % 2**24) if any(seeds) else None
