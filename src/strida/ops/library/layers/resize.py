"""Resize and Upsample. Each axis is resampled on its own, by small tables of positions and weights."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from strida import tuning
from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, highest, is_float, is_integer, lowest
from strida.ir.graph import Node
from strida.ir.sizes import Size, Sym, ceil_div, exact_quotient, expected, maximum
from strida.ir.tensor import Tensor, apply, as_tensor
from strida.ops.known import known_floats
from strida.ops.library.shapes import along, known_shape
from strida.ops.registry import operator

_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_RADII = {"linear": 1, "bilinear": 1, "cubic": 2}  # how many pixels a filter reaches to each side


class _Stretch(NamedTuple):
    """One axis going from `size` to `length` elements, at the scale `numerator / denominator`."""

    axis: int
    size: Size
    length: Size
    numerator: Size
    denominator: Size
    crop: tuple[Tensor, Tensor] | None = None  # where the result starts and ends, as shares of the axis

    @property
    def is_open(self) -> bool:
        return isinstance(self.numerator - self.denominator, Sym)

    def scale(self, dtype: DType) -> Tensor:
        return as_tensor(self.numerator, dtype) / self.denominator


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution filter, at a distance that is not negative."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return build.where(distance <= 1, near, build.where(distance < 2, far, 0))


def index_within(place: Tensor, size: Size) -> Tensor:
    """A whole number in a float as the nearest index of an axis. NaN gives 0."""
    index = build.where(place > 0, apply("min", place, size), 0).cast(INT64)
    return apply("min", index, size - 1)


@operator("Upsample")
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    stretches = _changing(x, _by_scales(x, range(x.rank), known_floats(scales)))
    if mode == "nearest":
        return _nearest(x, stretches, "asymmetric", "outward")
    return _interpolate(x, stretches, "asymmetric", _Filter(mode))


@operator("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> Tensor:
    if node.opset < 11 and roi is not None:  # the second input was the scales
        return upsample(x, roi, mode=mode)
    rule, chosen = coordinate_transformation_mode, [x.axis(axis) for axis in axes or range(x.rank)]
    if sizes is not None and not sizes.is_empty:
        stretches = _by_sizes(x, chosen, known_shape(sizes), keep_aspect_ratio_policy)
    else:
        stretches = _by_scales(x, chosen, [] if scales is None else known_floats(scales))
    if rule == _CROP and roi is not None and not roi.is_empty:
        stretches = _cropped(stretches, roi)
    suits_any_scale = nearest_mode.startswith("round") if mode == "nearest" else bool(antialias)
    stretches = _changing(x, stretches, suits_any_scale and rule in _CENTRED)
    if mode == "nearest":
        y = _nearest(x, stretches, rule, nearest_mode)
    else:
        y = _interpolate(x, stretches, rule, _Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)))
    for stretch in stretches:
        if stretch.crop:
            places = along(_source_places(stretch, rule, FLOAT32), [stretch.axis], y.rank)
            y = build.where((places < 0) | (places > stretch.size - 1), extrapolation_value, y)
    return y


def _by_scales(x: Tensor, axes: Sequence[int], scales: Sequence[float]) -> list[_Stretch]:
    if len(scales) != len(axes) or not all(0 < scale < 2**31 for scale in scales):
        raise ModelError(f"needs {len(axes)} positive scales or sizes, not {list(scales)}")
    return [
        _Stretch(axis, x.shape[axis], x.shape[axis] * above // below, above, below)
        for axis, (above, below) in zip(axes, map(_as_ratio, scales), strict=True)
    ]


def _as_ratio(scale: float) -> tuple[int, int]:
    """The fraction that a float32 stands for. 0.7 is stored as a little less, but 10 pixels should still give 7."""
    simple = Fraction(scale).limit_denominator(4096)
    return (simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)).as_integer_ratio()


def _by_sizes(x: Tensor, axes: Sequence[int], counts: Sequence[Size], policy: str) -> list[_Stretch]:
    if len(counts) != len(axes) or policy not in ("stretch", "not_larger", "not_smaller"):
        raise ModelError(f'cannot fit {len(axes)} axes to the sizes {list(counts)} by the policy "{policy}"')
    stretches = [_Stretch(a, x.shape[a], count, count, x.shape[a]) for a, count in zip(axes, counts, strict=True)]
    if policy == "stretch":
        return stretches
    above, below = stretches[0].length, stretches[0].size
    for other in stretches[1:]:
        if guards.less(other.length * below, above * other.size) == (policy == "not_larger"):
            above, below = other.length, other.size
    return [_Stretch(s.axis, s.size, (2 * s.size * above + below) // (2 * below), above, below) for s in stretches]


def _cropped(stretches: Sequence[_Stretch], roi: Tensor) -> list[_Stretch]:
    result = []
    for place, stretch in enumerate(stretches):
        ends = roi.reshape((2, len(stretches))).select(1, place)
        whole = ends.is_constant and known_floats(ends) == [0, 1]
        result.append(stretch if whole else stretch._replace(crop=(ends.select(0, 0), ends.select(0, 1))))
    return result


def _changing(x: Tensor, stretches: Sequence[_Stretch], any_scale: bool = False) -> list[_Stretch]:
    """The axes that need work. Those that shrink come first, and outer ones last, as they are read in long runs.

    With `any_scale`, a scale that depends on the call counts even if it is 1, so that one plan takes every photograph.
    """
    if len({stretch.axis for stretch in stretches}) < len(stretches):
        raise ModelError(f"an axis of {list(x.shape)} is named twice")
    changing = [
        s for s in stretches if s.crop or (any_scale and s.is_open) or not guards.equal(s.numerator, s.denominator)
    ]
    return sorted(changing, key=lambda s: (expected(s.length) > expected(s.size), -s.axis))


def _source_places(stretch: _Stretch, rule: str, dtype: DType) -> Tensor:
    """For each element of the result, its coordinate in the input."""
    steps, scale, last = build.arange(stretch.length).cast(dtype), stretch.scale(dtype), stretch.size - 1
    if rule == _CROP:
        start, end = (x.cast(dtype) for x in stretch.crop or (as_tensor(0, dtype), as_tensor(1, dtype)))
        if guards.equal(stretch.length, 1):
            return steps + (start + end) * 0.5 * last
        return start * last + steps * (end - start) * last / (stretch.length - 1)
    if rule in ("align_corners", "pytorch_half_pixel") and guards.equal(stretch.length, 1):
        return steps
    match rule:
        case "align_corners":
            return steps * last / (stretch.length - 1)
        case "asymmetric":
            return steps / scale
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "half_pixel" | "pytorch_half_pixel":
            return (steps + 0.5) / scale - 0.5
        case "half_pixel_symmetric":  # what rounding the size cut off is shared between both ends
            spare = stretch.size * stretch.numerator - stretch.length * stretch.denominator
            return (steps + 0.5) / scale + (as_tensor(spare, dtype) / (2 * stretch.numerator) - 0.5)
    raise ModelError(f'there is no coordinate transformation "{rule}"')


def _nearest(x: Tensor, stretches: Sequence[_Stretch], rule: str, rounding: str) -> Tensor:
    repeats: dict[int, Size] = {}
    indices: dict[int, Tensor] = {}
    for stretch in stretches:
        own = rounding
        if rounding == "outward":  # before opset 11, the direction followed from the scale
            own = "ceil" if guards.less(stretch.numerator, stretch.denominator) else "floor"
        factor = exact_quotient(stretch.numerator, stretch.denominator)
        if isinstance(factor, int) and _only_repeats(factor, rule, own):
            repeats[stretch.axis] = factor
        else:
            index = index_within(_rounded(_source_places(stretch, rule, FLOAT32), own), stretch.size)
            indices[stretch.axis] = along(index, [stretch.axis], x.rank)
    x = build.gather(x, indices) if indices else x
    repeated = x.view([pair for axis, own in enumerate(x.region.axes) for pair in (own, (repeats.get(axis, 1), 0))])
    return repeated.reshape([size * repeats.get(axis, 1) for axis, size in enumerate(x.shape)])


def _only_repeats(factor: int, rule: str, rounding: str) -> bool:
    """Whether enlarging by a whole factor gives each element just that many times."""
    if rule in _CENTRED:
        return rounding in ("round_prefer_floor", "round_prefer_ceil")
    if (factor, rule, rounding) == (2, "asymmetric", "round_prefer_floor"):
        return True
    return rule in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"


def _rounded(places: Tensor, rounding: str) -> Tensor:
    match rounding:
        case "floor" | "ceil":
            return apply(rounding, places)
        case "round_prefer_floor":
            return apply("ceil", places - 0.5)
        case "round_prefer_ceil":
            return apply("floor", places + 0.5)
    raise ModelError(f'there is no nearest_mode "{rounding}"')


class _Filter(NamedTuple):
    mode: str
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def taps(self, stretch: _Stretch, places: Tensor) -> tuple[Tensor, Tensor]:
        """The indices that each of `places` reads, and their weights: both [length, taps]."""
        if self.mode not in _RADII:
            raise ModelError(f'the mode must be nearest, linear or cubic, not "{self.mode}"')
        radius: Size = _RADII[self.mode]
        widened = self.antialias and (stretch.is_open or guards.less(stretch.numerator, stretch.denominator))
        if widened:
            radius = maximum([radius, ceil_div(radius * stretch.denominator, stretch.numerator)])
        places = places.unsqueeze(1)
        pixels = apply("floor", places) + build.arange(2 * radius, 1 - radius).cast(places.dtype)
        distance = apply("abs", pixels - places)
        if widened:
            distance = distance * apply("min", stretch.scale(places.dtype), 1)
        weights = cubic_weight(distance, self.cubic_a) if self.mode == "cubic" else apply("max", 1 - distance, 0)
        if self.exclude_outside:
            weights = build.where((pixels >= 0) & (pixels < stretch.size), weights, 0)
        if widened or self.exclude_outside:
            weights = weights / build.reduce("add", weights, [1])
        return index_within(pixels, stretch.size), weights


def _interpolate(x: Tensor, stretches: Sequence[_Stretch], rule: str, kind: _Filter) -> Tensor:
    if not stretches:
        return x
    y = x.cast(FLOAT64 if x.dtype == FLOAT64 or (is_integer(x.dtype) and x.dtype.itemsize > 2) else FLOAT32)
    for stretch in stretches:
        axis = stretch.axis
        if guards.equal(stretch.length, 0):
            y = y.slice(axis, 0, 0)
            continue
        indices, weights = kind.taps(stretch, _source_places(stretch, rule, y.dtype))
        taps = indices.shape[1]
        if isinstance(taps, int) and taps <= tuning.RESIZE_UNROLLED_TAPS:
            terms = [
                build.take(y, indices.select(1, tap), axis) * along(weights.select(1, tap), [axis], y.rank)
                for tap in range(taps)
            ]
            y = sum(terms[1:], terms[0])
        else:
            weighted = build.take(y, indices, axis) * along(weights, [axis, axis + 1], y.rank + 1)
            y = build.reduce("add", weighted, [axis + 1], keep=False)
    if not is_float(x.dtype):
        y = build.clip(apply("round", y), lowest(x.dtype), highest(x.dtype))
    return y.cast(x.dtype)
