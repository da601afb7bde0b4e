"""Batch, instance, group, layer and weight normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from strida.formats.torch.emitter import Emitter, Size, Value, product
from strida.formats.torch.rules import NotCovered, translates

if TYPE_CHECKING:
    from strida.formats.torch.translation import Translator


def _affine(x: Value, scale: Value | None, shift: Value | None, sizes: Sequence[Size]) -> list[Value]:
    """The two parameters in the type of `x`, with neutral ones for those that are left out."""
    pairs = (scale, 1), (shift, 0)
    return [x.g.constant(neutral, x.dtype).expand(sizes) if y is None else y.to(x.dtype) for y, neutral in pairs]


def _statistics(x: Value, axes: list[int]) -> tuple[Value, Value]:
    mean = x.g.op("ReduceMean", x, axes)
    return mean, x.g.op("ReduceMean", (x - mean) * (x - mean), axes)


@translates("batch_norm", "native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    g: Translator,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn_enabled: bool = False,
) -> Value:
    """The further results of some variants are only for gradients."""
    x = x.widened()
    if training or mean is None or variance is None:
        axes = [0, *range(2, x.rank)]
        running, (mean, variance) = (mean, variance), (y.reshape([-1]) for y in _statistics(x, axes))
        count = g.cast(product([x.size(axis) for axis in axes]), x.dtype)
        for old, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if old is not None:
                g.overwrite(old, new * momentum + old * (1 - momentum))
    parameters = *_affine(x, scale, shift, [x.size(1)]), mean.to(x.dtype), variance.to(x.dtype)
    return g.op("BatchNormalization", x, *parameters, epsilon=epsilon)


@translates("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    g: Translator, x: Value, scale: Any, shift: Any, mean: Value, variance: Value, *rest: Any
) -> Value:
    return batch_norm(g, x, scale, shift, mean, variance, False, *rest)


@translates("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(g: Translator, x: Value, scale: Any, shift: Any, *rest: Any) -> Value:
    return batch_norm(g, x, scale, shift, None, None, *rest)


@translates("instance_norm")
def instance_norm(
    g: Translator,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value | None,
    variance: Value | None,
    use_input_stats: bool,
    momentum: float,
    epsilon: float,
    cudnn_enabled: bool,
) -> Value:
    if not use_input_stats:
        return batch_norm(g, x, scale, shift, mean, variance, False, momentum, epsilon)
    if mean is not None:
        raise NotCovered("that tracks statistics in training mode; call eval() on the module")
    x = x.to(g.dtype)
    return g.op("InstanceNormalization", x, *_affine(x, scale, shift, [x.size(1)]), epsilon=epsilon)


@translates("group_norm")
def group_norm(
    g: Emitter,
    x: Value,
    groups: int,
    scale: Value | None = None,
    shift: Value | None = None,
    epsilon: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    x = x.widened()
    return g.op("GroupNormalization", x, *_affine(x, scale, shift, [x.size(1)]), num_groups=groups, epsilon=epsilon)


@translates("native_group_norm")
def native_group_norm(g: Emitter, x: Value, scale: Any, shift: Any, *rest: Any) -> list[Value]:
    batch, _, _, groups, epsilon = rest
    mean, variance = (y.squeeze(2) for y in _statistics(x.widened().reshape([batch, groups, -1]), [2]))
    return [group_norm(g, x, groups, scale, shift, epsilon), mean, 1 / g.op("Sqrt", variance + epsilon)]


@translates("layer_norm", "native_layer_norm")
def layer_norm(
    g: Emitter,
    x: Value,
    sizes: list[Size],
    scale: Value | None = None,
    shift: Value | None = None,
    epsilon: float = 1e-5,
    cudnn_enabled: bool = True,
) -> list[Value]:
    x = x.widened()
    parameters = _affine(x, scale, shift, sizes)[: 2 if shift else 1]
    y = g.op("LayerNormalization", x, *parameters, axis=-len(sizes), epsilon=epsilon)
    if len(g.results) == 1:
        return [y]
    mean, variance = _statistics(x, list(range(-len(sizes), 0)))
    return [y, mean, 1 / g.op("Sqrt", variance + epsilon)]


@translates("rms_norm")
def rms_norm(
    g: Emitter, x: Value, sizes: list[Size], scale: Value | None = None, epsilon: float | None = None
) -> Value:
    x = x.widened()
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    return g.op("RMSNormalization", x, _affine(x, scale, None, sizes)[0], axis=-len(sizes), epsilon=epsilon)


@translates("_weight_norm", "_weight_norm_interface")
def weight_norm(g: Emitter, direction: Value, length: Value, dim: int = 0) -> list[Value]:
    axes = [axis for axis in range(direction.rank) if axis != dim]  # -1 stands for the whole tensor
    norm = g.op("ReduceL2", direction.widened(), axes, noop_with_empty_axes=1)
    return [direction.widened() * (length.widened() / norm), norm]
