"""One step of a formula, which refers to earlier steps by position."""

from __future__ import annotations

from typing import Any, NamedTuple

from strida.ir.dtypes import DType


class Term(NamedTuple):
    """`op` is an elementwise operation, or one of these:

    load      detail: which of the formula's reads
    gather    the same, shifted by its argument
    number    detail: the value
    reduce    detail: how its argument is combined over the kernel's inner axes
    anchor    the result of the matmul, convolution or the like that the formula follows
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None
