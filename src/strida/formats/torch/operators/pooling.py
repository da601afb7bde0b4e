"""Pooling over windows of a given size, and down to a given size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from strida.formats.torch.emitter import Emitter, Size, Value, is_constant, product
from strida.formats.torch.operators.layers import per_axis
from strida.formats.torch.rules import NotCovered, Rule, translates


def _window(count: int, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil: bool) -> Any:
    return {
        "kernel_shape": per_axis(kernel, count),
        "strides": per_axis(stride or kernel, count),
        "pads": per_axis(padding, count) * 2,
        "ceil_mode": int(ceil),
    }


def _max_pool(count: int) -> Rule:
    def rule(
        g: Emitter,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> list[Value]:
        batch, window = [0] * (count + 2 - x.rank), _window(count, kernel, stride, padding, ceil_mode)
        operands = "MaxPool", 1, x.unsqueeze(*batch)
        results = g.multi(*operands, dilations=per_axis(dilation, count), **window)
        if len(g.results) > 1:  # by a node of its own, which is dropped if nothing reads the positions
            _, positions = g.multi("MaxPool", 2, operands[2], dilations=per_axis(dilation, count), **window)
            results.append(g.op("Mod", positions, product(x.sizes[-count:])))  # ONNX counts across channels
        return [y.squeeze(*batch) for y in results]

    return rule


def _average_pool(count: int) -> Rule:
    def rule(
        g: Emitter,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> Value:
        if divisor and ceil_mode:
            raise NotCovered("with both ceil_mode and divisor_override")
        batch, window = [0] * (count + 2 - x.rank), _window(count, kernel, stride, padding, ceil_mode)
        y = g.op(
            "AveragePool", x.unsqueeze(*batch), count_include_pad=int(count_include_pad or bool(divisor)), **window
        )
        return y.squeeze(*batch) * (math.prod(window["kernel_shape"]) / divisor if divisor else 1)

    return rule


def _even_kernel(x: Value, sizes: Sequence[Size]) -> list[int] | None:
    """The window of an adaptive pool, if all its windows are alike."""
    pairs = zip(x.shape[-len(sizes) :], sizes, strict=True)
    kernel = [old // new for old, new in pairs if isinstance(old, int) and isinstance(new, int) and old % new == 0]
    return kernel if len(kernel) == len(sizes) else None


def _members(g: Emitter, old: Size, new: Size) -> Value:
    """[new, old]: whether each element belongs to each window of an adaptive pool."""
    windows, elements = g.arange(new).unsqueeze(1), g.arange(old)
    return g.op("And", (elements + 1) * new > windows * old, elements * new < (windows + 1) * old)


def _adaptive_average_pool(count: int) -> Rule:
    def rule(g: Emitter, x: Value, sizes: list[Size]) -> Value:
        if all(is_constant(size, 1) for size in sizes):
            is_batch = x.rank == count + 2
            return g.op("GlobalAveragePool", x) if is_batch else g.op("ReduceMean", x, list(range(-count, 0)))
        if kernel := _even_kernel(x, sizes):
            pooled: Value = _average_pool(count)(g, x, kernel)
            return pooled
        y = x.widened()
        for axis in range(count):  # each product moves the axis that it shrinks to the end
            members = _members(g, x.size(axis - count), sizes[axis]).to(y.dtype)
            weights = members / g.op("ReduceSum", members, [1])
            first = x.rank - count
            y = g.op("MatMul", y.permute([*range(first), *range(first + 1, x.rank), first]), weights.permute([1, 0]))
        return y

    return rule


def _adaptive_max_pool(count: int) -> Rule:
    def rule(g: Emitter, x: Value, sizes: list[Size]) -> list[Value]:
        if kernel := _even_kernel(x, sizes):
            pooled: list[Value] = _max_pool(count)(g, x, kernel)
            return pooled
        y, positions = x, g.arange(product(x.sizes[-count:])).reshape(x.sizes[-count:]).expand(x.sizes)
        for axis in range(-1, -count - 1, -1):  # from the last axis on, so that the first of equal maxima wins
            members = _members(g, x.size(axis), sizes[axis]).unsqueeze(*range(2, 1 - axis))
            candidates = g.where(members, y.unsqueeze(axis - 1), -math.inf)
            positions = g.op("GatherElements", positions, g.op("ArgMax", candidates, axis=axis, keepdims=0), axis=axis)
            y = g.op("ReduceMax", candidates, [axis], keepdims=0)
        return [y, positions]

    return rule


for _count in (1, 2, 3):
    translates(f"max_pool{_count}d", f"max_pool{_count}d_with_indices")(_max_pool(_count))
    translates(f"avg_pool{_count}d")(_average_pool(_count))
    translates(f"adaptive_avg_pool{_count}d", f"_adaptive_avg_pool{_count}d")(_adaptive_average_pool(_count))
    translates(f"adaptive_max_pool{_count}d")(_adaptive_max_pool(_count))
