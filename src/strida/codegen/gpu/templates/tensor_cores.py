"""Products of halves on NVIDIA's tensor cores, summed in float32.

Both operands are contiguous along the depth. Asynchronous copies keep several steps' tiles on their way to shared
memory, from where each warp loads 16 x 16 fragments and multiplies them. The layouts of the fragments are those that
the PTX manual gives for `mma.m16n8k16`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from strida import tuning
from strida.codegen.gpu.kernel import Kernel
from strida.codegen.gpu.templates.products import Product, Share, TileEpilogue
from strida.codegen.gpu.templates.teams import WARP
from strida.codegen.gpu.templates.tiles import spread
from strida.codegen.kernel.ir import F32, U16, U32, Index, Value
from strida.ir.dtypes import DType
from strida.ir.estimates import may_reach
from strida.passes.schedule import Group

CHUNK = 8  # halves that one copy moves


@dataclass(eq=False, repr=False)
class TensorProduct(Product):
    """The depth of each tap is a multiple of CHUNK, and the padding is zero."""


def tensor_product(k: Kernel, group: Group) -> str:
    assert isinstance(group.anchor, TensorProduct)
    _TensorProduct(k, Share(k, group, group.anchor.tile.workers * WARP)).write()
    return "tensor_matmul" if group.anchor.window is None else "tensor_conv"


def swizzled(k: Kernel, row: Index, column: Index, length: int) -> Index:
    """Where a chunk lies in a shared tile with rows of `length`. Eight rows' chunks then use all the banks once."""
    chunks = min(length // CHUNK, 8)
    return row * length + (k.value(column // CHUNK) ^ row // (8 // chunks) % chunks) * CHUNK


def copy_chunk(k: Kernel, target: Value, source: Value, conditions: Sequence[Value], reused: bool = False) -> None:
    """Starts a copy to shared memory, of zeros unless the conditions hold. What is `reused` stays in L1."""
    text = f"cp.async.{'ca' if reused else 'cg'}.shared.global [$1], [$2], 16, $3;"
    k.ptx_effect(text, target, source, k.where(conditions, 16, 0))


def fragment(k: Kernel, place: Value, transposed: bool = False) -> Value:
    """Four 8 x 8 blocks, to whose rows the warp's threads point in turn."""
    return k.ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0}}, [$1];", U32.wide(4), place)


def multiply_add(k: Kernel, half: DType, left: Value, right: Value, sums: Sequence[Value]) -> list[Value]:
    """A 16 x 16 fragment times two of 16 x 8, added to their two blocks of sums."""
    kind = "f16" if half.name == "float16" else "bf16"
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{$0}}, {{$1}}, {{$2}}, {{$3}};"
    halves = [k.shuffle(right, right, pair) for pair in ((0, 1), (2, 3))]
    return [k.ptx(text, F32.wide(4), left, part, total) for part, total in zip(halves, sums, strict=True)]


def _column_of(row: Index) -> Index:
    """Which column of the product a row of the right tile holds. In this order a thread ends up with 8 neighbours."""
    return row // 32 * 32 + row % 8 // 2 * 8 + row % 32 // 8 * 2 + row % 2


