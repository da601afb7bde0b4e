"""Operators that read or write at positions given by data, select by position, or run along an axis."""

from __future__ import annotations

import numpy as np

from strida.errors import InputError, ModelError
from strida.ir import build, guards
from strida.ir.dtypes import BOOL, INT64, STRING, is_float, is_integer
from strida.ir.graph import Node
from strida.ir.primitives import Combine
from strida.ir.regions import Region
from strida.ir.sizes import Size, product, total, varies_in_run
from strida.ir.tensor import Iota, Operand, Tensor, apply, as_tensor, constant, current_scope, empty
from strida.ops.known import known_int, known_size, measure
from strida.ops.library.casting import element_type
from strida.ops.library.shapes import along
from strida.ops.registry import operator
from strida.reference import value_of

_REDUCTIONS: dict[str, Combine | None] = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}


def checked_from_front(index: Tensor, size: Size) -> Tensor:
    """Like `build.checked`, for indices and lengths that may not be negative."""
    return build.checked(index.cast(INT64), size, from_end=False)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    size, stride = x.region.axes[axis]
    run = _as_run(indices)
    if run is not None:
        reaches = [(count - 1) * step for count, step in run.axes]
        low = run.offset + total(guards.smaller(reach, 0) for reach in reaches)
        high = run.offset + total(guards.larger(reach, 0) for reach in reaches)
        wrap = size if guards.surely_at_most(high, -1) else 0
        if guards.surely_at_most(0, low + wrap) and guards.surely_at_most(high + wrap + 1, size):
            axes = x.region.axes
            axes[axis : axis + 1] = [(count, step * stride) for count, step in run.axes]
            return x.view(axes, (run.offset + wrap) * stride)
        if current_scope() is None and guards.surely_at_most(size, high) and not varies_in_run(indices.size):
            raise InputError(
                f"the index {high} is out of range for a size of {size}"
            )  # now, while the limit can still be traced to an input
    return build.take(x, build.checked(indices, size), axis)


def _as_run(indices: Tensor) -> Region | None:
    """Indices that are known to step evenly along each axis, as the region that visits them."""
    if indices.is_empty or not is_integer(indices.dtype):
        return None
    if isinstance(indices.buffer, Iota):
        return None if varies_in_run(indices.region.offset) else indices.region
    if not indices.is_constant:
        return None
    values = value_of(indices).astype(INT64)
    steps = [np.diff(values, axis=axis) for axis in range(values.ndim)]
    if any(step.size and (step != step.flat[0]).any() for step in steps) or np.abs(values).max() >= 2**62:
        return None
    return Region(values.shape, tuple(int(step.flat[0]) if step.size else 0 for step in steps), int(values.flat[0]))


def _check_elements(x: Tensor, indices: Tensor, axis: int) -> None:
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.rank != x.rank or not all(i == axis or guards.within(used, size) for i, (used, size) in sizes):
        raise ModelError(f"the indices {list(indices.shape)} do not fit the data {list(x.shape)}")


def _check_updates(updates: Tensor, shape: tuple[Size, ...]) -> None:
    if updates.rank != len(shape) or not all(map(guards.match, updates.shape, shape)):
        raise ModelError(f"the updates have the shape {list(updates.shape)}, not {list(shape)}")


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    _check_elements(x, indices, axis)
    for other in set(range(x.rank)) - {axis}:
        x = x.slice(other, 0, indices.shape[other])
    return build.gather(x, {axis: build.checked(indices, x.shape[axis])})


def _tuple_length(x: Tensor, indices: Tensor, batch_dims: int = 0) -> int:
    """How many axes each tuple in the last axis of `indices` addresses."""
    if not 0 <= batch_dims < indices.rank or batch_dims + guards.static(indices.shape[-1]) > x.rank:
        raise ModelError(f"the indices {list(indices.shape)} do not fit the data {list(x.shape)}")
    return guards.static(indices.shape[-1])


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    length, first = _tuple_length(x, indices, batch_dims), indices.rank - 1
    for axis in range(batch_dims, first):
        x = x.unsqueeze(axis).slice(axis, 0, indices.shape[axis], 0)
    picked = {
        first + i: along(build.checked(indices.select(-1, i), x.shape[first + i]), range(first), x.rank)
        for i in range(length)
    }
    y = build.gather(x, picked)
    return y.view([pair for axis, pair in enumerate(y.region.axes) if axis not in picked])


