"""Operators that slice, move and index."""

import math

import numpy as np

from tests.formats.tflite.builder import options
from tests.formats.tflite.cases import (
    OPEN,
    Case,
    i32,
)
from tests.formats.tflite.generators.draw import MOVABLE, QUANTIZED, family, least, like


@family
def strided_slice(draw):
    shape = draw.shape()
    x, entries = draw.tensor(draw.choice(MOVABLE), shape), []
    masks = dict.fromkeys(["beginMask", "endMask", "shrinkAxisMask", "newAxisMask", "ellipsisMask"], 0)
    skipped = draw.randrange(len(shape)) if draw.random() < 0.3 else None
    for axis, size in enumerate(shape[: draw.randint(1, len(shape)) if skipped is None else None]):
        if not masks["newAxisMask"] and draw.random() < 0.15:
            masks["newAxisMask"] = 1 << len(entries)
            entries.append((0, 0, 1))
        bit, reach = 1 << len(entries), least(size)
        if axis == skipped:
            masks["ellipsisMask"] = bit
            entries.append((0, 0, 1))
        elif draw.random() < 0.2:
            masks["shrinkAxisMask"] |= bit
            entries.append((draw.axis(reach), draw.axis(reach), 1))
        else:
            masks |= {mask: masks[mask] | bit for mask in ("beginMask", "endMask") if draw.random() < 0.35}
            step = draw.one(1, 1, 2, 3, -1, -2)
            entries.append((*sorted(draw.sizes(2, -reach - 2, reach + 2), key=lambda end: end % reach * step), step))
    starts, ends, steps = map(list, zip(*entries, strict=True))
    settings = options("StridedSlice", **masks)
    if draw.random() < 0.2:  # the ends are lengths, which LiteRT takes on trust
        fixed = list(map(least, shape))
        starts, steps = [draw.axis(size) for size in fixed], draw.sizes(len(shape), high=2)
        ends = [draw.randint(1, size - start % size) for start, size in zip(starts, fixed, strict=True)]
        return Case(
            "STRIDED_SLICE", [x, draw.given(starts), ends, steps], options("StridedSlice", offset=True), steps=0
        )
    return Case("STRIDED_SLICE", [x, draw.given(starts), draw.given(ends), steps], settings, steps=0)


@family
def movement(draw):
    shape = draw.shape()
    x, rank, axis = draw.tensor(draw.one("float32", "int32", *QUANTIZED), shape), len(shape), draw.axis(len(shape))
    index, count, out = draw.one("int32", "int64"), draw.randint(1, 3), like(x, ())

    def along(size):
        return like(x, [size if other == axis % rank else own for other, own in enumerate(shape)])

    starts, mode = [draw.randrange(least(size)) for size in shape], draw.one(0, 1)
    sizes = [draw.one(-1, draw.randint(0, least(size) - start)) for size, start in zip(shape, starts, strict=True)]
    margins = draw.given([draw.sizes(2, 0, 2) for _ in shape], index)
    mirrored = np.array([draw.sizes(2, 0, least(size) - 1 + mode) for size in shape], index)
    parts = draw.sizes(count, 0, 3)
    cuts = [-1 if place == 1 else part for place, part in enumerate(parts)]
    first = draw.randrange(rank)
    name, operands, settings, outputs = draw.one(
        ("TRANSPOSE", [x, [draw.one(own, own - rank) for own in draw.sample(range(rank), rank)]], None, 1),
        ("CONCATENATION", [x, *map(along, parts)], options("Concatenation", axis=axis), 1),
        ("PACK", [x] * count, options("Pack", valuesCount=count, axis=draw.axis(rank + 1)), 1),
        ("UNPACK", [along(count)], options("Unpack", num=count, axis=axis), count),
        ("SPLIT", [axis, along(2 * count)], options("Split", numSplits=count), count),
        ("SPLIT_V", [along(sum(parts)), draw.given(cuts, index), axis], options("SplitV", numSplits=count), count),
        ("SLICE", [x, draw.given(starts, index), draw.given(sizes, index)], None, 1),
        ("PAD", [x, margins], None, 1),
        ("PADV2", [x, margins, out], None, 1),
        ("MIRROR_PAD", [x, mirrored], options("MirrorPad", mode=mode), 1),
        ("TILE", [x, draw.given(draw.sizes(rank, high=3), index)], None, 1),
        ("REVERSE_V2", [x, draw.given(list(range(first, draw.randint(first + 1, rank))))], None, 1),
        ("EXPAND_DIMS", [x, np.array(draw.axis(rank + 1), index)], None, 1),
        ("SQUEEZE", [along(1)], options("Squeeze", squeezeDims=draw.one([], [axis], [axis, axis % rank])), 1),
        (
            "BROADCAST_TO",
            [like(x, draw.broadcastable(list(map(least, shape)))), draw.given(list(map(least, shape)), index)],
            None,
            1,
        ),
    )
    return Case(name, operands, settings, [out] * outputs, steps=0)


