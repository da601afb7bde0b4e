"""Matrix products."""

from __future__ import annotations

from strida.errors import ModelError
from strida.ir import build
from strida.ir.tensor import Tensor
from strida.ops.registry import operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return build.matmul(a, b).cast(a.dtype)


@operator("Gemm", widen=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise ModelError(f"needs two matrices, not {list(a.shape)} and {list(b.shape)}")
    y = matmul(a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b) * alpha
    return y if c is None or beta == 0 else y + (c * beta).broadcast(y.shape)
