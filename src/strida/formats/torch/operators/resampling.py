"""Interpolation, and sampling at a grid."""

from __future__ import annotations

import numpy as np

from strida.formats.torch.emitter import Emitter, Size, Value
from strida.formats.torch.rules import NotCovered, Rule, translates
from strida.ir.dtypes import FLOAT32, FLOAT64, INT64

_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_EXACT = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
_ANTIALIASED = {"antialias": 1, "exclude_outside": 1}


def _resize(
    g: Emitter,
    x: Value,
    sizes: list[Size] | None,
    scales: list[float] | None,
    corners: bool,
    options: dict[str, object],
) -> Value:
    if corners:
        options = options | {"coordinate_transformation_mode": "align_corners"}
    axes = list(range(2, x.rank))
    if sizes is None or (scales and not corners):
        assert scales
        # Positions follow the factors, even where the sizes are rounded down.
        known = zip(x.shape[2:], g.result.shape[2:], scales, strict=True)
        if not corners and not all(isinstance(old, int) and old * scale == new for old, new, scale in known):
            return g.op("Resize", x, None, g.constant([1, 1, *map(_not_below, scales)], FLOAT32), **options)
        sizes = [_scaled(g, x.size(axis), scale) for axis, scale in zip(axes, scales, strict=True)]
    return g.op("Resize", x, None, None, [x.size(0), x.size(1), *sizes], **options)


def _not_below(scale: float) -> np.float32:
    """A factor that was rounded down to a float32 could lose the last row."""
    rounded = np.float32(scale)
    return rounded if float(rounded) >= scale else np.nextafter(rounded, np.float32(np.inf))


def _scaled(g: Emitter, size: Size, scale: float) -> Size:
    return int(size * scale) if isinstance(size, int) else (size.to(FLOAT64) * scale).to(INT64)


def _rule(takes_corners: bool, options: dict[str, object]) -> Rule:
    def rule(g: Emitter, x: Value, sizes: list[Size] | None, *rest: object) -> Value:
        corners, factors = (bool(rest[0]), rest[1:]) if takes_corners else (False, rest)
        listed = factors[0] if factors and isinstance(factors[0], list) else factors
        return _resize(g, x, sizes, [scale for scale in listed if isinstance(scale, float)], corners, options)

    return rule


translates(*(f"upsample_nearest{n}d" for n in (1, 2, 3)))(_rule(False, {**_NEAREST}))
translates(*(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)))(_rule(False, {**_EXACT}))
translates("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(_rule(True, {"mode": "linear"}))
translates("upsample_bicubic2d")(_rule(True, {"mode": "cubic"}))
translates("_upsample_bilinear2d_aa")(_rule(True, {"mode": "linear", **_ANTIALIASED}))
translates("_upsample_bicubic2d_aa")(_rule(True, {"mode": "cubic", "cubic_coeff_a": -0.5, **_ANTIALIASED}))


@translates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(g: Emitter, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return g.op("GridSample", x.to(g.dtype), grid.to(g.dtype), align_corners=int(align_corners), **modes)


@translates("affine_grid_generator")
def affine_grid(g: Emitter, theta: Value, sizes: list[Size], align_corners: bool) -> Value:
    batch, _, *spatial = sizes
    if any(isinstance(size, int) and size == 1 for size in spatial):
        raise NotCovered
    grid = g.op("Gather", theta, -1, axis=2).reshape([batch, *[1] * len(spatial), len(spatial)])
    for axis, size in enumerate(spatial):
        length, steps = g.cast(size, theta.dtype), g.arange(size).to(theta.dtype) * 2
        places = steps / (length - 1) - 1 if align_corners else (steps + 1) / length - 1
        weights = g.op("Gather", theta, len(spatial) - 1 - axis, axis=2).unsqueeze(*range(1, len(spatial) + 1))
        grid = grid + weights * places.unsqueeze(*range(1, len(spatial) - axis + 1))
    return grid
