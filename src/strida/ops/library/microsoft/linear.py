"""The linear algebra that onnxruntime has and ONNX lacks."""

from __future__ import annotations

from strida.errors import ModelError
from strida.ir import build, flow, guards
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor, apply
from strida.ops.library.reduction import position_of
from strida.ops.registry import MICROSOFT, operator


@operator("CDist", domain=MICROSOFT)
def distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """Between each row of `a` and each of `b`. From differences, as a matrix product would lose the close pairs."""
    if metric not in ("sqeuclidean", "euclidean"):
        raise ModelError(f'the metric must be sqeuclidean or euclidean, not "{metric}"')
    if (a.rank, b.rank) != (2, 2) or not guards.equal(a.shape[1], b.shape[1]):
        raise ModelError(f"needs two matrices with rows of one length, not {list(a.shape)} and {list(b.shape)}")
    apart = a.unsqueeze(1) - b
    squares = build.reduce("add", apart * apart, [2], keep=False)
    return apply("sqrt", squares) if metric == "euclidean" else squares


@operator("Inverse", domain=MICROSOFT, widen=True)
def inverse(x: Tensor) -> Tensor:
    """Gauss-Jordan elimination with partial pivoting, which turns [x, identity] into [identity, inverse]."""
    if x.rank < 2 or not guards.equal(x.shape[-1], x.shape[-2]):
        raise ModelError(f"needs square matrices, not {list(x.shape)}")
    if x.is_empty:
        return x
    size = x.shape[-1]
    shape = (product(x.shape[:-2]), size, size)
    rows = build.coordinates((*shape[:2], 1), 1)

    def eliminate(step: Size, carried: list[Tensor]) -> flow.Trip:
        (matrix,) = carried
        best = position_of("max", build.where(rows >= step, apply("abs", matrix.slice(2, step, 1)), -1), 1)
        pivot_row = build.gather(matrix, {1: best})
        pivot_row = pivot_row / pivot_row.slice(2, step, 1)
        matrix = build.where(rows.eq(best), matrix.slice(1, step, 1), matrix)
        return flow.Trip([build.where(rows.eq(step), pivot_row, matrix - matrix.slice(2, step, 1) * pivot_row)])

    identity = rows.eq(build.coordinates(shape, 2)).cast(x.dtype)
    (solved,), _ = flow.loop(eliminate, [build.concat([x.reshape(shape), identity], 2)], size)
    return solved.slice(2, size, size).reshape(x.shape)
