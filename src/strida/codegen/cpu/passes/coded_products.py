"""Turns a matmul by quantised weights into one on integers, where its activations may be rounded."""

from __future__ import annotations

from typing import TypeAlias

from strida import tuning
from strida.codegen.codes import codes_of
from strida.codegen.contraction import factors
from strida.codegen.cpu.target import Target
from strida.codegen.cpu.templates.coded_gemm import CodedGemm, RoundedRows
from strida.codegen.cpu.templates.coded_tile import record_bytes
from strida.codegen.cpu.templates.tile import Tile
from strida.codegen.planes import packed
from strida.ir import build
from strida.ir.dtypes import FLOAT32, INT64, UINT8
from strida.ir.padding import contiguous_rows, extended
from strida.ir.primitives import MatMul
from strida.ir.sizes import hint, product
from strida.ir.tensor import Tensor
from strida.passes.lookups import row_lookup
from strida.passes.rewrite import made_by

# Activations that several products read are rounded once for each length of run and zero point.
Rounded: TypeAlias = dict[tuple[Tensor, int, int], Tensor]


def matmul(op: MatMul, target: Target, rounded: Rounded) -> Tensor | None:
    left, right = factors(op)
    if (tile := _tile(target)) is None or op.dtype != FLOAT32 or right.rank != 2:
        return None
    matrix, first_panel = _chosen_from(right, tile)
    codes = codes_of(matrix) if matrix.is_constant else None
    if codes is None or (run := codes.longest_run(16)) is None:
        return None
    layout, planes, parameters = packed(codes, run, signed_bytes=tile.product != "vpdpbusd")
    rows, depth = product(left.shape[:-1]), hint(left.shape[-1])
    if (key := (left.reshape((rows, depth)), run, layout.shared_zero)) not in rounded:
        records = (rows, depth // run * record_bytes(run))
        rounded[key] = RoundedRows(UINT8, records, (contiguous_rows(key[0]),), 0, *key[1:]).tensor
    operands = rounded[key], first_panel, *(_by_panel(x, tile) for x in (*planes, *parameters))
    shape = rows, op.shape[-1]
    return CodedGemm(FLOAT32, shape, operands, op.flops, tile, (), (rows,), None, False, layout=layout).tensor


def _tile(target: Target) -> Tile | None:
    """None if the processor has no instruction that multiplies bytes."""
    has_pairs = target.is_x86 and target.vector_bytes > 16
    if target.integer_dot == "pmaddwd" and not has_pairs:
        return None
    rows, vectors = tuning.CODED_TILE_ROWS[target.registers], tuning.CODED_TILE_VECTORS
    return Tile(target, "vpmaddubsw" if target.integer_dot == "pmaddwd" else target.integer_dot, rows, vectors)


def _chosen_from(right: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
    """If the run picks this matrix from a stack, as it does an expert: all side by side, and where this one begins."""
    (depth, columns), found = right.shape, row_lookup(right.buffer)
    if found and found[0].shape[1] == right.size and found[1].unbroadcast().size == 1 and columns % tile.columns == 0:
        (source, _), (table, number) = made_by(right, "gather") or (right, right), found
        if source.region == (right.shape, (1, depth), 0):
            matrix = table.reshape((table.size // depth, depth)).transpose((1, 0))
            return matrix, number.view([]) * (columns // tile.columns)
    return right, build.full((), 0, INT64)


def _by_panel(x: Tensor, tile: Tile) -> Tensor:
    """[columns, steps, ...] as [panels, steps, tile.columns, ...]."""
    whole = extended(x, 0, tile.columns)
    return whole.reshape((whole.shape[0] // tile.columns, tile.columns, *x.shape[1:])).move_axis(1, 2).copy()
