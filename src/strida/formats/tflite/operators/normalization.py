"""Softmax, the normalisations, and Circle's rotary position embedding."""

from __future__ import annotations

from circle_schema.v0_10.circle.RoPEMode import RoPEMode

from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.operators.convolution import channels_first, channels_last, computes_channels_first
from strida.formats.tflite.rules import computes, translates

_SMALLEST_NORM = 1e-6  # what LiteRT divides a zero vector by


@computes("SOFTMAX")
def softmax(op: Op) -> str:
    x, beta = op.real(0), op.options.Beta()
    return op.node("Softmax", x if beta == 1 else op.node("Mul", x, op.number(beta)), axis=-1)


@computes("LOG_SOFTMAX")
def log_softmax(op: Op) -> str:
    return op.node("LogSoftmax", op.real(0), axis=-1)


@computes("L2_NORMALIZATION")
def l2_normalization(op: Op) -> str:
    x = op.real(0)
    return op.node("Div", x, op.node("Max", op.node("ReduceL2", x, ints(-1)), op.number(_SMALLEST_NORM)))


@computes_channels_first("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(op: Op) -> str:
    options, x = op.options, op.real(0, channels_first())
    size = 2 * options.Radius() + 1
    alpha = float(options.Alpha() * size)  # ONNX takes the window's mean, and TFLite its sum
    return op.node("LRN", x, size=size, alpha=alpha, beta=float(options.Beta()), bias=float(options.Bias()))


@translates("INSTANCE_NORM")
def instance_norm(op: Op) -> str:
    is_image = op.input(0).rank == 4  # Circle keeps the channels of a rank-3 tensor in the middle
    x = op.real(0, channels_first() if is_image else ())
    scale, shift = (op.node("Expand", op.reshape(op.real(position), -1), op.size(x, 1)) for position in (1, 2))
    y = op.finish(op.node("InstanceNormalization", x, scale, shift, epsilon=float(op.options.Epsilon())))
    return op.transpose(y, *channels_last()) if is_image else y


@computes("RMS_NORM")
def rms_norm(op: Op) -> str:
    x = op.real(0)
    scale = op.node("Expand", op.real(1), op.size(x, -1))
    return op.node("RMSNormalization", x, scale, axis=-1, epsilon=float(op.options.Epsilon()))


@computes("ROPE")
def rope(op: Op) -> str:
    """Turns pairs of features: from the two halves of the last axis, or neighbours in the GPT-J mode."""
    x, sine, cosine = map(op.real, range(3))
    neighbours = op.options.Mode() == RoPEMode.GPT_J
    pairs = op.reshape(x, op.sizes(x, 0, -1), -1, 2) if neighbours else x
    first, second = op.builder.multi("Split", 2, pairs, axis=-1, num_outputs=2)
    turned = op.node("Concat", op.node("Neg", second), first, axis=-1)
    if neighbours:
        turned = op.reshape(turned, op.sizes(x))
    return op.node("Add", op.node("Mul", x, cosine), op.node("Mul", turned, sine))
