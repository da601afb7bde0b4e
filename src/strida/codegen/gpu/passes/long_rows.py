"""A group of threads takes a whole row of a reduction, so a few long rows are first reduced in pieces."""

from __future__ import annotations

import functools

from strida import tuning
from strida.codegen.gpu.kernel import divides
from strida.codegen.gpu.target import Target
from strida.codegen.operands import merged_axes
from strida.ir import build
from strida.ir.dtypes import BOOL, INT64
from strida.ir.estimates import ample
from strida.ir.primitives import Reduce
from strida.ir.regions import Region
from strida.ir.sizes import Size, ceil_div, expected, product
from strida.ir.tensor import IOTA, Tensor, raw_map


def in_two_rounds(op: Reduce, target: Target) -> Tensor | None:
    source, kept = op.operands[0], len(op.shape)
    across = expected(op.shape[-1]) if kept and source.region.strides[kept - 1] == 1 else 1
    groups = max(expected(op.size) // min(across, 32), 1)  # rows that lie side by side share a group
    is_open = not isinstance(product(source.shape[kept:]), int)
    wanted = 4 * target.processors // groups
    if not (is_open and isinstance(op.size, int) and groups <= tuning.GPU_LONE_GROUPS):
        work = expected(source.size) * (tuning.GPU_LENGTH_HEADROOM if is_open else 1)
        wanted = min(wanted, work // groups // tuning.GPU_LONG_ROW)
    if wanted <= 3:
        return None
    partial = _of_open_pieces(op, wanted) if is_open else _of_equal_pieces(op, wanted)
    return None if partial is None else build.reduce(op.op, partial, [-1], keep=False)


def _of_equal_pieces(op: Reduce, most: int) -> Tensor | None:
    source, kept = op.operands[0], len(op.shape)
    for axis, size in enumerate(source.shape[kept:], kept):
        if count := next((n for n in range(most, 1, -1) if divides(n, size)), None):
            pieces = source.reshape((*source.shape[:axis], count, size // count, *source.shape[axis + 1 :]))
            return build.reduce(op.op, pieces, [n for n in range(kept, pieces.rank) if n != axis], keep=False)
    return None


def _of_open_pieces(op: Reduce, count: int) -> Tensor:
    """No count divides an open length, so the last pieces overhang it. There they read the identity."""
    source, kept = op.operands[0], len(op.shape)
    if source.buffer is IOTA:
        source = source.copy()
    inner = merged_axes(source.region.axes[kept:])
    length, stride = inner.pop(max(range(len(inner)), key=lambda axis: ample(inner[axis][0])))
    piece = ceil_div(length, count)
    first = source.view([*source.region.axes[:kept], (count, 0), *inner, (piece, 0)])
    strides: list[Size] = [*[0] * kept, piece, *[0] * len(inner), 1]
    position = Tensor(IOTA, Region.of(list(zip(first.shape, strides, strict=True))))
    # Every step has the whole shape, so that all of them fuse into the reduction.
    step, number = functools.partial(raw_map, order=range(first.rank)), functools.partial(build.full, first.shape)
    inside = step("lt", BOOL, [position, number(length, INT64)])
    offset = step("mul", INT64, [step("where", INT64, [inside, position, number(0, INT64)]), number(stride, INT64)])
    identity = number(build.identity_of(op.op, op.dtype), op.dtype)
    terms = step("where", op.dtype, [inside, step("gather", op.dtype, [first, offset]), identity])
    return build.reduce(op.op, terms, range(kept + 1, terms.rank), keep=False)
