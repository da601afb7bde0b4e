"""Operators that rescale by statistics, and Dropout."""

from __future__ import annotations

from collections.abc import Sequence

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import BOOL, FLOAT32
from strida.ir.graph import Node
from strida.ir.sizes import Size
from strida.ir.tensor import Operand, Tensor, apply, as_tensor
from strida.ops.known import known_bool
from strida.ops.library.layers.convolution import per_channel
from strida.ops.library.layers.pooling import p_norm
from strida.ops.library.random import uniform
from strida.ops.registry import operator


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in two passes: one would lose values that are large and close together."""
    mean = build.mean(x, axes)
    centred = x - mean
    return mean, build.mean(centred * centred, axes)


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return 1 / apply("sqrt", x + epsilon)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    mean, variance = moments(x, axes)
    return _centred_and_scaled(x, axes, mean, _inverse_root(variance, epsilon))


def _centred_and_scaled(x: Tensor, axes: Sequence[int], mean: Tensor, factor: Tensor) -> Tensor:
    def derivative(g: Tensor, y: Tensor) -> Tensor:
        return (g - build.mean(g, axes) - y * build.mean(g * y, axes)) * factor

    return build.with_derivative((x - mean) * factor, x, derivative)


def _standardized_by_group(x: Tensor, groups: Size, size: Size, epsilon: float) -> Tensor:
    """[N, groups * size, spatial...], over the pixels and the channels of each group."""
    batch, channels, *spatial = x.shape
    if x.region.strides[1] != 1 or not spatial:
        grouped = x.reshape((batch, groups, size, *spatial))
        return _standardized(grouped, range(2, grouped.rank), epsilon).reshape(x.shape)

    def mean(y: Tensor) -> Tensor:
        """With channels last, a group is scattered. Each line of pixels is summed first, for all channels at once."""
        lines = build.mean(y, [-1]).reshape((batch, groups, size, *spatial[:-1]))
        means = build.mean(lines, range(2, lines.rank), keep=False).unsqueeze(-1).broadcast(lines.shape[:3])
        return means.reshape((batch, channels, *[1] * len(spatial)))

    centre = mean(x)
    away = centre - x  # not the difference below, which would be stored if two kernels shared it
    return (x - centre) * _inverse_root(mean(away * away), epsilon)


def _group_norm(x: Tensor, scale: Tensor, bias: Tensor, groups: Size, epsilon: float) -> Tensor:
    """There is one scale and bias for each group, or one for each channel."""
    size = 1 if groups == x.shape[1] else x.shape[1] // groups

    def for_each_channel(values: Tensor) -> Tensor:
        grouped = values.reshape((groups, 1 if values.size == groups else values.size // groups))
        return per_channel(grouped.broadcast((groups, size)), x.rank)

    return _affine(_standardized_by_group(x, groups, size, epsilon), for_each_channel(scale), for_each_channel(bias))


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = x * scale.cast(x.dtype).broadcast(x.shape)
    return y if bias is None else y + bias.cast(x.dtype).broadcast(x.shape)


@operator("BatchNormalization", ignored=["is_test"])
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> tuple[Tensor, ...]:
    wide = x.widen()
    statistics: list[Tensor] = []
    if training_mode or any(node.outputs[1:]):
        axes = [0, *range(2, x.rank)] if spatial else [0]
        seen = [moment.reshape(mean.shape) for moment in moments(wide, axes)]
        for old, new in zip((mean, variance), seen, strict=True):
            statistics.append((old.cast(wide.dtype) * momentum + new * (1 - momentum)).cast(old.dtype))
        statistics += [moment.cast(x.dtype) for moment in seen]
        mean, variance = seen
    # One factor and one shift per channel, which a convolution before this can take into its weights.
    factor = scale.cast(wide.dtype) * _inverse_root(variance.cast(wide.dtype), epsilon)
    shift = bias.cast(wide.dtype) - mean.cast(wide.dtype) * factor
    if spatial:
        factor, shift = per_channel(factor, x.rank), per_channel(shift, x.rank)
    return (_affine(wide, factor, shift).cast(x.dtype), *statistics)


@operator("InstanceNormalization", widen=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    if x.rank < 2:
        raise ModelError(f"{list(x.shape)} has no axis of channels")
    # PyTorch writes a group norm as the instance norm of an image that it has reshaped to [N, groups, rest].
    image, groups = build.before_reshape(x), x.shape[1]
    is_grouped = image is not x and image.rank > 2 and image.shape[0] == x.shape[0] and image.shape[1] % groups == 0
    scale, bias = (values.reshape((values.size,)).broadcast((groups,)) for values in (scale, bias))
    return _group_norm(image if is_grouped else x, scale, bias, groups, epsilon).reshape(x.shape)


@operator("GroupNormalization", widen=True, ignored=["stash_type"])
def group_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    channels = x.shape[1]
    if num_groups < 1 or not guards.equal(channels % num_groups, 0):
        raise ModelError(f"{channels} channels do not divide into {num_groups} groups")
    return _group_norm(x, scale, bias, num_groups, epsilon)  # before opset 21, the scales are the groups'


@operator("LayerNormalization", ignored=["stash_type"])
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    wide = x.widen()
    mean, variance = moments(wide, axes := range(x.axis(axis), x.rank))
    factor = _inverse_root(variance, epsilon)
    y = _affine(_centred_and_scaled(wide, axes, mean, factor), scale, bias)
    return y.cast(x.dtype), mean.cast(FLOAT32), factor.cast(FLOAT32)


@operator("RMSNormalization", ignored=["stash_type"])
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    wide = x.widen()
    return _affine(wide * rms_factor(wide, axis, epsilon), scale, None).cast(scale.dtype)


def rms_factor(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """One over the root mean square of the axes from `axis` on."""
    return _inverse_root(build.mean(x * x, range(x.axis(axis), x.rank)), epsilon)


@operator("LpNormalization", widen=True)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    peak = build.reduce("max", apply("abs", x), [axis])
    scaled = x / build.where((peak > 0) & (peak < float("inf")), peak, 1)  # so that no power overflows or vanishes
    norm = p_norm(scaled, [axis], p)
    return scaled / build.where(norm.eq(0), 1, norm)


@operator("MeanVarianceNormalization", widen=True)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = moments(x, axes or range(x.rank))
    return (x - mean) / (apply("sqrt", variance) + epsilon)


@operator("LRN", widen=True)
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1 or x.rank < 2:
        raise ModelError(f"cannot sum {size} neighbouring channels of {list(x.shape)}")
    rest = [0] * (x.rank - 2)
    squares = build.pad(x * x, [0, (size - 1) // 2, *rest], [0, size // 2, *rest])
    neighbours = [squares.slice(1, start, x.shape[1]) for start in range(size)]
    energy = sum(neighbours[1:], neighbours[0]) * (alpha / size) + bias
    if beta == 0.75:  # the usual exponent, for which two roots are far cheaper than a power
        root = apply("sqrt", energy)
        return x / (root * apply("sqrt", root))
    return x * apply("pow", energy, -beta)


@operator("Dropout", random=True, ignored=["is_test", "seed"])
def dropout(
    x: Tensor, ratio: Operand | None = None, training_mode: Tensor | None = None, *, node: Node
) -> tuple[Tensor, Tensor]:
    if training_mode is None or not known_bool(training_mode):
        return x, build.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)
    wide = x.widen()
    share = as_tensor(0.5 if ratio is None else ratio, wide.dtype).cast(wide.dtype).reshape(())
    kept = uniform(x.shape, node, wide.dtype) >= share
    return build.where(kept, wide / (1 - share), 0).cast(x.dtype), kept
