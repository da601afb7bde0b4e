"""Neural-network layers, with PyTorch's argument names and weight shapes.

Images are [batch, channels, spatial...]. One whose layout is NHWC is converted on the way in and out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from strida.errors import ModelError
from strida.expr.dimensions import Dim, Dims, as_axis, as_dims, size_vector
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import as_expr, as_float
from strida.expr.recording import apply, const
from strida.expr.shapes import broadcast_to, convert
from strida.ir.dtypes import FLOAT32

PerAxis: TypeAlias = int | Sequence[int]  # one number stands for all spatial axes
Padding: TypeAlias = int | Sequence[int | tuple[int, int]] | Literal["same", "valid"]

_RESIZE_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


def _channels_first(x: Expr) -> Expr:
    return convert(x, "NCHW") if x.layout == "NHWC" else x


def _on_image(op: str, x: Expr, *weights: Operand | None, **attributes: Any) -> Expr:
    return _in_layout_of(x, apply(op, _channels_first(x), *(_like(x, w) for w in weights), **attributes))


def _in_layout_of(x: Expr, y: Expr) -> Expr:
    return y if x.layout == y.layout else convert(y, x.layout, source="NCHW")


def _like(x: Expr, weight: Operand | None) -> Expr | None:
    return None if weight is None else as_expr(weight, x.dtype)


def _per_axis(x: Expr, name: str, value: Any) -> list[Any]:
    if x.ndim < 3:
        raise ModelError(f"an image has a batch, channels and at least one more axis, not the shape {list(x.shape)}")
    values = [value] * (x.ndim - 2) if isinstance(value, int | float | str | np.number) else as_dims(value)
    if len(values) != x.ndim - 2:
        raise ModelError(f"{name}={value!r} does not fit the {x.ndim - 2} spatial axes of {list(x.shape)}")
    return values


def _window(x: Expr, kernel: Any, stride: PerAxis, padding: Padding, dilation: PerAxis) -> dict[str, Any]:
    given = {"kernel_size": kernel, "stride": stride, "dilation": dilation}
    taps, strides, dilations = (_per_axis(x, name, value) for name, value in given.items())
    if not all(isinstance(number, int | np.integer) and number > 0 for number in taps + strides + dilations):
        raise ModelError(f"the kernel {taps}, strides {strides} and dilations {dilations} must be fixed and positive")
    window = {"kernel_shape": taps, "strides": strides, "dilations": dilations}
    if not isinstance(padding, str):
        pairs = [as_dims(amount) for amount in _per_axis(x, "padding", padding)]
        return window | {"pads": [pair[side] for side in (0, -1) for pair in pairs]}
    if padding not in ("same", "valid"):
        raise ModelError(f'padding is "same", "valid" or amounts, not {padding!r}')
    if padding == "valid":
        return window
    if max(strides) > 1:  # the amounts then depend on the size of the image
        return window | {"auto_pad": "SAME_UPPER"}
    needed = [(tap - 1) * gap for tap, gap in zip(taps, dilations, strict=True)]
    return window | {"pads": [(total + side) // 2 for side in (0, 1) for total in needed]}


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Expr:
    """A convolution over any number of axes, with weights [outputs, channels / groups, kernel...]."""
    x = as_float(x)
    weight = as_expr(weight, x.dtype)
    return _on_image("Conv", x, weight, bias, group=groups, **_window(x, weight.shape[2:], stride, padding, dilation))


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Expr:
    """A transposed convolution, with weights [channels, outputs / groups, kernel...]."""
    x = as_float(x)
    weight = as_expr(weight, x.dtype)
    window = _window(x, weight.shape[2:], stride, padding, dilation)
    extra = _per_axis(x, "output_padding", output_padding)
    return _on_image("ConvTranspose", x, weight, bias, group=groups, output_padding=extra, **window)


def max_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Expr:
    """The largest element of each window. The stride is the window's size, unless given."""
    x = as_float(x)
    window = _window(x, kernel_size, kernel_size if stride is None else stride, padding, dilation)
    return _on_image("MaxPool", x, ceil_mode=int(ceil_mode), **window)


def avg_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Expr:
    """The average of each window. The stride is the window's size, unless given."""
    x = as_float(x)
    window = _window(x, kernel_size, kernel_size if stride is None else stride, padding, 1)
    return _on_image("AveragePool", x, ceil_mode=int(ceil_mode), count_include_pad=int(count_include_pad), **window)


def resize(
    x: Operand,
    size: Dim | Dims | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Expr:
    """The image at another size, like PyTorch's `interpolate`. Give either `size` or `scale_factor`."""
    x = as_expr(x) if mode == "nearest" else as_float(x)
    if (size is None) == (scale_factor is None) or mode not in _RESIZE_MODES:
        raise ModelError(f"resize takes either size or scale_factor, and a mode from {', '.join(_RESIZE_MODES)}")
    image = _channels_first(x)
    scales = None if scale_factor is None else const([1, 1, *_per_axis(x, "scale_factor", scale_factor)], FLOAT32)
    sizes = None if size is None else size_vector([*image.shape[:2], *_per_axis(x, "size", size)])
    usual = "asymmetric" if mode == "nearest" else "half_pixel"
    mapping = "align_corners" if align_corners else usual
    options: dict[str, Any] = {"nearest_mode": "floor"} if mode == "nearest" else {"antialias": int(antialias)}
    y = apply(
        "Resize",
        image,
        None,
        scales,
        sizes,
        mode=_RESIZE_MODES[mode],
        coordinate_transformation_mode=mapping,
        **options,
    )
    return _in_layout_of(x, y)


def _filled(x: Expr, value: Operand | None, default: float, shape: Sequence[Dim]) -> Expr:
    given = as_expr(default if value is None else value, x.dtype)
    return given if given.shape == shape else broadcast_to(given, shape)


def batch_norm(
    x: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Expr:
    """Normalises each channel by fixed statistics, then scales and shifts it."""
    x = as_float(x)
    channels = (x.shape[as_axis(-1 if x.layout == "NHWC" else 1, x.ndim)],)
    pairs = (weight, 1), (bias, 0), (running_mean, 0), (running_var, 1)
    return _on_image("BatchNormalization", x, *(_filled(x, *pair, channels) for pair in pairs), epsilon=float(eps))


def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, *, axis: int = -1, eps: float = 1e-5
) -> Expr:
    """Brings the axes from `axis` on to mean 0 and variance 1, then scales and shifts them."""
    x = as_float(x)
    shape = x.shape[as_axis(axis, x.ndim) :]
    shift = None if bias is None else _filled(x, bias, 0, shape)
    return apply("LayerNormalization", x, _filled(x, weight, 1, shape), shift, axis=axis, epsilon=float(eps))


def rms_norm(x: Operand, weight: Operand | None = None, *, axis: int = -1, eps: float = 1e-5) -> Expr:
    """Divides the axes from `axis` on by their root mean square, then scales them."""
    x = as_float(x)
    scale = _filled(x, weight, 1, x.shape[as_axis(axis, x.ndim) :])
    return apply("RMSNormalization", x, scale, axis=axis, epsilon=float(eps))


def softmax(x: Operand, axis: int = -1) -> Expr:
    """`exp(x)`, scaled to add up to 1 along the axis."""
    return apply("Softmax", as_float(x), axis=axis)


def log_softmax(x: Operand, axis: int = -1) -> Expr:
    """The logarithm of `softmax`, without its underflow."""
    return apply("LogSoftmax", as_float(x), axis=axis)