@family
def blocks(draw):
    x, count = draw.tensor(draw.one("float32", "int32", "q int8", "q uint8"), ()), draw.one(1, 2)
    block, *sizes = draw.sizes(3, high=3)
    factors, channels, batch = draw.sizes(count, high=3), draw.one(1, 3, OPEN), draw.one(1, 2, OPEN)
    margins = [draw.sizes(2, 0, factor // 2) for factor in factors]
    padded = [factor * (size + 1) - sum(ends) for factor, size, ends in zip(factors, sizes, margins, strict=False)]
    stacked = [math.prod(factors) * 2, *draw.sizes(count, 2), channels]
    name, shape, operands, kind = draw.one(
        ("DEPTH_TO_SPACE", [batch, *draw.shape(2, 2), block * block * 2], [], "DepthToSpace"),
        ("SPACE_TO_DEPTH", [batch, *(size * block for size in sizes), channels], [], "SpaceToDepth"),
        ("SPACE_TO_BATCH_ND", [batch, *padded, channels], [factors, draw.given(margins)], None),
        ("BATCH_TO_SPACE_ND", stacked, [factors, draw.given(margins)], None),
    )
    return Case(name, [like(x, shape), *operands], kind and options(kind, blockSize=block), steps=0)


@family
def indexing(draw):
    shape, index = draw.shape(), draw.one("int32", "int64")
    x, rank = draw.tensor(draw.choice(MOVABLE), shape), len(shape)
    axis, depth = draw.randrange(rank), draw.randint(1, rank)
    batch, fixed, plain = draw.randint(0, axis), list(map(least, shape)), draw.tensor(draw.choice(MOVABLE[:3]), ())
    picks = i32(*shape[:batch], *draw.shape(0, 2), low=0, high=fixed[axis] - 1, dtype=index)
    counted = draw.one(batch, batch - len(picks.shape)) if batch < len(picks.shape) else batch
    leading = draw.shape(1, 2)
    paths = i32(*leading, depth, low=0, high=min(fixed[:depth]) - 1)
    patch = like(plain, [draw.randint(1, size) for size in fixed])
    segments = i32(*shape[:depth], low=-1, high=3)
    segmented = f"UNSORTED_SEGMENT_{draw.one('MAX', 'MIN', 'SUM')}"
    return draw.one(
        Case("GATHER", [x, picks], options("Gather", axis=draw.one(axis, axis - rank), batchDims=counted), steps=0),
        Case("GATHER_ND", [x, paths], steps=0),
        Case("SCATTER_ND", [paths, like(plain, leading + fixed[depth:]), draw.given(fixed)], out=plain),
        Case("DYNAMIC_UPDATE_SLICE", [like(plain, shape), patch, i32(rank, low=-2, high=6, dtype=index)]),
        Case(
            "ONE_HOT",
            [picks, draw.given(3), plain, plain],
            options("OneHot", axis=draw.randint(-1, len(picks.shape))),
            plain,
        ),
        Case(segmented, [draw.tensor(draw.one("float32", "int32"), shape), segments, draw.given(5)]),
        Case("MATRIX_DIAG", [x], steps=0),
        Case("ZEROS_LIKE", [like(plain, shape)]),
    )
