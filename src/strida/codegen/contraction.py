"""MatMul and Conv in one form: [batch..., rows..., taps..., depth] times [batch..., taps * depth, columns].

It takes two steps. `factors` shows where the depth lies, a back end converts and pads them as its template needs,
and `contraction` then views them in that form.
"""

from __future__ import annotations

from typing import NamedTuple

from strida.codegen.operands import merged_axes, stays_inside
from strida.ir.padding import windows
from strida.ir.primitives import Conv, MatMul, Window
from strida.ir.sizes import Shape, product
from strida.ir.tensor import Tensor


class Contraction(NamedTuple):
    """With a `window`, which reaches into the padding, `left` is still an image [batch..., N, spatial..., depth]."""

    left: Tensor
    right: Tensor
    rows: Shape
    window: Window | None
    shape: Shape  # of the result
    batch_follows_rows: bool  # in the result, as the groups of a convolution do

    @property
    def batch(self) -> Shape:
        return self.right.shape[:-2]


def factors(op: MatMul | Conv) -> tuple[Tensor, Tensor]:
    """The left as [batch..., rows or pixels..., depth], and the right as [batch or taps..., depth, outputs]."""
    left, right = op.operands[:2]
    if isinstance(op, Conv):
        grouped = left.reshape((*left.shape[:-1], *_groups(op), right.shape[-2]))
        return grouped.move_axis(-2, 0) if op.groups > 1 else grouped, right
    # Trailing batch axes that share the right matrix are just more rows.
    batched = next(n for n in range(right.rank - 1) if all(stride == 0 for stride in right.region.strides[n:-2]))
    return left, right.view(right.region.axes[:batched] + right.region.axes[-2:])


def contraction(op: MatMul | Conv, left: Tensor, right: Tensor, padded: bool = False) -> Contraction:
    """Of `op`'s factors, whose depth may have grown. `padded` says that an image now includes its padding."""
    if isinstance(op, MatMul):
        left, rows = _with_rows_merged(left, right.rank - 2, left.rank - 1)
        return Contraction(left, right, rows, None, op.shape, False)
    batch, rows, columns = _groups(op), op.shape[:-1], op.shape[-1] // op.groups
    right = right.reshape((product(right.shape[:-1]), *batch, columns)).move_axis(0, -2)
    shape = (*rows, *batch, columns)
    if not (padded or stays_inside(op)):
        return Contraction(left, right, rows, op.window, shape, True)
    left, rows = _with_rows_merged(windows(left, op.window, rows[1:]), len(batch), len(batch + rows))
    return Contraction(left, right, rows, None, shape, True)


def _groups(op: Conv) -> Shape:
    return (op.groups,) if op.groups > 1 else ()


def _with_rows_merged(left: Tensor, first: int, end: int) -> tuple[Tensor, Shape]:
    """The rows are the axes from `first` to `end`. They, and those after them, become as few axes as possible."""
    axes = left.region.axes
    rows = merged_axes(axes[first:end])
    return left.view(axes[:first] + rows + merged_axes(axes[end:])), tuple(size for size, _ in rows)
