"""Attention for one query or very few, as in generating text, on any device.

Its time goes into reading the keys and values. So they are read where they lie, even in 16 bits or through a table of
rows; the heads that share them take one pass together; and the keys are cut into shares, to occupy all the threads.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from strida import tuning
from strida.ir import build
from strida.ir.attention import Attention
from strida.ir.dtypes import INT64
from strida.ir.estimates import may_reach
from strida.ir.sizes import Shape, Size, ceil_div, expected, hint, product
from strida.ir.tensor import Tensor, apply
from strida.ir.term import Term
from strida.passes.formula import Formula
from strida.passes.halves import as_stored
from strida.passes.rewrite import made_by
from strida.passes.schedule import Anchor


@dataclass(eq=False, repr=False)
class KeyShares(Anchor):
    """It is [3, shares, batch..., group, M, E]. For each share of the keys: the weighted sum of the values; and,
    repeated along E, the total weight and the largest score, to which the weights are relative.

    The operands are Q [batch..., group, M, D]; K [batch..., N, D] and how much further along each of its rows lies,
    [batch..., N]; V and its offsets likewise; and the reads of `score`, [batch..., group, M, N].
    """

    score: tuple[Term, ...]

    @property
    def batch(self) -> Shape:
        return self.shape[2:-3]

    @property
    def queries(self) -> list[tuple[int, ...]]:
        """The indices of those that share the keys."""
        return list(itertools.product(*(range(hint(size)) for size in self.shape[-3:-1])))

    @property
    def keys(self) -> Size:
        return self.operands[1].shape[-2]

    @property
    def formula(self) -> Formula:
        return Formula(list(self.score), list(self.operands[5:]))


def has_few_queries(op: Attention) -> bool:
    return not may_reach(op.shape[-2], tuning.FEWEST_QUERIES)


def suits_shares(op: Attention, lanes: int) -> bool:
    """Whether the keys may be many, and are rows of whole vectors, as are the values."""
    rows = [x for x, _ in stored_rows(op)]
    whole = all(isinstance(size := x.shape[-1], int) and size % lanes == 0 and x.region.strides[-1] == 1 for x in rows)
    return whole and may_reach(op.operands[2].shape[-2], tuning.FEWEST_SHARED_KEYS)


def split_keys(op: Attention, enough_tasks: int) -> Tensor:
    queries, keys, values, *reads = op.operands
    *batch, count, size = op.shape
    shared = hint(batch[-1]) if batch and isinstance(batch[-1], int) and _is_shared(keys, values) else 1
    group = max(n for n in range(1, tuning.MOST_SHARING_QUERIES // hint(count) + 1) if shared % n == 0)
    batch = [*batch[:-1], *[each // group for each in batch[-1:]]]
    rows = [x.reshape((*batch, group, *x.shape[-2:])).select(-3, 0) for pair in stored_rows(op) for x in pair]
    queries, *reads = (x.reshape((*batch, group, *x.shape[-2:])) for x in (queries.dense(), *reads))
    operands = queries, rows[0], rows[1].select(-1, 0), rows[2], rows[3].select(-1, 0), *reads
    shape = (3, ceil_div(enough_tasks, expected(product(batch))), *batch, group, count, size)
    shares = KeyShares(op.dtype, shape, operands, op.flops, op.score).tensor
    sums, totals, peaks = (shares.select(0, part) for part in range(3))
    factors = apply("exp", peaks - build.reduce("max", peaks, [0]))
    weighted, total = (build.reduce("add", factors * x, [0]) for x in (sums, totals))
    return (build.where(total > 0, weighted / total, 0) if op.zero_if_nan else weighted / total).reshape(op.shape)


def _is_shared(*tensors: Tensor) -> bool:
    return all(x.region.strides[-3] == 0 for x in tensors)


def stored_rows(op: Attention) -> list[tuple[Tensor, Tensor]]:
    """The keys and the values [..., N, D], each with offsets for its elements that are the same along a row."""
    return [_rows(op.operands[1].move_axis(-1, -2)), _rows(op.operands[2])]


def _rows(x: Tensor) -> tuple[Tensor, Tensor]:
    x = as_stored(x)
    gathered = made_by(x, "gather")
    if gathered and gathered[1].region.strides[-1] == 0:
        return gathered[0], gathered[1]
    return x, build.full(x.shape, 0, INT64)
