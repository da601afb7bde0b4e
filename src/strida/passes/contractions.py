"""Lets matmuls and convolutions absorb what is around them: zero padding, batch norm and other scales."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strida import tuning
from strida.ir.dtypes import is_float, is_half
from strida.ir.primitives import Conv, MatMul, Raster, in_order
from strida.ir.regions import Region
from strida.ir.sizes import Size, expected, hint, never_negative
from strida.ir.tensor import Buffer, Map, Tensor
from strida.passes.formula import is_smaller_unpacked
from strida.passes.halves import as_stored
from strida.passes.rewrite import count_uses, is_whole, made_by, peak_of, rewrite, scalar_of


def absorb(results: Sequence[Tensor]) -> list[Tensor]:
    uses = count_uses(results)
    peaks: dict[Buffer, float] = {}  # of weights that have been scaled, which need not be looked through again

    def rule(buffer: Buffer) -> Tensor | None:
        if buffer.constant:
            return None
        if isinstance(buffer, Conv):
            return _without_padding(buffer)
        if isinstance(buffer, Map) and buffer.op in ("add", "mul") and is_float(buffer.dtype):
            return _fold_affine(buffer, uses, peaks)
        return None

    return rewrite(results, rule, uses)


def is_compressed(weights: Tensor) -> bool:
    """Whether these constant weights are stored as integer codes, which folding would expand."""
    return any(isinstance(part, Map) and part.op == "dequantize" for part in in_order([weights.buffer]))


def is_kept_small(weights: Tensor) -> bool:
    """Whether they are compressed, or so many halves that widening them would cost more in memory than it saves."""
    is_large = expected(weights.unbroadcast().size) >= tuning.FEWEST_KEPT_HALVES
    return is_compressed(weights) or (is_large and is_half(as_stored(weights).dtype))


def unfolded(weights: Tensor, depth: int = 32) -> Tensor:
    """Compressed weights as work for the run, so that only their codes are stored."""
    source = weights.buffer
    if not (depth and isinstance(source, Map) and source.op != "gather" and is_smaller_unpacked(source)):
        return weights
    computed = replace(source, operands=tuple(unfolded(x, depth - 1) for x in source.operands))
    computed.constant = False
    return Tensor(computed, weights.region)


def _fold_affine(step: Map, uses: Counter[Buffer], peaks: dict[Buffer, float]) -> Tensor | None:
    """Rewrites `(contraction + bias) * c` and `(contraction + bias) + c`, for a constant c per output channel."""
    x, change = step.operands
    if not change.buffer.constant or uses[x.buffer] > 1 or not is_whole(x):
        return None
    bias = None
    if terms := made_by(x.buffer.tensor, "add"):
        x, bias = terms
    source = x.buffer
    if not isinstance(source, Conv | MatMul) or uses[source] > 1 or not is_whole(x) or source.scope is not step.scope:
        return None
    factor, offset = per_channel(change, source), None if bias is None else per_channel(bias, source)
    if factor is None or (bias is not None and offset is None):
        return None
    if step.op == "add":
        return None if offset is None else source.tensor + (offset + factor)
    weights = source.operands[1]
    if source not in peaks and (not weights.unbroadcast().is_constant or is_kept_small(weights)):
        return None
    # Every value of the model may be finite although the scaled weights or bias would not be.
    peak = max(peaks.get(source) or peak_of(weights), 0 if offset is None else peak_of(offset)) * peak_of(factor)
    if not peak < float(np.finfo(source.dtype).max):
        return None
    scaled = replace(source, operands=(source.operands[0], weights * factor, *source.operands[2:]))
    scaled.origin, uses[scaled] = source.origin, 1
    peaks[scaled] = peak
    return scaled.tensor if offset is None else scaled.tensor + offset * factor


def per_channel(x: Tensor, source: Buffer) -> Tensor | None:
    """`x` as a constant vector, if it varies along `source`'s last axis alone."""
    region = x.region.reshaped(source.shape)
    if region is None or any(stride != 0 for stride in region.strides[:-1]):
        return None
    vector = x.view(region.axes[-1:])
    return vector if vector.is_constant else None


def _without_padding(conv: Conv) -> Tensor | None:
    """Turns an explicit pad, of the value that the convolution pads with anyway, into part of its window."""
    image, weights, fill = conv.operands
    padded, value = image.buffer, scalar_of(fill)
    if not isinstance(padded, Raster) or value is None or image.region.inverse(padded.size) is None:
        return None
    inner = [pair for pair in zip(padded.operands, padded.targets, strict=True) if scalar_of(pair[0]) != value]
    if len(inner) != 1:
        return None
    ((source, target),) = inner
    sizes: list[Size] = [1] * image.rank
    strides: list[Size] = [0] * image.rank
    for size, stride, source_stride in zip(*target[:2], source.region.strides, strict=True):
        if size != 1:
            if stride not in image.region.strides:
                return None
            axis = image.region.strides.index(stride)
            sizes[axis], strides[axis] = size, source_stride
    corner = _corner(target.offset, image.region)
    if corner is None or (sizes[0], sizes[-1]) != (image.shape[0], image.shape[-1]):
        return None
    if not all(never_negative(whole - at - size) for whole, at, size in zip(image.shape, corner, sizes, strict=True)):
        return None
    before = tuple(old + new for old, new in zip(conv.window.before, corner[1:-1], strict=True))
    bare = source.view(list(zip(sizes, strides, strict=True)))
    return replace(conv, operands=(bare, weights, fill), window=conv.window._replace(before=before)).tensor


def _corner(offset: Size, region: Region) -> list[int] | None:
    """The index that lies at `offset`, if it is the same in every call."""
    index = [0] * len(region.shape)
    for axis in region.memory_order():
        if (stride := region.strides[axis]) != 0:
            index[axis] = hint(offset) // hint(stride)
            offset = offset - index[axis] * stride
    return index if offset == 0 else None
