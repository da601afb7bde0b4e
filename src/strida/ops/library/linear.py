"""Matrix products and determinants."""

from __future__ import annotations

from strida.errors import ModelError
from strida.ir import build, flow, guards
from strida.ir.dtypes import FLOAT64, is_integer
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor, apply
from strida.ops.library.reduction import position_of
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
    if a.rank < 1 or b.rank != 2:
        raise ModelError(f"needs vectors and a matrix, not {list(a.shape)} and {list(b.shape)}")
    y = matmul(a.move_axis(-1, -2) if transA and a.rank > 1 else a, b.transpose((1, 0)) if transB else b)
    working = FLOAT64 if is_integer(a.dtype) and (alpha % 1 or beta % 1) else a.dtype
    y = y.cast(working) * alpha
    return (y if c is None or beta == 0 else y + (c.cast(working) * beta).broadcast(y.shape)).cast(a.dtype)


@operator("Det", widen=True)
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, one column per trip."""
    if x.rank < 2 or not guards.equal(x.shape[-1], x.shape[-2]):
        raise ModelError(f"needs square matrices, not {list(x.shape)}")
    if x.is_empty:
        return build.full(x.shape[:-2], 1, x.dtype)
    count, size = product(x.shape[:-2]), x.shape[-1]
    rows = build.coordinates((count, size, 1), 1)

    def eliminate(step: Size, carried: list[Tensor]) -> flow.Trip:
        matrix, result = carried
        best = position_of("max", build.where(rows >= step, apply("abs", matrix.slice(2, step, 1)), -1), 1)
        pivot_row = build.gather(matrix, {1: best})
        pivot = pivot_row.slice(2, step, 1)
        matrix = build.where(rows.eq(best), matrix.slice(1, step, 1), matrix)  # half a swap: row `step` is done with
        matrix = matrix - matrix.slice(2, step, 1) / build.where(pivot.eq(0), 1, pivot) * pivot_row
        return flow.Trip([matrix, result * build.where(best.eq(step), pivot, -pivot)])

    initial = [x.reshape((count, size, size)), build.full((count, 1, 1), 1, x.dtype)]
    (_, result), _ = flow.loop(eliminate, initial, size)
    return result.reshape(x.shape[:-2])
