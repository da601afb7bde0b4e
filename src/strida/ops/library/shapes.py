"""Operators that make or read shapes, and those that only change a view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, INT64, STRING, Array, is_integer
from strida.ir.guards import NeedsValue
from strida.ir.sizes import Size, ceil_div, product
from strida.ir.tensor import Tensor, apply, as_tensor, broadcast_shape, constant
from strida.ops.known import known_floats, known_ints, known_size, known_sizes, measure
from strida.ops.registry import operator


def known_shape(shape: Tensor | Sequence[int]) -> list[Size]:
    sizes = known_sizes(shape)
    if not all(guards.within(0, size) for size in sizes):
        raise ModelError(f"the shape {sizes} has a negative size")
    return sizes


def along(x: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """`x` with its axes at the places `axes` among `rank` axes, to broadcast along the others."""
    spread: list[tuple[Size, Size]] = [(1, 0)] * rank
    for axis, pair in zip(axes, x.region.axes, strict=True):
        spread[axis] = pair
    return x.view(spread)


@operator("Constant")
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Tensor:
    forms = [
        ((value, sparse_value), None),
        ((value_float, value_floats), FLOAT32),
        ((value_int, value_ints), INT64),
        ((value_string, value_strings), STRING),
    ]
    (result,) = [constant(item, dtype) for items, dtype in forms for item in items if item is not None]
    return result


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    return constant(np.float32(0) if value is None else value.reshape(())).broadcast(known_shape(shape))


@operator("Shape")
def shape_(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return build.sizes_as_tensor(x.shape[start:end])


@operator("Size")
def size_(x: Tensor) -> Tensor:
    return as_tensor(x.size, INT64)


@operator("Range", ignored=["stash_type"])
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if is_integer(start.dtype):
        first, step = known_size(start), known_size(delta)
        if guards.equal(step, 0):
            raise ModelError("the step is 0")
        span = known_size(limit) - first
        count = ceil_div(span, step) if guards.less(0, step) else ceil_div(-span, -step)
        return build.arange(guards.larger(count, 0), first, step).cast(start.dtype)
    dtype = start.dtype
    start, limit, delta = (x.widen().reshape(()) for x in (start, limit, delta))
    if delta.is_constant and not 0 < abs(known_floats(delta)[0]) < math.inf:
        raise ModelError("the step must be finite and not 0")
    steps = apply("ceil", (limit - start) / delta).cast(INT64)
    try:
        count = guards.larger(known_size(steps), 0)
    except NeedsValue:
        count = measure(apply("max", steps, 0))
    return (start + build.arange(count).cast(start.dtype) * delta).cast(dtype)


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor | Sequence[int], *, allowzero: int = 0) -> Tensor:
    asked = known_sizes(shape)
    sizes = [x.shape[axis] if not allowzero and guards.is_zero(size) else size for axis, size in enumerate(asked)]
    for size, old in () if allowzero else zip(sizes, x.shape, strict=False):
        guards.expect_some(size, old)  # a measured 0 would stand for the old size too
    inferred = [axis for axis, size in enumerate(sizes) if not guards.within(0, size)]
    if inferred:
        rest = product(size for axis, size in enumerate(sizes) if axis != inferred[0])
        if len(inferred) > 1 or not guards.equal(sizes[inferred[0]], -1) or guards.is_zero(rest):
            raise ModelError(f"cannot reshape {list(x.shape)} to {asked}")
        sizes[inferred[0]] = x.size // rest
    return build.before_reshape(x).reshape(sizes)  # a layout lasts through a chain of reshapes and transposes


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Tensor | Sequence[int] | None = None) -> Tensor:
    chosen = [] if axes is None else [x.axis(axis) for axis in known_ints(axes)]
    chosen = chosen or [axis for axis, size in enumerate(x.shape) if guards.equal(size, 1)]
    if not all(guards.match(x.shape[axis], 1) for axis in chosen):
        raise ModelError(f"cannot squeeze the axes {chosen} of {list(x.shape)}")
    return x.view([pair for axis, pair in enumerate(x.region.axes) if axis not in chosen])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor | Sequence[int]) -> Tensor:
    asked = known_ints(axes)
    rank = x.rank + len(asked)
    chosen = {axis % rank for axis in asked if -rank <= axis < rank}
    if len(chosen) != len(asked):
        raise ModelError(f"cannot insert the axes {asked} into {list(x.shape)}")
    for axis in sorted(chosen):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(broadcast_shape(x.shape, known_shape(shape)))
