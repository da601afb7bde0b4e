"""Turns a matmul by quantised weights into one on integers, where its activations may be rounded."""

from __future__ import annotations

from typing import TypeAlias

from strida import tuning
from strida.codegen.contraction import factors
from strida.codegen.cpu.passes.codes import WORD_BITS, Codes, codes_of, operands_of
from strida.codegen.cpu.target import Target
from strida.codegen.cpu.templates.coded_gemm import CodedGemm, RoundedRows
from strida.codegen.cpu.templates.coded_tile import GROUP, CodedTile, Factor, record_bytes
from strida.codegen.cpu.templates.tile import Tile
from strida.codegen.operands import contiguous_rows, extended
from strida.ir import build
from strida.ir.dtypes import FLOAT32, INT64, UINT8, is_float
from strida.ir.primitives import MatMul
from strida.ir.regions import common_shape
from strida.ir.sizes import hint, product
from strida.ir.tensor import Tensor
from strida.passes.lookups import row_lookup
from strida.passes.rewrite import made_by, scalar_of

# Activations that several products read are rounded once for each length of run and zero point.
Rounded: TypeAlias = dict[tuple[Tensor, int, int], Tensor]

_PLANES = ((2,), (4,), (4, 1), (4, 2), (8,))  # the bits of a code in each, from the lowest


def matmul(op: MatMul, target: Target, rounded: Rounded) -> Tensor | None:
    left, right = factors(op)
    if (tile := _tile(target)) is None or op.dtype != FLOAT32 or right.rank != 2:
        return None
    matrix, first_panel = _chosen_from(right, tile)
    codes = codes_of(matrix) if matrix.is_constant else None
    if codes is None or (run := codes.longest_run(16)) is None:
        return None
    planes = next(bits for bits in _PLANES if sum(bits) >= codes.bits and run * bits[-1] % WORD_BITS == 0)
    shift = 128 if planes == (8,) and tile.product != "vpdpbusd" else 0  # these multiply signed bytes
    scale, zero, *minimum = codes.parameters
    common_zero = scalar_of(zero)
    terms = [_factors(scale), [] if common_zero is not None else [zero], *map(_factors, minimum)]
    stored = [[_stored(x, hint(matrix.shape[1]), codes.block // run, tile) for x in term] for term in terms]
    scales, zeros, *minima = (tuple(factor for factor, _ in term) for term in stored)
    coded = CodedTile(tile, run, planes, scales, zeros, minima[0] if minima else (), codes.lowest + shift)

    rows, depth = product(left.shape[:-1]), hint(left.shape[-1])
    key = left.reshape((rows, depth)), run, 0 if common_zero is None else common_zero - coded.lowest
    if key not in rounded:
        records = (rows, depth // run * record_bytes(run))
        rounded[key] = RoundedRows(UINT8, records, (contiguous_rows(key[0]),), 0, *key[1:]).tensor
    weights = [*_planes(codes, planes, run, shift, tile), *(x for term in stored for _, x in term)]
    operands, shape = (rounded[key], first_panel, *weights), (rows, op.shape[-1])
    return CodedGemm(FLOAT32, shape, operands, op.flops, tile, (), (rows,), None, False, coded=coded).tensor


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


def _factors(x: Tensor) -> list[Tensor]:
    """Small tensors whose product is `x`. A scale in 16 bits, or that is a count of a larger one, stays so."""
    if parts := operands_of(x, "mul"):
        return [*_factors(parts[0]), *_factors(parts[1])]
    if (parts := operands_of(x, "neg")) and is_float((found := _factors(parts[0]))[0].dtype):
        return [-found[0], *found[1:]]
    if (parts := operands_of(x, "cast")) and parts[0].dtype.itemsize < x.dtype.itemsize and parts[0].dtype.kind != "b":
        return parts
    return [x]


def _stored(x: Tensor, columns: int, runs: int, tile: Tile) -> tuple[Factor, Tensor]:
    """A value for each block and column, as [panels, values, tile.columns]. A block has so many `runs`."""
    flat = (x.size // columns, columns)
    shape = common_shape([x.region], flat)
    *axes, across = (x := x.reshape(shape if shape and shape[-1] == columns else flat)).region.axes
    while axes and axes[-1][1] == 0:
        runs *= hint(axes.pop()[0])
    values = x.view([across, *axes]).reshape((columns, product(size for size, _ in axes)))
    return Factor(x.dtype, runs), _by_panel(values, tile)


def _by_panel(x: Tensor, tile: Tile) -> Tensor:
    """[columns, steps, ...] as [panels, steps, tile.columns, ...]."""
    whole = extended(x, 0, tile.columns)
    return whole.reshape((whole.shape[0] // tile.columns, tile.columns, *x.shape[1:])).move_axis(1, 2).copy()


def _planes(codes: Codes, planes: tuple[int, ...], run: int, shift: int, tile: Tile) -> list[Tensor]:
    """Each as [panels, words, tile.columns, GROUP]. The fields of a run's bytes hold its first codes, then the next."""
    unsigned = codes.unsigned.move_axis(-1, 0)
    columns, depth = unsigned.shape[0], product(unsigned.shape[1:])
    unsigned, packed = (unsigned ^ shift if shift else unsigned).reshape((columns, depth)), []
    for number, bits in enumerate(planes):
        part = unsigned if len(planes) == 1 else unsigned >> planes[0] if number else unsigned & (1 << bits) - 1
        fields = part.reshape((columns, depth // run, 8 // bits, run * bits // 8))
        joined = fields.select(2, 0)
        for field in range(1, 8 // bits):
            joined = joined + fields.select(2, field) * (1 << field * bits)
        packed.append(_by_panel(joined.reshape((columns, depth * bits // WORD_BITS, GROUP)), tile))
    return packed
