"""Computes a chain of convolutions in strips of rows, so that the large tensors between them stay in the cache.

An inverted residual block widens its input, filters it and narrows it again; written out whole, the wide tensor
costs more to store and load than to compute. Each strip is just a smaller copy of the chain, and as sizes are
arguments, all strips share the same kernels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from strida import tuning
from strida.ir import build, flow
from strida.ir.primitives import Sliding, Variable, in_order
from strida.ir.sizes import Size, ceil_div, expected, maximum, minimum, varies_in_run
from strida.ir.tensor import Buffer, Map, Tensor
from strida.passes.rewrite import rewrite


@dataclass(eq=False)
class Chain:
    result: Buffer
    members: dict[Buffer, None] = field(default_factory=dict)  # each after those that read it
    largest: Size = 0  # bytes of the largest tensor that one member passes to a window


def split_into_strips(results: Sequence[Tensor]) -> list[Tensor]:
    chains = _chains(results)

    def rule(buffer: Buffer) -> Tensor | None:
        chain = chains.get(buffer)
        if chain is None or chain.result is not buffer or chain.largest == 0:
            return None
        height = buffer.shape[1]
        count = min(-(-expected(chain.largest) // tuning.STRIP_BYTES), tuning.MOST_STRIPS, expected(height) // 2)
        while count > 1 and _waste(chain, count) > tuning.MOST_STRIP_WASTE:
            count -= 1
        if count < 2:
            return None
        if not isinstance(buffer.size, int):
            return _in_a_loop(buffer, chain, expected(height) // count)
        each = ceil_div(height, count)  # equal strips need their kernels written only once
        borders = [*range(0, expected(height), expected(each)), height]
        return build.concat([_rows(buffer, a, b - a, chain, {}) for a, b in pairwise(borders)], 1)

    return rewrite(results, rule)


def _in_a_loop(result: Buffer, chain: Chain, rows: int) -> Tensor:
    """With open sizes, the run works out how many strips it needs. `rows` suit a picture of the typical size."""
    height = result.shape[1]
    fitting = height * tuning.STRIP_BYTES // chain.largest
    trips = ceil_div(height, maximum([fitting, rows]))
    each, whole = ceil_div(height, trips), Variable(result.dtype, result.shape, ())

    def strip(counter: Size) -> tuple[Tensor, Tensor]:
        start = counter * each
        count = minimum([each, height - start])
        return _rows(result, start, count, chain, {}), whole.tensor.slice(1, start, count)

    return flow.fill(whole, trips, strip)


def _chains(results: Sequence[Tensor]) -> dict[Buffer, Chain]:
    order = in_order(x.buffer for x in results)
    readers: dict[Buffer, list[Buffer | None]] = defaultdict(list)
    for x in results:
        readers[x.buffer].append(None)
    chains: dict[Buffer, Chain] = {}
    for buffer in reversed(order):
        splits = isinstance(buffer, Sliding) or (isinstance(buffer, Map) and buffer.op != "gather")
        if splits and len(buffer.shape) == 4 and not buffer.constant and not varies_in_run(buffer.size):
            chain = _joined(buffer, readers[buffer], chains) or Chain(buffer)
            chain.members[buffer] = None
            chains[buffer] = chain
        for place, x in enumerate(buffer.operands):
            plain = x == x.buffer.tensor and (place == 0 or isinstance(buffer, Map))
            readers[x.buffer].append(buffer if plain else None)
    return chains


def _joined(buffer: Buffer, readers: list[Buffer | None], chains: dict[Buffer, Chain]) -> Chain | None:
    """The chain of the buffer's readers, if it can take the buffer too."""
    found = {chains.get(reader) if reader else None for reader in readers}
    chain = found.pop() if len(found) == 1 else None
    if chain is None or chain.result.scope is not buffer.scope:
        return None
    if not any(isinstance(reader, Sliding) for reader in readers):
        return chain
    size, source = buffer.size * buffer.dtype.itemsize, _window_behind(buffer)
    if (
        len(readers) > 1
        or expected(size) <= 2 * tuning.STRIP_BYTES
        or source is None
        or expected(source.flops) > tuning.STRIP_FEW_OPERATIONS * expected(source.size)
    ):
        return None
    chain.largest = max(chain.largest, size, key=expected)
    return chain


def _window_behind(buffer: Buffer, depth: int = 16) -> Sliding | None:
    """The convolution or pool whose epilogue `buffer` is."""
    while isinstance(buffer, Map) and depth:
        buffer, depth = next((x.buffer for x in buffer.operands if x == x.buffer.tensor), buffer), depth - 1
    return buffer if isinstance(buffer, Sliding) else None


def _waste(chain: Chain, count: int) -> float:
    overlaps: dict[Buffer, int] = defaultdict(int)  # in rows, at each border
    repeated = 0.0
    for buffer in chain.members:
        repeated += expected(buffer.flops) * overlaps[buffer] * (count - 1) / expected(buffer.shape[1])
        rows = overlaps[buffer]
        if isinstance(buffer, Sliding):
            (taps, _), (stride, _), (gap, _), _ = buffer.window
            rows = max((rows - 1) * stride + (taps - 1) * gap + 1, 0)
        overlaps.update({x.buffer: rows for x in buffer.operands})
    return repeated / max(sum(expected(member.flops) for member in chain.members), 1)


def _rows(buffer: Buffer, start: Size, count: Size, chain: Chain, done: dict[Buffer, Tensor]) -> Tensor:
    """These rows of a member, computed from just the rows that they need."""

    def part(x: Tensor, start: Size, count: Size) -> Tensor:
        if x.buffer not in chain.members:
            return x.slice(1, start, count)
        if x.buffer not in done:
            done[x.buffer] = _rows(x.buffer, start, count, chain, done)
        return done[x.buffer]

    shape = (buffer.shape[0], count, *buffer.shape[2:])
    if not isinstance(buffer, Sliding):
        strip = replace(buffer, shape=shape, operands=tuple(part(x, start, count) for x in buffer.operands))
    else:
        (taps, _), (stride, _), (gap, _), (top, left) = buffer.window
        image, *rest = buffer.operands
        wanted = start * stride - top
        # A strip that lies wholly in the padding still takes one row, as kernels never see an empty tensor.
        first = minimum([maximum([wanted, 0]), image.shape[1] - 1])
        end = maximum([minimum([wanted + (count - 1) * stride + (taps - 1) * gap + 1, image.shape[1]]), first + 1])
        window = buffer.window._replace(before=(first - wanted, left))
        strip = replace(buffer, shape=shape, operands=(part(image, first, end - first), *rest), window=window)
    strip.origin = buffer.origin
    return strip.tensor
