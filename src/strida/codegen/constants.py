"""Constant folding. It comes last, so weights are scaled, transformed and packed once and only where used."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from strida import tuning
from strida.errors import LimitError
from strida.ir.dtypes import ALIGNMENT, Array
from strida.ir.primitives import in_order
from strida.ir.sizes import hint
from strida.ir.tensor import Buffer, Constant, Map, attributes
from strida.limits import PHYSICAL_MEMORY
from strida.reference import Evaluator, value_of


def aligned_bytes(size: int) -> Array:
    """NumPy asks for huge pages when an array is large, so one big block is faster to walk than many small."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


class ConstantStore:
    """One model's folded constants, by a digest of how each is made, so that all its plans share them."""

    def __init__(self) -> None:
        self.arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def fold(self, buffers: Iterable[Buffer], poll: Callable[[], None]) -> dict[Buffer, tuple[str, Array]]:
        """The digest and the bytes of each buffer."""
        wanted = list(buffers)
        digests = digests_of(wanted)
        held = {digests[buffer]: array for buffer in wanted if (array := self.arrays.get(digests[buffer])) is not None}
        missing = {digests[buffer]: buffer for buffer in wanted if digests[buffer] not in held}
        for digest, buffer in list(missing.items()):
            is_large = _bytes(buffer) > tuning.SMALL_WEIGHT_BYTES
            if isinstance(buffer, Constant) and buffer.array.flags.aligned and is_large:
                held[digest] = buffer.array.reshape(-1).view(np.uint8)  # a table is used where it lies
                del missing[digest]
        sizes = [_bytes(buffer) + -_bytes(buffer) % ALIGNMENT for buffer in missing.values()]
        if max([sum(sizes), *map(_bytes, digests)]) > PHYSICAL_MEMORY:
            raise LimitError("the model's constants do not fit in memory")
        block = aligned_bytes(sum(sizes))
        for digest, value, size in zip(missing, _values(list(missing.values()), poll), sizes, strict=True):
            held[digest], block = block[: value.nbytes], block[size:]
            held[digest].view(value.dtype).reshape(value.shape)[...] = value
        self.arrays.update(held)
        return {buffer: (digests[buffer], held[digests[buffer]]) for buffer in wanted}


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
