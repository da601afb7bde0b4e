"""Arranges the windows that do not suit a register tile: pools, and convolutions with few outputs to a group.

Each becomes a stencil where that fills the vectors, and else a plain reduction over its taps.
"""

from __future__ import annotations

import math
from dataclasses import replace

from strida import tuning
from strida.codegen.cpu.target import Target
from strida.codegen.cpu.templates.stencil import Stencil
from strida.codegen.operands import channel_per_output, with_spatial_axes
from strida.ir import build, guards
from strida.ir.dtypes import BOOL, INT32
from strida.ir.estimates import may_reach
from strida.ir.padding import contiguous_rows, spread_out
from strida.ir.primitives import Conv, Pool, Window
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor


def is_narrow(op: Conv, target: Target) -> bool:
    return op.shape[-1] == op.groups or _stays_in_its_vector(op, target)


def _stays_in_its_vector(op: Conv, target: Target) -> bool:
    """Whether a stencil can compute it: each group's inputs lie in the same vector as its outputs."""
    depth, outputs = map(guards.static, op.operands[1].shape[-2:])
    aligned = depth == 1 or (depth * op.groups == outputs and target.lanes % depth == 0)
    return op.groups > 1 and aligned and _fits_stencil(op.window)


def _fits_stencil(window: Window) -> bool:
    return len(window.kernel) <= 2 and max(window.kernel) <= tuning.STENCIL_MOST_TAPS


def convolve(op: Conv, target: Target) -> Tensor:
    image, weights, fill = op.operands
    if _stays_in_its_vector(op, target):
        image = channel_per_output(op) if weights.shape[-2] == 1 else image
        return _stencil(op, "dot", image, fill, (weights.cast(INT32) & 0xFFFF if op.dtype == INT32 else weights).copy())
    # One output for each group. The terms are [batch, pixels..., taps..., groups, depth].
    spread, (*taps, depth, groups) = spread_out(op, fill), weights.shape
    pixels = spread.reshape((*spread.shape[:-1], groups, depth)).cast(op.dtype)
    terms = pixels * weights.move_axis(-1, -2).cast(op.dtype).copy()
    return build.reduce("add", terms, [*range(-2 - len(taps), -2), -1], keep=False)


def pool(op: Pool) -> Tensor:
    kernel, fill = op.window.kernel, build.full((), build.identity_of(op.op, op.dtype), op.dtype)
    by_axis = kernel[0] + math.prod(kernel[1:]) + tuning.STENCIL_PASS_COST
    if len(kernel) > 2 or (len(kernel) == 2 and by_axis < math.prod(kernel)):
        return _first_axis_last(op)
    if _fits_stencil(op.window) and op.dtype != BOOL and may_reach(op.shape[-1], tuning.STENCIL_FEWEST_CHANNELS):
        return _stencil(op, op.op, op.operands[0], fill)
    return build.reduce(op.op, spread_out(op, fill), range(-1 - len(kernel), -1), keep=False)


def _first_axis_last(op: Pool) -> Tensor:
    """Pools each slice of the first spatial axis, then along that axis with the rest as channels."""
    (batch, slices, *rest), (_, length, *pooled) = op.operands[0].shape, op.shape

    def pooled_along(axes: slice, image: Tensor, *shape: Size) -> Tensor:
        window = Window._make(part[axes] for part in op.window)
        return pool(replace(op, shape=shape, operands=(image,), window=window))

    each = pooled_along(slice(1, None), op.operands[0].reshape((batch * slices, *rest)), batch * slices, *pooled)
    return pooled_along(slice(1), each.reshape((batch, slices, product(pooled))), batch, length, product(pooled))


def _stencil(op: Conv | Pool, kind: str, image: Tensor, fill: Tensor, *weights: Tensor) -> Tensor:
    image, window, shape = with_spatial_axes(2, image, op.window, op.shape)
    operands = (contiguous_rows(image), fill.broadcast(shape[-1:]).copy(), *weights)
    return Stencil(op.dtype, shape, operands, op.flops, kind, window).tensor
