"""Constant folding. It comes last, so weights are scaled, transformed and packed once and only where used."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from strida import system, tuning
from strida.errors import LimitError
from strida.ir.dtypes import ALIGNMENT, Array
from strida.ir.primitives import in_order
from strida.ir.sizes import hint
from strida.ir.tensor import Buffer, Constant, Map, attributes
from strida.limits import PHYSICAL_MEMORY
from strida.reference import Evaluator, value_of

_WORTH_COUNTING = 1 << 20  # bytes


def aligned_bytes(size: int) -> Array:
    """NumPy asks for huge pages when an array is large, so one big block is faster to walk than many small."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


class Packer(Protocol):
    """Computes some constants sooner than NumPy would."""

    def __contains__(self, buffer: Buffer) -> bool: ...

    def fill(self, buffer: Buffer, result: Array) -> None: ...


def fold(
    buffers: Collection[Buffer],
    poll: Callable[[], None],
    reserve: Callable[[int], None] = lambda size: None,
    packer: Packer | None = None,
) -> dict[Buffer, Array]:
    """The bytes of each buffer. `reserve` hears of those that a model makes from next to nothing, as a range is."""
    folded: dict[Buffer, Array] = {
        x: x.array.reshape(-1).view(np.uint8)  # a table is used where it lies
        for x in buffers
        if isinstance(x, Constant) and x.array.flags.aligned and _bytes(x) > tuning.SMALL_WEIGHT_BYTES
    }
    missing, parts = [buffer for buffer in buffers if buffer not in folded], in_order(buffers)
    sizes = [_bytes(buffer) + -_bytes(buffer) % ALIGNMENT for buffer in missing]
    if max([sum(sizes), *map(_bytes, parts)]) > PHYSICAL_MEMORY:
        raise LimitError("the model's constants do not fit in memory")
    if generated := [_bytes(part) for part in parts if _bytes(part) > _WORTH_COUNTING and part.is_generated]:
        reserve(max(generated))
    block = aligned_bytes(sum(sizes))
    values = _values([buffer for buffer in missing if buffer not in (packer or ())], poll)
    for buffer, size in zip(missing, sizes, strict=True):
        folded[buffer], block = block[: _bytes(buffer)], block[size:]
        result = folded[buffer].view(buffer.dtype)
        if packer and buffer in packer:
            poll()
            packer.fill(buffer, result.reshape(tuple(map(hint, buffer.shape))))
        else:
            value = next(values)
            result.reshape(value.shape)[...] = value
        if size > _WORTH_COUNTING:  # or the process would hold its weights twice
            for source in (part for part in in_order([buffer]) if isinstance(part, Constant)):
                system.drop_mapped_pages(source.array)
    return folded


def _values(buffers: Sequence[Buffer], poll: Callable[[], None]) -> Iterator[Array]:
    """Small ones are computed together, as they may share a long history; large ones one by one, to save memory."""
    sources = {x: x.operands[0] if isinstance(x, Map) and x.op == "copy" else x.tensor for x in buffers}
    small = [
        x
        for x in buffers
        if _bytes(x) <= tuning.SMALL_WEIGHT_BYTES and _bytes(sources[x].buffer) <= tuning.SMALL_WEIGHT_BYTES
    ]
    ready = dict(zip(small, Evaluator({}, {}, poll).run([sources[x] for x in small]), strict=True))
    for buffer in buffers:
        poll()
        yield ready.pop(buffer) if buffer in ready else value_of(sources[buffer])


def _bytes(buffer: Buffer) -> int:
    return hint(buffer.size) * buffer.dtype.itemsize


def digests_of(buffers: Iterable[Buffer]) -> dict[Buffer, str]:
    digests: dict[Buffer, str] = {}
    for buffer in in_order(buffers):
        if isinstance(buffer, Constant):
            content = buffer.identity.encode(errors="surrogatepass") or buffer.array.tobytes()
            recipe = repr((buffer.dtype, buffer.shape, bool(buffer.identity))).encode() + content
        else:
            recipe = repr((attributes(buffer), [(digests[x.buffer], x.region) for x in buffer.operands])).encode()
        digests[buffer] = hashlib.sha256(recipe).hexdigest()[:32]
    return digests
