"""Draws a graph from a seed, and checks every device's answers."""

from contextlib import nullcontext

import numpy as np

import strida
from tests.properties import arithmetic, layers, views
from tests.properties.guard_pages import guard_pages
from tests.properties.sketch import CALLS, Sketch
from tests.support import DEVICES, assert_same

FAMILIES = {
    "views": views.STEPS,
    "arithmetic": arithmetic.STEPS * 2 + views.STEPS,
    "layers": layers.STEPS * 2 + arithmetic.STEPS + views.STEPS,
    "flow": layers.FLOW * 4 + layers.STEPS + arithmetic.STEPS + views.STEPS,
}


def draw(family, seed):
    """A sketch and its outputs."""
    s = Sketch(np.random.default_rng(seed))
    plain = family in ("views", "arithmetic")
    rank = s.between(1, 4) if plain else s.pick(2, 3, 4, 4, 4)
    sizes = [1, 2, 3, 4, 5, 6, 7, 8, 12] + [16, 17, 33] * (rank < 4) + [70, 300] * (rank < 3)
    if large := family == "layers" and s.chance(0.15):
        rank, sizes = 4, [9, 14, 15, 17, 20]
    later = sizes + [0, 1] * plain
    axes = [[s.pick(*sizes)] * CALLS for _ in range(rank)]
    if not plain and s.chance():
        axes[1] = [s.pick(16, 19, 32)] * CALLS
    for axis in range(rank):
        if s.chance(0.3) and (plain or axis != 1):
            axes[axis] = [s.pick(2, 3, s.pick(*later)), *(s.pick(*later) for _ in range(CALLS - 1))]
    if large:
        axes[:2] = [s.pick(1, 1, 2)] * CALLS, [s.pick(32, 35, 64)] * CALLS
    dtype = s.pick(*arithmetic.DTYPES) if plain else np.float32
    s.tensors.append(s.feed([s.numbers(shape, dtype) for shape in zip(*axes, strict=True)]))
    s.grow([layers.wide_conv], int(large))
    s.grow(FAMILIES[family], s.between(2, 14 if plain else 6))
    return s, list(dict.fromkeys([s.tensors[-1], *(s.pick(*s.tensors) for _ in range(s.pick(0, 0, 1, 2)))]))


def check_graph(family, seed, devices=DEVICES):
    """Even seeds run between guard pages, and odd ones on two threads."""
    s, outputs = draw(family, seed)
    with nullcontext() if seed % 2 else guard_pages():
        for device in devices:
            model = strida.load(s.model(outputs), device=device, threads=1 + seed % 2)
            for call in range(CALLS):
                results = model.run({x.name: x.values[call] for x in s.inputs})
                for x in outputs:
                    tolerance = 0 if x.exact else 1e-3
                    try:
                        assert_same(results[x.name], x.values[call], tolerance, tolerance)
                    except AssertionError as error:
                        raise AssertionError(f"{x.name} in call {call} on {device}: {error}") from None
