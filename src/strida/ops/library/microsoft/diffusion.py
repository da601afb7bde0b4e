"""What onnxruntime's optimiser leaves in diffusion models, whose images have their channels last."""

from __future__ import annotations

from strida.errors import ModelError
from strida.ir import guards
from strida.ir.graph import Node
from strida.ir.tensor import Tensor
from strida.ops.library.elementwise import gelu, swish
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES, conv, per_channel
from strida.ops.library.layers.normalization import group_normalization
from strida.ops.library.shapes import along
from strida.ops.registry import MICROSOFT, operator


@operator("GroupNorm", domain=MICROSOFT, widen=True)
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    if activation not in (0, 1):
        raise ModelError(f"the activation must be 0 for none or 1 for SiLU, not {activation}")
    channels = -1 if channels_last else 1
    y = group_normalization(x.move_axis(channels, 1), scale, shift, num_groups=groups, epsilon=epsilon)
    return (swish(y) if activation else y).move_axis(1, channels)


@operator("SkipGroupNorm", domain=MICROSOFT, widen=True)
def skip_group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    if bias is not None:
        x = x + (bias if channels_last else per_channel(bias, x.rank))
    if skip.rank == 2:  # one value for each image and channel
        skip = along(skip, (0, -1 if channels_last else 1), x.rank)
    x = x + skip.broadcast(x.shape)
    y = group_norm(x, scale, shift, groups=groups, activation=activation, channels_last=channels_last, epsilon=epsilon)
    return y, x


@operator("BiasAdd", domain=MICROSOFT, widen=True)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    if not guards.equal(2 * half, x.shape[-1]):
        raise ModelError(f"cannot halve the last axis of {list(x.shape)}")
    return x.slice(-1, 0, half), x.slice(-1, half, half)


@operator("BiasSplitGelu", domain=MICROSOFT, widen=True)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = halves(x + bias)
    return value * gelu(gate)


@operator("NhwcConv", domain=MICROSOFT, widen=True, ignored=WINDOW_ATTRIBUTES)
def conv_channels_last(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, node: Node) -> Tensor:
    """The weights have their channels last too, as the optimiser writes them. The schema's text says otherwise."""
    return conv(x.move_axis(-1, 1), w.move_axis(-1, 1), bias, group=group, node=node).move_axis(1, -1)
