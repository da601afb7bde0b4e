"""Chooses a template for each contraction and window, and arranges its operands the way that template wants.

Packing is itself written in primitives, so constant folding does it for weights, and fusion for the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

from strida.backends.cpu import winograd
from strida.backends.cpu.attention import TiledAttention
from strida.backends.cpu.gemm import Gemm
from strida.backends.cpu.operands import contiguous_rows, in_memory, padded_for, panels, windows
from strida.backends.cpu.stencil import Stencil
from strida.backends.cpu.target import Target
from strida.backends.cpu.tile import Product, Tile
from strida.errors import UnsupportedError
from strida.ir import build
from strida.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8
from strida.ir.guards import at_most
from strida.ir.primitives import Conv, MatMul, Pool, Scan, Scatter, Sort, Window
from strida.ir.regions import Region
from strida.ir.sizes import Shape, Size, hint, product
from strida.ir.tensor import Buffer, Tensor
from strida.passes.attention import Attention
from strida.passes.contractions import is_compressed
from strida.passes.formula import Formula, unpacking
from strida.passes.rewrite import rewrite

_FEW_CHANNELS = 16  # below this, a tap is too short a run for the tile's loop
_LARGEST_STENCIL = 32  # taps in a row


def select(results: Sequence[Tensor], target: Target) -> list[Tensor]:
    def rule(buffer: Buffer) -> Tensor | None:
        if buffer.constant:
            return None
        if isinstance(buffer, MatMul | Conv | Pool | Attention | Scan | Sort | Scatter):
            buffer.operands = tuple(map(in_memory, buffer.operands))
        match buffer:
            case MatMul():
                return _matmul(buffer, target)
            case Conv():
                return _conv(buffer, target)
            case Pool():
                return _pool(buffer)
            case Attention():
                op = buffer
                return TiledAttention(op.dtype, op.shape, op.operands, op.flops, op.score, op.zero_if_nan).tensor
        return None

    return rewrite(results, rule)


def _product(left: Tensor, target: Target) -> Product | None:
    if left.dtype in (INT8, UINT8):
        return target.integer_dot
    return "float32" if left.dtype == FLOAT32 else "float64" if left.dtype == FLOAT64 else None


def _for_tile(tile: Tile, left: Tensor, right: Tensor, fill: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The operands in the integer types that the processor multiplies, and how much that added to the left."""
    if tile.packing == 1:
        return left, right, fill, 0
    if tile.product == "pairs" or right.dtype != INT8:
        return left.cast(INT16), right.cast(INT16), fill.cast(INT16), 0
    wanted = UINT8 if tile.product == "unsigned fours" else INT8
    if left.dtype == wanted:
        return left, right, fill, 0
    return (left ^ -128).cast(wanted), right, (fill ^ -128).cast(wanted), 128 if wanted == UINT8 else -128


def _tile(left: Tensor, right: Tensor, columns: Size, target: Target) -> Tile | None:
    product = _product(left, target)
    if product is None:
        return None
    return Tile.choose(target, "pairs" if right.dtype == UINT8 else product, columns)


