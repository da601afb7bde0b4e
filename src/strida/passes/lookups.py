"""Picks rows out of a compressed table before unpacking them, so that the table stays as small as it is stored."""

from __future__ import annotations

from collections.abc import Sequence

from strida import tuning
from strida.ir import build
from strida.ir.regions import Region, common_shape, compose
from strida.ir.sizes import hint, product
from strida.ir.tensor import Buffer, Map, Tensor, raw_map
from strida.passes.formula import is_smaller_unpacked
from strida.passes.rewrite import made_by, rewrite, scalar_of


def row_lookup(op: Buffer) -> tuple[Tensor, Tensor] | None:
    """If `op` gathers from the rows of a compressed constant: that as [rows, length], and the row of each element."""
    if not isinstance(op, Map) or op.op != "gather" or op.constant:
        return None
    source, offsets = op.operands
    table, terms = source.buffer, made_by(offsets, "mul")
    if not (isinstance(table, Map) and table.constant and terms and source.unbroadcast().is_constant):
        return None
    size, length = hint(table.size), scalar_of(terms[1])
    if size < tuning.FEWEST_LOOKED_UP or not length or length < 0 or size % length or not is_smaller_unpacked(table):
        return None
    reaches = [hint((count - 1) * stride) for count, stride in source.region.axes]
    within_row = min(reaches, default=0) >= 0 and hint(source.region.offset) + sum(reaches) < length
    return (table.tensor.reshape((size // length, length)), terms[0]) if within_row else None


def unpack_after_lookup(results: Sequence[Tensor]) -> list[Tensor]:
    def rule(op: Buffer) -> Tensor | None:
        if (found := row_lookup(op)) is None:
            return None
        table, rows, source = found[0], found[1].unbroadcast(), op.operands[0].region
        picked = _rows_of(table, rows.reshape((rows.size,))).dense()
        starts = Region.dense((*rows.shape, table.shape[1])).strides[:-1]
        axes = [(size, stride + start) for (size, stride), start in zip(source.axes, starts, strict=True)]
        return picked.view(axes, source.offset)

    return rewrite(results, rule)


def _rows_of(x: Tensor, rows: Tensor, depth: int = tuning.UNPACKING_DEPTH) -> Tensor:
    """`x[rows]`, with the lookup moved as far as it goes towards what is stored."""
    source, shape = x.buffer, (rows.size, *x.shape[1:])
    if x.region.strides[0] == 0:
        return x.view([(rows.size, 0), *x.region.axes[1:]])
    if depth and isinstance(source, Map) and source.op != "gather":
        regions = [region for y in source.operands if (region := compose(x.region, y.region))]
        split = common_shape(regions, (x.shape[0], product(x.shape[1:])))
        if len(regions) == len(source.operands) and split and split[0] == x.shape[0]:
            operands = [Tensor(y.buffer, at).reshape(split) for y, at in zip(source.operands, regions, strict=True)]
            picked = [_rows_of(y, rows, depth - 1) for y in operands]
            return raw_map(source.op, source.dtype, picked, range(len(split))).reshape(shape)
    return build.take(x.unbroadcast(), rows, 0).broadcast(shape)
