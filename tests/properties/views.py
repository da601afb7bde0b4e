"""Random steps that only move data."""

import math

import numpy as np

from tests.properties.sketch import require


def with_axis(s, accepts=lambda x: True):
    x = s.recent(lambda x: x.rank and accepts(x))
    return x, s.between(0, x.rank - 1)


def transpose(s):
    x = s.recent(lambda x: x.rank > 1)
    order = s.rng.permutation(x.rank).tolist()
    s.add("Transpose", [x], lambda a: a.transpose(order), perm=order)


def reshape(s):
    """Cuts the size anew, without regard to the present axes."""
    x = s.recent()
    kept = s.between(0, x.rank) if s.chance(0.4) else 0
    rest = math.gcd(*(math.prod(shape[kept:]) for shape in x.shapes))
    require(rest and all(all(shape[:kept]) for shape in x.shapes))
    sizes = []
    for _ in range(s.between(0, 3)):
        sizes.append(s.pick(*(n for n in range(1, min(rest, 64) + 1) if rest % n == 0)))
        rest //= sizes[-1]
    sizes.insert(s.between(0, len(sizes)), -1)
    s.add("Reshape", [x, s.integers([0] * kept + sizes)], lambda a, _: a.reshape(*a.shape[:kept], *sizes))


def reshape_like(s):
    """To a shape that is computed in the graph."""
    x = s.recent()
    other = s.pick(*(y for y in s.tensors if [v.size for v in y.values] == [v.size for v in x.values]))
    shape = s.add("Shape", [other], lambda a: np.array(a.shape, np.int64))
    s.tensors.pop()
    s.add("Reshape", [x, shape], np.reshape, allowzero=1)


def slice_(s):
    x, axis = with_axis(s)
    step = s.pick(1, 1, 1, 2, 3, -1, -2)
    starts = (0, 0, 1, 2, 3, -2, -3) if step > 0 else (-1, 2**62, 2, 3)
    stops = (2**62, 2**62, -1, 2, 5, 9) if step > 0 else (-(2**62), -(2**62), 0)
    ends = [s.settings(lambda options=options: [s.pick(*options)]) for options in (starts, stops)]

    def sliced(a, start, stop, *_):
        return a[(slice(None),) * axis + (slice(start[0], stop[0], step),)]

    s.add("Slice", [x, *ends, s.integers([axis]), s.integers([step])], sliced)


def concat(s):
    x, axis = with_axis(s)

    def others(y):
        return y.dtype, [shape[:axis] + shape[axis + 1 :] for shape in y.shapes], y.rank

    def part():
        if s.chance(0.7):
            return s.recent(lambda y: others(y) == others(x))
        size = s.pick(0, 1, 3, 5)
        return s.fresh([(*shape[:axis], size, *shape[axis + 1 :]) for shape in x.shapes], x.dtype)

    parts = [part() for _ in range(s.between(1, 2))]
    parts.insert(s.between(0, len(parts)), x)
    s.add("Concat", parts, lambda *arrays: np.concatenate(arrays, axis), axis=axis)


def split(s):
    x, axis = with_axis(s)
    require(size := x.shape[axis])
    cut = s.between(0, size)
    s.add("Split", [x, s.integers([cut, size - cut])], lambda a, _: np.split(a, [cut], axis), outputs=2, axis=axis)


def pad(s):
    x = s.recent(lambda x: x.rank)
    amounts = s.settings(lambda: s.rng.choice([0, 0, 0, 1, 2, 3], 2 * x.rank))
    mode = s.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
    require(mode == "constant" or (np.array(amounts.values) < np.tile(x.shapes, 2)).all())
    fill = {"constant_values": s.numbers((), x.dtype) * s.pick(True, False)} if mode == "constant" else {}
    inputs = [x, amounts, *map(s.constant, fill.values())]
    s.add("Pad", inputs, lambda a, pads, *_: np.pad(a, pads.reshape(2, -1).T, mode, **fill), mode=mode)


def tile(s):
    x = s.recent(lambda x: x.rank)
    s.add("Tile", [x, s.settings(lambda: s.rng.choice([1, 1, 2, 3], x.rank))], np.tile)


def broadcast(s):
    x = s.recent()
    axis = s.between(0, x.rank)
    x = s.add("Unsqueeze", [x, s.integers([axis])], lambda a, _: np.expand_dims(a, axis))
    shape = [s.pick(1, 2, 3, 17) if size == 1 else 1 for size in x.shape]
    s.add("Expand", [x, s.integers(shape)], lambda a, _: np.broadcast_to(a, np.broadcast_shapes(a.shape, shape)))


def depth_to_space(s):
    x = s.recent(lambda x: x.rank == 4 and x.shape[1] and x.shape[1] % 4 == 0)
    mode = s.pick("DCR", "CRD")

    def shuffled(a):
        n, c, h, w = a.shape
        if mode == "DCR":
            blocks = a.reshape(n, 2, 2, c // 4, h, w).transpose(0, 3, 4, 1, 5, 2)
        else:
            blocks = a.reshape(n, c // 4, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(n, c // 4, 2 * h, 2 * w)

    s.add("DepthToSpace", [x], shuffled, blocksize=2, mode=mode)


def gather(s):
    x, axis = with_axis(s)
    require(least := min(shape[axis] for shape in x.shapes))
    shape = s.pick((), (1,), (3,), (2, 9))
    draws = [s.rng.integers(-least, least, shape) for _ in x.values]
    index = s.feed(draws) if s.chance() else s.integers(draws[0])
    s.add("Gather", [x, index], lambda a, i: np.take(a, i, axis), axis=axis)


STEPS = [transpose, transpose, reshape, reshape, reshape_like, slice_, slice_, concat, split, pad, tile, broadcast]
STEPS += [depth_to_space, gather]