class _TensorProduct:
    def __init__(self, k: Kernel, share: Share) -> None:
        assert isinstance(share.steps, int)
        self.k, self.share, self.tile, self.steps = k, share, share.tile, share.steps
        tile, self.windows = self.tile, share.windows()
        self.stages = min(tile.stages, self.steps)
        self.left, self.right = (k.shared(U16, self.stages * size * tile.depth) for size in (tile.rows, tile.columns))
        rows, self.column = spread(k, tile.rows, tile.depth, CHUNK)
        self.pixels = [(row, self.windows.row(k.clamp(share.top + row, share.rows, tile.rows))) for row in rows]
        stride = k.size(share.right.region.strides[-1])
        self.lines = [
            (row, share.matrix + k.clamp(share.left + _column_of(row), share.columns, tile.columns) * stride)
            for row in spread(k, tile.columns, tile.depth, CHUNK)[0]
        ]
        across = tile.columns // tile.worker_columns
        down, over, self.lane = k.unravel(k.thread, (tile.workers // across, across, WARP))
        self.warp_top, self.warp_left = down * tile.worker_rows, over * tile.worker_columns

    def write(self) -> None:
        k, tile = self.k, self.tile
        ahead = self.steps if self.steps == self.stages else self.stages - 1
        early = self.share.right.buffer.constant  # weights need not wait for the kernel before
        for step in range(ahead * early):
            self.fetch_right(step)
        k.await_inputs()
        for step in range(ahead):
            self.fetch_left(step)
            if not early:
                self.fetch_right(step)
            k.ptx_effect("cp.async.commit_group;")
        rows = [self.warp_top + self.lane // 4 + row for row in range(0, tile.worker_rows, 8)]
        columns = [self.warp_left + self.lane % 4 * 8 + column for column in range(0, tile.worker_columns, 32)]
        few = tile.worker_rows * tile.worker_columns <= tuning.GPU_FEW_SUMS * WARP
        if epilogue := TileEpilogue(self.share, rows, columns, 8) if few else None:
            epilogue.preload()
        blocks = range(tile.worker_columns // 8)
        sums = [[k.variable(0, F32.wide(4)) for _ in blocks] for _ in range(tile.worker_rows // 16)]
        for index in k.range(0, self.steps):
            k.ptx_effect(f"cp.async.wait_group {ahead - 1};")
            k.barrier()
            if ahead < self.steps:  # into the stage that every warp has just finished with
                with k.when(index + ahead < self.steps):
                    self.fetch_left(index + ahead)
                    self.fetch_right(index + ahead)
            k.ptx_effect("cp.async.commit_group;")
            self.multiply(sums, index % self.stages)
        vectors = [
            k.vector([block.load().lane(lower + lane) for block in line[first : first + 4] for lane in (0, 1)])
            for line in sums
            for lower in (0, 2)
            for first in blocks[::4]
        ]
        (epilogue or TileEpilogue(self.share, rows, columns, 8)).finish(vectors)

    def depth(self, step: Index) -> Index:
        return self.share.first_depth + step * self.tile.depth + self.column

    def fetch_left(self, step: Index) -> None:
        tile, tap = self.tile, self.windows.column(self.depth(step), self.share.depth_step)
        stage = self.left + step % self.stages * (tile.rows * tile.depth)
        for row, pixel in self.pixels:
            copy_chunk(self.k, stage + swizzled(self.k, row, self.column, tile.depth), *self.windows.locate(pixel, tap))

    def fetch_right(self, step: Index) -> None:
        k, tile, depth = self.k, self.tile, self.depth(step)
        inside = k.bounds(depth, self.windows.depth, self.share.depth_step)
        stage = self.right + step % self.stages * (tile.columns * tile.depth)
        small = not may_reach(self.share.right.size, tuning.GPU_FEW_WEIGHTS + 1)
        for row, line in self.lines:
            copy_chunk(
                k, stage + swizzled(k, row, self.column, tile.depth), line + k.where(inside, depth, 0), inside, small
            )

    def multiply(self, sums: list[list[Value]], stage: Value) -> None:
        k, tile, lane = self.k, self.tile, self.lane
        left = self.left + (stage * tile.rows + self.warp_top) * tile.depth
        right = self.right + (stage * tile.columns + self.warp_left) * tile.depth
        totals = [[block.load() for block in line] for line in sums]
        for first in range(0, tile.depth, 16):
            mine = left + swizzled(k, lane % 16, lane // 16 * CHUNK + first, tile.depth)
            lefts = [fragment(k, mine + row * tile.depth) for row in range(0, tile.worker_rows, 16)]
            mine = right + swizzled(k, lane % 8 + lane // 16 * 8, lane // 8 % 2 * CHUNK + first, tile.depth)
            rights = [fragment(k, mine + row * tile.depth) for row in range(0, tile.worker_columns, 16)]
            for a, line in zip(lefts, totals, strict=True):
                for number, b in enumerate(rights):
                    pair = slice(2 * number, 2 * number + 2)
                    line[pair] = multiply_add(k, self.share.right.dtype, a, b, line[pair])
        for variables, line in zip(sums, totals, strict=True):
            for variable, total in zip(variables, line, strict=True):
                variable.store(total)
