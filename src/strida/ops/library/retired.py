"""Operators that early ONNX had as experiments. Files from Core ML and CNTK still use them."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError
from strida.ir import guards
from strida.ir.tensor import Tensor, apply, constant
from strida.ops.library.elementwise import softplus
from strida.ops.library.layers.convolution import per_channel
from strida.ops.library.movement import slice_
from strida.ops.registry import operator

operator("DynamicSlice")(slice_)


@operator("Affine", widen=True)
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@operator("Scale", widen=True)
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@operator("ScaledTanh", widen=True)
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return apply("tanh", x * beta) * alpha


@operator("ParametricSoftplus", widen=True)
def parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return softplus(x * beta) * alpha


@operator("ImageScaler", widen=True)
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Tensor:
    return x * scale + per_channel(constant(bias, x.dtype), x.rank).broadcast(x.shape)


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is (left, top, right, bottom). `scale`, a height and width, overrides the last two."""
    (left, top, right, bottom), (_, _, height, width) = border, x.shape
    sizes = scale or (height - top - bottom, width - left - right)
    for axis, start, size in zip((2, 3), (top, left), sizes, strict=True):
        if start < 0 or guards.less(size, 0) or guards.less(x.shape[axis], start + size):
            raise ModelError(f"the border {list(border)} and the size {list(scale)} do not fit {list(x.shape)}")
        x = x.slice(axis, start, size)
    return x
