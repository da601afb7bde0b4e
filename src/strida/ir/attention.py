"""The primitive for `softmax(f(Q K)) V`, which `strida.passes.attention` finds among the others."""

from __future__ import annotations

from dataclasses import dataclass

from strida.ir.sizes import Size, product
from strida.ir.tensor import Buffer
from strida.ir.term import Term


@dataclass(eq=False, repr=False)
class Attention(Buffer):
    """The operands are Q [batch..., M, D], K [batch..., D, N], V [batch..., N, E] and the reads of `score`."""

    score: tuple[Term, ...]  # from the product, as its anchor, to the softmax's input
    zero_if_nan: bool  # a row of weights that is NaN, as when every key is masked, counts as zeros

    @property
    def flops(self) -> Size:
        q, k, v = self.operands[:3]
        return product(q.shape[:-1]) * k.shape[-1] * (2 * (q.shape[-1] + v.shape[-1]) + 5)
