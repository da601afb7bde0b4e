"""Convolutions, and the operators that cut a picture into windows and put it together again."""

from __future__ import annotations

from collections.abc import Sequence

from strida.formats.torch.emitter import Emitter, Size, Value
from strida.formats.torch.rules import NotCovered, translates


def per_axis(numbers: int | Sequence[Size], count: int) -> list[int]:
    """One number stands for all axes."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    fixed = [number for number in listed if isinstance(number, int)]
    if len(fixed) < len(listed):
        raise NotCovered("with a window that depends on open sizes")
    return fixed * count if len(fixed) == 1 else fixed


@translates("convolution", "_convolution")
def convolution(
    g: Emitter,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *hints: bool,
) -> Value:
    count, batch = weight.rank - 2, [0] * (weight.rank - x.rank)
    kernel, dilations = per_axis(weight.sizes[2:], count), per_axis(dilation, count)
    if isinstance(padding, str):
        totals = [(size - 1) * gap if padding == "same" else 0 for size, gap in zip(kernel, dilations, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(padding, count) * 2
    return g.op(
        "ConvTranspose" if transposed else "Conv",
        x.to(g.dtype).unsqueeze(*batch),
        weight.to(g.dtype),
        bias and bias.to(g.dtype),
        kernel_shape=kernel,
        strides=per_axis(stride, count),
        pads=pads,
        dilations=dilations,
        group=groups,
        output_padding=per_axis(output_padding, count) if transposed else None,
    ).squeeze(*batch)


@translates("conv1d", "conv2d", "conv3d")
def forward_convolution(
    g: Emitter,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, False, (), groups)


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(
    g: Emitter,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@translates("im2col")
def windows(
    g: Emitter, x: Value, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Value:
    kernel, dilation, padding, stride = (per_axis(numbers, 2) for numbers in (kernel, dilation, padding, stride))
    *batch, channels, height, width = x.sizes
    y = g.op("Pad", x, padding * 2, None, [-2, -1]) if any(padding) else x
    counts = []
    for n, size in enumerate((height, width)):
        counts.append((size + (2 * padding[n] - dilation[n] * (kernel[n] - 1) - 1)) // stride[n] + 1)
        places = (g.arange(kernel[n]) * dilation[n]).unsqueeze(1) + g.arange(counts[n]) * stride[n]
        y = g.op("Gather", y, places, axis=n - 2)
    first = x.rank - 2
    y = y.permute([*range(first), first, first + 2, first + 1, first + 3])
    return y.reshape([*batch, channels * kernel[0] * kernel[1], counts[0] * counts[1]])


@translates("col2im")
def sum_of_windows(
    g: Emitter,
    x: Value,
    size: list[Size],
    kernel: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Value:
    batch, options = [0] * (3 - x.rank), {"dilations": per_axis(dilation, 2), "strides": per_axis(stride, 2)}
    y = g.op("Col2Im", x.unsqueeze(*batch), size, per_axis(kernel, 2), pads=per_axis(padding, 2) * 2, **options)
    return y.squeeze(*batch)
