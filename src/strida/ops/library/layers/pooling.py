"""Pooling over windows and over whole images, and its inverse."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import INT64, DType, is_float
from strida.ir.graph import Node
from strida.ir.primitives import Window
from strida.ir.sizes import Shape, Size, product
from strida.ir.tensor import Operand, Tensor, apply, as_tensor
from strida.ops.library.indexing import checked_from_front
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES, Slide, slide, tap_positions
from strida.ops.library.shapes import along, known_shape
from strida.ops.registry import operator


def _slide_over(x: Tensor, node: Node) -> Slide:
    kernel = node.attributes.get("kernel_shape", ())
    if not kernel or len(kernel) != x.rank - 2:
        raise ModelError(f"the kernel {list(kernel)} does not fit the image {list(x.shape)}")
    return slide(node, x.shape[2:], kernel)


@operator("MaxPool", ignored=WINDOW_ATTRIBUTES)
def max_pool(x: Tensor, *, storage_order: int = 0, node: Node) -> tuple[Tensor, ...]:
    window, _, sizes = _slide_over(x, node)
    y = build.pool("max", x, window, sizes)
    return (y, _indices_of(y, x, window, bool(storage_order))) if any(node.outputs[1:]) else (y,)


def _indices_of(maxima: Tensor, x: Tensor, window: Window, column_major: bool) -> Tensor:
    """The flat index in `x` of the first pixel of each window that holds its maximum."""
    spatial, taps = x.shape[2:], range(x.rank, 2 * x.rank - 2)
    image, wanted = x, maxima
    for _ in taps:
        image, wanted = image.unsqueeze(-1), wanted.unsqueeze(-1)
    places = {
        2 + axis: along(tap_positions(window, axis, count), (2 + axis, taps[axis]), image.rank)
        for axis, count in enumerate(maxima.shape[2:])
    }
    inside = {axis: build.clip(place, 0, x.shape[axis] - 1) for axis, place in places.items()}
    pixels = build.gather(image, inside)
    found = pixels.eq(wanted) | pixels.ne(pixels) if is_float(x.dtype) else pixels.eq(wanted)
    flat = as_tensor(0, INT64)
    for axis, place in places.items():
        found = found & place.eq(inside[axis])
        flat = place + flat * x.shape[axis]
    area = product(spatial)
    first = build.reduce("min", build.where(found, flat, area), taps, keep=False)
    if column_major:
        digits = [apply("rem", first / product(spatial[axis + 1 :]), size) for axis, size in enumerate(spatial)]
        first = sum((digit * product(spatial[:axis]) for axis, digit in enumerate(digits) if axis), digits[0])
    return first + along(build.arange(product(x.shape[:2]), 0, area).reshape(x.shape[:2]), (0, 1), x.rank)


@operator("AveragePool", widen=True, ignored=WINDOW_ATTRIBUTES)
def average_pool(x: Tensor, *, count_include_pad: int = 0, node: Node) -> Tensor:
    window, after, sizes = _slide_over(x, node)
    divisor: Operand = 1
    for axis, size in enumerate(x.shape[2:]):
        padding = (window.before[axis], after[axis])
        if not node.attributes.get("ceil_mode") and (count_include_pad or padding == (0, 0)):
            divisor = divisor * window.kernel[axis]
        else:  # what ceil_mode adds beyond the declared padding never counts
            low, high = (-padding[0], size + padding[1]) if count_include_pad else (0, size)
            divisor = along(_taps_within(window, axis, sizes, low, high, x.dtype), [2 + axis], x.rank) * divisor
    return build.pool("add", x, window, sizes) / divisor


def _taps_within(window: Window, axis: int, sizes: Shape, low: Size, high: Size, dtype: DType) -> Tensor:
    places = tap_positions(window, axis, guards.larger(sizes[axis], 0))
    return apply("max", build.reduce("add", ((places >= low) & (places < high)).cast(dtype), [1], keep=False), 1)


def _powers(x: Tensor, p: float) -> Tensor:
    if p == 2:
        return x * x
    return apply("abs", x) if p == 1 else apply("pow", apply("abs", x), p)


def _root(x: Tensor, p: float) -> Tensor:
    if p == 2:
        return apply("sqrt", x)
    return x if p == 1 else apply("pow", x, 1 / p)


def p_norm(x: Tensor, axes: Sequence[int], p: float) -> Tensor:
    return _root(build.reduce("add", _powers(x, p), axes), p)


@operator("LpPool", widen=True, ignored=WINDOW_ATTRIBUTES)
def lp_pool(x: Tensor, *, p: float = 2, node: Node) -> Tensor:
    window, _, sizes = _slide_over(x, node)
    return _root(build.pool("add", _powers(x, p), window, sizes), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return build.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return build.reduce("max", x, range(2, x.rank))


@operator("GlobalLpPool", widen=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return p_norm(x, range(2, x.rank), p)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = len(kernel_shape)
    if x.rank != rank + 2 or indices.rank != x.rank or not all(map(guards.equal, x.shape, indices.shape)):
        raise ModelError(f"{list(x.shape)} does not fit the indices {list(indices.shape)} and {rank} kernel axes")
    if output_shape is None:
        pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
        axes = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
        shape = [*x.shape[:2], *((size - 1) * step + taps - front - back for size, step, taps, front, back in axes)]
    else:
        shape = known_shape(output_shape)
    if any(guards.less(size, 0) for size in shape):
        raise ModelError(f"the pads {list(pads)} do not fit the image {list(x.shape)}")
    size = product(shape)
    return build.scatter(build.full([size], 0, x.dtype), [checked_from_front(indices, size)], x).reshape(shape)