def _scatter(x: Tensor, indices: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    if reduction in _REDUCTIONS:
        return build.scatter(x, indices, updates, _REDUCTIONS[reduction])
    if reduction != "mean":
        raise ModelError(f'the reduction must be {", ".join(_REDUCTIONS)} or mean, not "{reduction}"')
    wide = x.widen().dtype if is_float(x.dtype) or x.dtype.itemsize == 8 else INT64
    sums = build.scatter(x.cast(wide), indices, updates.cast(wide), "add")
    counts = build.scatter(build.full(x.shape, 1, wide), indices, build.full(updates.shape, 1, wide), "add")
    means = sums / counts
    return (means if is_float(wide) else means - (apply("rem", sums, counts) < 0).cast(wide)).cast(x.dtype)


def _indices_along(axis: int, places: Tensor, updates: Tensor) -> list[Tensor]:
    return [places if i == axis else build.coordinates(updates.shape, i) for i in range(updates.rank)]


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = x.axis(axis)
    _check_elements(x, indices, axis)
    _check_updates(updates, indices.shape)
    return _scatter(x, _indices_along(axis, build.checked(indices, x.shape[axis]), updates), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    length, first = _tuple_length(x, indices), indices.rank - 1
    _check_updates(updates, (*indices.shape[:-1], *x.shape[length:]))
    given = [along(build.checked(indices.select(-1, i), x.shape[i]), range(first), updates.rank) for i in range(length)]
    rest = [build.coordinates(updates.shape, axis) for axis in range(first, updates.rank)]
    return _scatter(x, given + rest, updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, updates: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = cache.axis(axis)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ModelError(f'needs an axis after the batch and a linear or circular mode, not {axis} and "{mode}"')
    size = cache.shape[axis]
    _check_updates(updates, (*cache.shape[:axis], updates.shape[axis], *cache.shape[axis + 1 :]))
    places = build.coordinates(updates.shape, axis)
    if starts is not None:
        places = places + along(starts.cast(INT64).broadcast(cache.shape[:1]), [0], cache.rank)
    places = build.checked(apply("rem", places, size), size) if mode == "circular" else checked_from_front(places, size)
    distinct = mode == "linear" or guards.surely_at_most(updates.shape[axis], size)
    return build.scatter(cache, _indices_along(axis, places, updates), updates, distinct=distinct)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = known_size(depth)
    if not guards.within(0, count) or not guards.equal(values.size, 2) or not -indices.rank - 1 <= axis <= indices.rank:
        raise ModelError(f"needs a depth and two values on a new axis, not {count} and {values.size} on axis {axis}")
    indices, values = indices.cast(INT64).unsqueeze(axis), values.reshape((2,))
    classes = along(build.arange(count), [axis], indices.rank)
    hot = build.where(indices < 0, indices + count, indices).eq(classes)
    return build.where(hot, values.select(0, 1), values.select(0, 0))


def _diagonals(x: Tensor) -> Tensor:
    """How far above the main diagonal each element of a matrix lies."""
    if x.rank < 2:
        raise ModelError(f"needs a matrix, not the shape {list(x.shape)}")
    return build.coordinates(x.shape[-2:], 1) - build.coordinates(x.shape[-2:], 0)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    border: Operand = 0 if k is None else k.cast(INT64).reshape(())
    zero = constant("", STRING) if x.dtype == STRING else as_tensor(0, x.dtype)
    return build.where(_diagonals(x) >= border if upper else _diagonals(x) <= border, x, zero)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return _diagonals(x).eq(k).cast(x.dtype if dtype is None else element_type(dtype))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ModelError(f"the batch and time axes of {list(x.shape)} must be 0 and 1, in either order")
    lengths = checked_from_front(lengths.broadcast([x.shape[batch_axis]]), x.shape[time_axis] + 1)
    lengths, time = along(lengths, [batch_axis], x.rank), build.coordinates(x.shape, time_axis)
    return build.gather(x, {time_axis: build.where(time < lengths, lengths - 1 - time, time)})


def true_positions(mask: Tensor) -> Tensor:
    """The flat indices of the true elements, in order."""
    size, distinct = mask.size, mask.unbroadcast()
    if mask.is_empty:
        return empty((0,), INT64)
    if distinct.size == 1 and distinct.is_constant:  # how old exporters write a range
        return build.arange(size if value_of(distinct).item() else 0)
    mask = mask.reshape((size,))
    count = measure(build.reduce("add", mask.cast(INT64), [0], keep=False), size)
    # The false elements all go to one spare place at the end.
    places = build.where(mask, build.scan("add", mask.cast(INT64), 0) - 1, count)
    found = build.scatter(build.full([count + 1], 0, INT64), [places], build.arange(size), distinct=True)
    return found.slice(0, 0, count)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    flat = true_positions(x if x.dtype == BOOL else x.ne(constant("", STRING) if x.dtype == STRING else 0))
    if x.rank < 2:
        return flat.unsqueeze(0).slice(0, 0, x.rank)
    rows = [apply("rem", flat / product(x.shape[axis + 1 :]), size) for axis, size in enumerate(x.shape)]
    return build.concat([row.unsqueeze(0) for row in rows], 0)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError(f"the condition must be a vector of booleans, not {condition.dtype}{list(condition.shape)}")
    x, axis = (x.reshape((x.size,)), 0) if axis is None else (x, x.axis(axis))
    return build.take(x, true_positions(condition.slice(0, 0, guards.smaller(condition.size, x.shape[axis]))), axis)


@operator("TopK", ignored=["sorted"])
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    axis, count = x.axis(axis), known_size(k)
    if not (guards.within(0, count) and guards.within(count, x.shape[axis])):
        raise ModelError(f"cannot pick {count} elements along axis {axis} of {list(x.shape)}")
    indices = build.argsort(x, axis, count, bool(largest))
    return build.gather(x, {axis: indices}), indices


@operator("CumSum", "CumProd")
def cumulative(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0, node: Node) -> Tensor:
    op: Combine = "add" if node.op == "CumSum" else "mul"
    chosen = x.axis(known_int(axis))
    x = x.flip(chosen) if reverse else x
    if exclusive and not x.is_empty:
        shift = [int(i == chosen) for i in range(x.rank)]
        x = build.pad(x.slice(chosen, 0, x.shape[chosen] - 1), shift, [0] * x.rank, build.identity_of(op, x.dtype))
    y = build.scan(op, x, chosen)
    return y.flip(chosen) if reverse else y
