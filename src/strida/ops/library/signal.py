"""Fourier transforms, as products with a matrix of waves, and the windows and filters that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from strida import tuning
from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT64
from strida.ir.graph import Node
from strida.ir.sizes import Size
from strida.ir.tensor import Tensor, apply, as_tensor
from strida.ops.known import known_int, known_size
from strida.ops.library.casting import element_type
from strida.ops.registry import operator


def _cosine(steps: Tensor, period: Size) -> Tensor:
    """cos(2 pi steps / period) in float64. Whole turns are dropped as integers, where that is exact."""
    return apply("cos", apply("rem", steps, period).cast(FLOAT64) * math.tau / period)


def _transform(x: Tensor, length: Size, inverse: bool, onesided: bool) -> Tensor:
    """The DFT of [..., points, 1 or 2], whose last axis holds the real and imaginary parts."""
    parts = guards.static(x.shape[-1])
    if parts not in (1, 2) or guards.less(length, 1):
        raise ModelError(f"cannot transform {list(x.shape)} at the length {length}; the last size must be 1 or 2")
    half, to_real = length // 2 + 1, inverse and onesided
    points = guards.smaller(x.shape[-2], half if to_real else length)  # padding would only add zeros to the sums
    count, x = half if onesided and not inverse else length, x.slice(-2, 0, points)
    if guards.less(tuning.DFT_LONGEST_PRODUCT, length) and (factor := _factor(guards.static(length))) > 1:
        if to_real:
            x = _with_mirror_images(x, build.coordinates(x.shape, -2), length)
        padded = build.pad(x, [0] * x.rank, [*[0] * (x.rank - 2), length - points, 0])
        return _in_two_rounds(padded, factor, inverse).slice(-2, 0, count).slice(-1, 0, 1 if to_real else 2)
    shape = (points, parts, count, 1 if to_real else 2)
    point, part_in, frequency, part_out = (build.coordinates(shape, axis) for axis in range(4))
    # An imaginary part is a quarter of a turn away, so one cosine gives all four products of complex numbers.
    basis = _cosine(point * frequency * (-4 if inverse else 4) + (part_out - part_in) * length, 4 * length)
    if to_real:
        basis = _with_mirror_images(basis, point, length)
    basis = (basis / length if inverse else basis).cast(x.dtype).reshape((points * parts, shape[2] * shape[3]))
    return build.matmul(x.reshape((*x.shape[:-2], points * parts)), basis).reshape((*x.shape[:-2], *shape[2:]))


def _with_mirror_images(x: Tensor, point: Tensor, length: Size) -> Tensor:
    """In half a spectrum, most points stand for two."""
    return build.where(point.eq(0) | (point * 2).eq(length), x, x * 2)


def _factor(length: int) -> int:
    return next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)


def _in_two_rounds(x: Tensor, rows: int, inverse: bool) -> Tensor:
    """Cooley and Tukey's split: with the points as a matrix, transform the columns, turn them, then the rows."""
    *batch, length, parts = x.shape
    columns = guards.static(length) // rows
    by_column = x.reshape((*batch, rows, columns, parts)).move_axis(-3, -2)
    down = _transform(by_column, rows, inverse, False).move_axis(-3, -2)
    row, column, part = (build.coordinates((rows, columns, 2), axis) for axis in range(3))
    steps = row * column * (-4 if inverse else 4) + part * length
    real, imaginary = (_cosine(steps - n * length, 4 * length).cast(x.dtype) for n in range(2))
    turned = down.slice(-1, 0, 1) * real + down.slice(-1, 1, 1) * imaginary
    return _transform(turned, columns, inverse, False).move_axis(-3, -2).reshape((*batch, length, 2))


@operator("DFT", widen=True)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    default_axis = 1 if node.opset < 20 else -2
    along = x.axis(default_axis if axis is None else known_int(axis))
    if along == x.rank - 1:
        raise ModelError(f"the last axis of {list(x.shape)} holds real and imaginary parts, not the signal")
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = natural if dft_length is None else known_size(dft_length)
    return _transform(x.move_axis(along, -2), length, bool(inverse), bool(onesided)).move_axis(-2, along)


@operator("STFT", widen=True)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal  # exporters leave the last axis off a real signal
    batch, (samples, stride), parts = signal.region.axes
    step = known_size(frame_step)
    natural = samples if window is None else window.size
    length = natural if frame_length is None else known_size(frame_length)
    if guards.less(step, 1) or guards.less(length, 1) or guards.less(samples, length):
        raise ModelError(f"cannot cut frames of {length} in steps of {step} from {samples} samples")
    frames = signal.view([batch, ((samples - length) // step + 1, step * stride), (length, stride), parts])
    if window is not None:
        frames = frames * window.reshape((length, 1))
    return _transform(frames, length, inverse=False, onesided=bool(onesided))


def _count(x: Tensor) -> Size:
    size = known_size(x)
    if guards.less(size, 0):
        raise ModelError(f"the size {size} is negative")
    return size


def _window(size: Tensor, periodic: int, weights: Sequence[float]) -> Tensor:
    """A sum of cosines, given the weights of cos(0), cos(x), cos(2x) and so on."""
    count = _count(size)
    period = guards.larger(count if periodic else count - 1, 1)
    terms = [_cosine(build.arange(count, 0, pace), period) * weight for pace, weight in enumerate(weights)]
    return sum(terms[1:], terms[0])


@operator("HannWindow", "BlackmanWindow")
def fixed_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1, node: Node) -> Tensor:
    weights = (0.5, -0.5) if node.op == "HannWindow" else (0.42, -0.5, 0.08)
    return _window(size, periodic, weights).cast(element_type(output_datatype))


@operator("HammingWindow")
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1, node: Node
) -> Tensor:
    weights = (25 / 46, -21 / 46) if node.opset < 29 else (alpha, -beta)
    return _window(size, periodic, weights).cast(element_type(output_datatype))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, then rounded down to whole bins."""
    bands, length = _count(num_mel_bins), _count(dft_length)
    rate, low, high = (x.cast(FLOAT64).reshape(()) for x in (sample_rate, lower_edge_hertz, upper_edge_hertz))
    # Mels are proportional to log(700 + hertz). In this form the first corner is exactly the lower edge.
    growth = apply("log", (high + 700) / (low + 700)) * build.arange(bands + 2).cast(FLOAT64) / (bands + 2)
    hertz = low + (low + 700) * apply("expm1", growth)
    corners = apply("floor", hertz * as_tensor(length + 1, FLOAT64) / rate)
    left, peak, right = (corners.slice(0, start, bands) for start in range(3))
    bins = build.arange(length // 2 + 1).cast(FLOAT64).unsqueeze(1)
    slopes = build.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = build.where(bins.eq(peak), 1, build.where((bins > left) & (bins < right), slopes, 0))
    return weights.cast(element_type(output_datatype))