def _matmul(op: MatMul, target: Target) -> Tensor:
    left, right = op.operands
    *batch, count, columns = op.shape
    shared = next(n for n in range(len(batch) + 1) if all(s == 0 for s in right.region.strides[n:-2]))
    right = right.view(right.region.axes[:shared] + right.region.axes[-2:])  # batch axes that share it become rows
    rows = Region(left.shape[shared:-1], left.region.strides[shared:-1])
    tile = _tile(left, right, columns, target)
    weights = right.unbroadcast().is_constant
    if tile is None or columns == 1 or (not weights and hint(product(rows.shape)) < tile.rows // 2):
        # Nothing would be reused from a packed panel.
        a, b = (x.cast(op.dtype) for x in op.operands)
        return build.reduce("add", a.unsqueeze(-2) * b.move_axis(-1, -2).unsqueeze(-3), [-1], keep=False)
    fill = build.full((), 0, left.dtype)
    left, packable, _, shift = _for_tile(tile, left, right, fill)
    left = contiguous_rows(left, tile.packing)
    rows = Region(left.shape[shared:-1], left.region.strides[shared:-1]).merged()
    left = left.view([*left.region.axes[:shared], *(rows.axes or [(1, 0)]), left.region.axes[-1]])
    unpack, operands = None, [panels(packable, tile)]
    if tile.packing == 1 and (not weights or is_compressed(right)):
        formula = unpacking(right) if weights else Formula.of(right)
        if formula is not None and formula.reads:
            unpack, operands = tuple(formula.terms), formula.reads
    layout = tuple(batch[:shared]), rows.shape or (1,), None, False, unpack
    result = Gemm(op.dtype, op.shape, (left, fill, *operands), op.flops, tile, *layout).tensor
    return result - build.reduce("add", op.operands[1].cast(INT32), [-2]) * shift if shift else result


def _conv(op: Conv, target: Target) -> Tensor:
    image, weights, fill = op.operands
    depth, outputs = weights.shape[-2:]
    if depth == 1 and op.groups > 1 and _fits_stencil(op.window):
        return _depthwise(op)
    if winograd.pays(op, target):
        return winograd.convolve(op, target)
    tile = _tile(image, weights, outputs // op.groups, target)
    if tile is None:
        raise UnsupportedError(f"{op.origin}: convolution of {image.dtype} is not supported")
    image, packable, fill, shift = _for_tile(tile, image, weights, fill)
    batch: Shape = (op.groups,) if op.groups > 1 else ()
    # [groups, N, spatial..., depth]
    left = image.reshape((*image.shape[:-1], *batch, depth))
    left = contiguous_rows(left.move_axis(-2, 0) if batch else left, tile.packing, fill)
    packable = build.pad(packable, [0] * weights.rank, [0] * (weights.rank - 2) + [left.shape[-1] - depth, 0])
    right = packable.reshape((product(packable.shape[:-1]), *batch, outputs // op.groups)).move_axis(0, -2)
    window: Window | None = op.window
    rows = op.shape[:-1]
    if hint(depth) < _FEW_CHANNELS and not batch:
        left = windows(padded_for(left, op.window, rows[1:], fill), op.window, rows[1:])
        window = None
    elif _stays_inside(op):
        left, window = windows(left, op.window, rows[1:]), None
    if window is None:
        axes = left.region.axes
        row_axes = Region.of(axes[len(batch) : len(batch) + len(rows)]).merged().axes or [(1, 0)]
        tap_axes = Region.of(axes[len(batch) + len(rows) :]).merged().axes
        if not tap_axes or tap_axes[-1][1] != 1:
            tap_axes.append((1, 0))
        left, rows = left.view(axes[: len(batch)] + row_axes + tap_axes), tuple(size for size, _ in row_axes)
    padding = fill.broadcast(left.shape[-1:]).copy() if window else fill
    shape = (*op.shape[:-1], *batch, outputs // op.groups)
    gemm = Gemm(op.dtype, shape, (left, padding, panels(right, tile)), op.flops, tile, batch, rows, window, True)
    result = gemm.tensor.reshape(op.shape)
    return (
        result - build.reduce("add", weights.cast(INT32), range(weights.rank - 1), False) * shift if shift else result
    )


def _stays_inside(op: Conv) -> bool:
    axes = zip(op.operands[0].shape[1:-1], op.shape[1:-1], *op.window, strict=True)
    return all(
        before == 0 and at_most((count - 1) * stride + (taps - 1) * gap + 1, size)
        for size, count, taps, stride, gap, before in axes
    )


def _fits_stencil(window: Window) -> bool:
    return len(window.kernel) <= 2 and max(window.kernel) <= _LARGEST_STENCIL


def _stencil(op: Conv | Pool, kind: str, image: Tensor, fill: Tensor, *weights: Tensor) -> Tensor:
    window, shape = op.window, op.shape
    if len(window.kernel) == 1:
        window = Window((1, *window.kernel), (1, *window.strides), (1, *window.dilations), (0, *window.before))
        image, shape = image.unsqueeze(1), (shape[0], 1, *shape[1:])
    operands = (contiguous_rows(image), fill.broadcast(shape[-1:]).copy(), *weights)
    return Stencil(op.dtype, shape, operands, op.flops, kind, window).tensor


def _depthwise(op: Conv) -> Tensor:
    image, weights, fill = op.operands
    copies = op.shape[-1] // op.groups  # each channel feeds this many outputs
    image = image.unsqueeze(-1).broadcast((*image.shape, copies)).reshape((*image.shape[:-1], op.shape[-1]))
    weights = weights.cast(INT32) & 0xFFFF if op.dtype == INT32 else weights
    return _stencil(op, "dot", image, fill, weights.copy())


def _pool(op: Pool) -> Tensor:
    image = op.operands[0]
    fill = build.full((), build.identity_of(op.op, op.dtype), op.dtype)
    if _fits_stencil(op.window) and op.dtype != BOOL:
        return _stencil(op, op.op, image, fill)
    sizes = op.shape[1:-1]
    spread = windows(padded_for(image, op.window, sizes, fill), op.window, sizes)
    return build.reduce(op.op, spread, range(1 + len(sizes), spread.rank - 1), keep=False)
