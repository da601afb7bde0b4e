"""Reductions, arg-reductions and the softmax family."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT64, is_float
from strida.ir.graph import Node
from strida.ir.primitives import Combine
from strida.ir.sizes import product
from strida.ir.tensor import Tensor, apply
from strida.ops.known import known_ints
from strida.ops.library.shapes import flatten
from strida.ops.registry import operator


def _real(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.cast(FLOAT64)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _real(x)
    peak = build.reduce("max", x, axes)
    peak = build.where(apply("abs", peak) < float("inf"), peak, 0)
    return apply("log", build.reduce("add", apply("exp", x - peak), axes)) + peak


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: build.reduce("add", x, axes),
    "ReduceProd": lambda x, axes: build.reduce("mul", x, axes),
    "ReduceMax": lambda x, axes: build.reduce("max", x, axes),
    "ReduceMin": lambda x, axes: build.reduce("min", x, axes),
    "ReduceMean": build.mean,
    "ReduceL1": lambda x, axes: build.reduce("add", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", build.reduce("add", _real(x) * _real(x), axes)),
    "ReduceSumSquare": lambda x, axes: build.reduce("add", x * x, axes),
    "ReduceLogSum": lambda x, axes: apply("log", build.reduce("add", _real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(reduce: Callable[[Tensor, Sequence[int]], Tensor]) -> Callable[..., Tensor]:
    def lower(
        x: Tensor, axes: Tensor | Sequence[int] = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [x.axis(axis) for axis in known_ints(axes)] or ([] if noop_with_empty_axes else range(x.rank))
        y = reduce(x, chosen).cast(x.dtype)
        return y if keepdims else y.view([pair for axis, pair in enumerate(y.region.axes) if axis not in chosen])

    return lower


for _name, _reduce in _REDUCTIONS.items():
    operator(_name, widen=True)(_reduction(_reduce))


def position_of(op: Combine, x: Tensor, axis: int, last: bool = False, keep: bool = True) -> Tensor:
    """Where along `axis` the maximum or minimum lies. As in NumPy, a NaN wins."""
    size = x.shape[x.axis(axis)]
    if not guards.within(1, size):
        raise ModelError(f"axis {axis} of {list(x.shape)} is empty")
    found = x.eq(build.reduce(op, x, [axis]))
    found = found | x.ne(x) if is_float(x.dtype) else found
    positions = build.where(found, build.coordinates(x.shape, axis), -1 if last else size)
    return build.reduce("max" if last else "min", positions, [axis], keep)


@operator("ArgMax", "ArgMin")
def arg_reduce(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node) -> Tensor:
    return position_of("max" if node.op == "ArgMax" else "min", x, axis, bool(select_last_index), bool(keepdims))


@operator("Softmax", "LogSoftmax", "Hardmax", widen=True)
def softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    shape = x.shape
    default_axis = 1 if node.opset < 13 else -1
    axis = x.axis(default_axis if axis is None else axis)
    if node.opset < 13 and product(shape[axis + 1 :]) != 1:  # it used to treat all later axes as one
        x, axis = flatten(x, axis=axis), 1
    if node.op == "Softmax" or x.is_empty:
        y = build.softmax(x, axis)
    elif node.op == "Hardmax":
        y = build.coordinates(x.shape, axis).eq(position_of("max", x, axis)).cast(x.dtype)
    else:
        shifted = x - build.reduce("max", x, [axis])
        # The maximum adds exactly 1 to the sum. Leaving it out keeps the digits of a probability close to 1.
        peaks = shifted.eq(0)
        others = build.reduce("add", build.where(peaks, 0, apply("exp", shifted)), [axis])
        y = shifted - apply("log1p", others + (build.reduce("add", peaks.cast(x.dtype), [axis]) - 1))
    return y.reshape(shape)
