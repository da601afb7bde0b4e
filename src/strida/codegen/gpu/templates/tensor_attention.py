"""Attention on tensor cores. Each warp takes 16 queries, whose scores and weights never leave its registers."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from strida import tuning
from strida.codegen.gpu.kernel import Kernel
from strida.codegen.gpu.templates.attention import BlockAttention, Head, advance
from strida.codegen.gpu.templates.teams import WARP, Teams
from strida.codegen.gpu.templates.tensor_cores import CHUNK, copy_chunk, fragment, multiply_add
from strida.codegen.kernel import maths
from strida.codegen.kernel.ir import F32, U16, U32, Index, Value
from strida.ir import guards
from strida.ir.estimates import may_reach
from strida.ir.tensor import Tensor
from strida.passes.schedule import Group

HEAD_STEP = 16  # both sizes of a head are multiples of it


@dataclass(eq=False, repr=False)
class TensorAttention(BlockAttention):
    """Its queries, keys and values are halves, in rows of aligned chunks."""


def tensor_attention(k: Kernel, group: Group) -> str:
    _TensorAttention(k, group).write()
    return "tensor_attention"


class _TensorAttention:
    def __init__(self, k: Kernel, group: Group) -> None:
        self.k, self.head = k, Head(k, group, tuning.GPU_ATTENTION_WARPS * WARP, tuning.GPU_ATTENTION_WARPS * 16)
        self.query_tensor, self.key_tensor, self.value_tensor = self.head.op.operands[:3]
        self.half = self.key_tensor.dtype
        self.depth, self.size = guards.static(self.key_tensor.shape[-1]), guards.static(self.value_tensor.shape[-1])
        self.block = tuning.GPU_TENSOR_KEY_BLOCK
        if max(self.depth, self.size) <= tuning.GPU_SMALL_HEAD and may_reach(self.head.keys, self.block + 1):
            self.block *= 2
        self.warp, self.lane = k.unravel(k.thread, (tuning.GPU_ATTENTION_WARPS, WARP))
        self.teams = Teams(k, 4)  # the threads that hold one row of a fragment

    def write(self) -> None:
        k, head, lane = self.k, self.head, self.lane
        queries = self.tile(self.query_tensor, head.top, head.block, self.warp * 16 + lane % 16, lane // 16)
        rows = [self.warp * 16 + lane // 4 + lower for lower in (0, 8)]
        sums = [k.variable(0, F32.wide(4)) for _ in range(self.size // 8)]
        bests, totals = ([k.variable(start, F32) for _ in rows] for start in (-math.inf, 0))
        for first in k.range(0, k.size(head.keys), self.block):
            keys = self.tile(self.key_tensor, first, self.block, lane % 8 + lane // 16 * 8, lane // 8 % 2)
            values = self.tile(self.value_tensor, first, self.block, lane % 16, lane // 16)
            k.ptx_effect("cp.async.wait_all;")
            k.barrier()
            products, weights, factors = self.products(queries, keys), [], []
            for number, (row, best, total) in enumerate(zip(rows, bests, totals, strict=True)):
                scores = [
                    head.score(row, first + lane % 4 * 2 + (8 * n + odd), self.block, block.lane(2 * number + odd))
                    for n, block in enumerate(products)
                    for odd in (0, 1)
                ]
                shift, factor = advance(k, best, self.teams.combine("max", functools.reduce(k.max, scores)))
                weights.append([maths.exp_of_negative(score - shift) for score in scores])
                total.store(sum(weights[-1], total.load() * factor))
                factors += [factor, factor]
            blocks = [block.load() * k.vector(factors) for block in sums]
            self.weigh(blocks, weights, values)
            for variable, block in zip(sums, blocks, strict=True):
                variable.store(block)
            k.barrier()
        for number, (row, total) in enumerate(zip(rows, totals, strict=True)):
            pairs = [k.shuffle(block.load(), block.load(), (2 * number, 2 * number + 1)) for block in sums]
            vectors = [(lane % 4 * 2 + 8 * n, pair) for n, pair in enumerate(pairs)]
            head.finish(row, self.teams.combine("add", total.load()), vectors, CHUNK)

    def tile(self, x: Tensor, first: Index, rows: int, own_row: Index, own_chunk: Index) -> Value:
        """Starts copying a block of rows to a shared tile. Gives the place in it that this thread shows `fragment`."""
        k, chunks = self.k, guards.static(x.shape[-1]) // CHUNK
        pitch = (chunks + 1) * CHUNK  # an odd number of chunks, so that eight rows use all the banks
        tile = k.shared(U16, rows * pitch)
        for start in range(0, rows * chunks, k.threads):
            row, chunk = k.unravel(k.thread + start, (rows, chunks))
            source = self.head.row(x, k.clamp(first + row, x.shape[-2], rows)) + chunk * CHUNK
            copy_chunk(k, tile + (row * pitch + chunk * CHUNK), source, k.bounds(first + row, x.shape[-2], rows))
        return tile + (own_row * pitch + own_chunk * CHUNK)

    def products(self, queries: Value, keys: Value) -> list[Value]:
        """A block of 16 x 8 for every eight keys."""
        k = self.k
        blocks = [k.value(0, F32.wide(4))] * (self.block // 8)
        for first in range(0, self.depth, 16):
            left = fragment(k, queries + first)
            for n in range(0, len(blocks), 2):
                right = fragment(k, keys + (n * 8 * (self.depth + CHUNK) + first))
                blocks[n : n + 2] = multiply_add(k, self.half, left, right, blocks[n : n + 2])
        return blocks

    def weigh(self, blocks: list[Value], weights: list[list[Value]], values: Value) -> None:
        """Adds the weights times the values. Two blocks of scores lie just as one left fragment does."""
        k = self.k
        pack = f"cvt.rn.{'f16' if self.half.name == 'float16' else 'bf16'}x2.f32 $0, $2, $1;"
        for key in range(0, self.block, 16):
            starts = (key // 4, key // 4 + 2)
            left = k.vector([k.ptx(pack, U32, *line[at : at + 2]) for at in starts for line in weights])
            for n in range(0, len(blocks), 2):
                right = fragment(k, values + (key * (self.size + CHUNK) + n * 8), transposed=True)
                blocks[n : n + 2] = multiply_add(k, self.half, left, right, blocks[n : n + 2])
