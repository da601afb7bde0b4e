"""Matrix products, reductions, normalisation, spectra and attention."""

from __future__ import annotations

import numpy as np

from strida.errors import UnsupportedError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import along_channels, shaped, stored
from strida.ir.dtypes import BOOL, FLOAT32, INT64, is_float

# By ReductionType. ANY and ALL work on zeros and ones, so they are a maximum and a minimum.
_REDUCTIONS = dict(enumerate(["Sum", "L1", "SumSquare", "Mean", "Max", "Min", "Prod", "Max", "Min"]))


def _product(g: Emitter, op: Op, *transposed: int) -> Value:
    a, b = (
        g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flag and x.rank > 1 else x
        for x, flag in zip(op.inputs[:2], transposed, strict=True)
    )
    product = g.node("MatMul", a, b)
    return g.node("Add", product, op.inputs[2]) if len(op.inputs) > 2 else product


@translates("MatMul", params="MatMul")
def matmul(g: Emitter, op: Op) -> Value:
    return _product(g, op, op.params.transposeA, op.params.transposeB)


@translates("BatchMatMul", params="BatchMatMulParam")
def batch_matmul(g: Emitter, op: Op) -> Value:
    return _product(g, op, op.params.adjX, op.params.adjY)


@translates("Reduction", params="ReductionParam")
def reduction(g: Emitter, op: Op) -> Value:
    axes = op.params.dim.tolist() or (g.indices(op.inputs[1]) if len(op.inputs) > 1 else None)
    kind = choose(_REDUCTIONS, op.params.operation, "reduction")
    return op.x if op.x.shape == () else g.node(f"Reduce{kind}", op.x, axes, keepdims=op.params.keepDims)


@translates("CumSum", params="CumSum")
def cumulative_sum(g: Emitter, op: Op) -> Value:
    return g.node("CumSum", op.x, g.scalar(op.inputs[1]), exclusive=op.params.exclusive, reverse=op.params.reverse)


@translates("Softmax", params="Axis")
def softmax(g: Emitter, op: Op) -> Value:
    return g.node("Softmax", op.x, axis=op.params.axis)


@translates("LayerNorm", params="LayerNorm")
def layer_norm(g: Emitter, op: Op) -> Value:
    """MNN looks only at the number of axes, and takes that many from the end."""
    params, count = op.params, max(1, len(op.params.axis))
    if len(op.inputs) > 1:
        raise UnsupportedError("the form that adds a residual is not supported")
    gamma, beta = stored(op, params.gamma, params.beta)
    x = op.x
    if params.group > 1:
        x = g.node("Reshape", x, [0, params.group, -1])
    elif count > 1:
        x = g.reshape(x, g.join(g.node("Shape", x, end=-count), [-1]))
    factors = gamma if len(gamma) else g.node("Expand", np.ones((), FLOAT32), g.node("Shape", x, start=-1))
    bias = shaped(beta, gamma.shape) if len(gamma) and beta.any() else None
    if params.useRMSNorm:
        result = g.node("RMSNormalization", x, factors, axis=-1, epsilon=params.epsilon)
        result = result if bias is None else g.node("Add", result, bias)
    else:
        result = g.node("LayerNormalization", x, factors, bias, axis=-1, epsilon=params.epsilon)
    return result if x is op.x else g.reshape(result, g.node("Shape", op.x))


@translates("LRN", params="LRN")
def local_response(g: Emitter, op: Op) -> Value:
    params, size = op.params, op.params.localSize

    def across_channels(x: Value) -> Value:
        return g.node("LRN", x, size=size, alpha=params.alpha, beta=params.beta, bias=params.bias)

    def within_channel(x: Value) -> Value:
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 2 + [(size - 1) // 2] * 2, "count_include_pad": 1}
        energy = g.node("Mul", g.node("AveragePool", g.node("Mul", x, x), **window), params.alpha)
        return g.node("Mul", x, g.node("Pow", g.node("Add", energy, params.bias), -params.beta))

    return g.as_image(op.x, within_channel if params.regionType else across_channels)


@translates("Normalize", params="Normalize")
def normalize(g: Emitter, op: Op) -> Value:
    """Caffe's L2 normalisation, with a learnt factor for each channel."""

    def compute(x: Value) -> Value:
        energy = g.node("ReduceSumSquare", x, [1, 2, 3] if op.params.acrossSpatial else [1])
        unit = g.node("Div", x, g.node("Sqrt", g.node("Add", energy, op.params.eps)))
        return g.node("Mul", unit, along_channels(x, op.params.scale))

    return g.as_image(op.x, compute)


@translates("Stft", params="StftParam")
def short_time_fourier(g: Emitter, op: Op) -> Value:
    """The inputs are ONNX's, and `abs` stands for its `onesided`."""
    if len(op.inputs) < 3:
        raise UnsupportedError("the form of MNN 3.0, which has its step among the parameters, is not supported")
    signal, step, window = op.inputs[:3]
    signal = g.node("Unsqueeze", signal, [2]) if signal.rank == 2 else signal
    return g.node("STFT", signal, g.cast(g.scalar(step), INT64), window, onesided=op.params.abs)


@translates("Attention", params="AttentionParam")
def attention(g: Emitter, op: Op) -> Value:
    """The key/value cache belongs to MNN's LLM runtime; without that, each run attends to its own keys."""
    if op.params.output_c4 or len(op.inputs) > 4:
        raise UnsupportedError("packed results and attention sinks are not supported")
    query, key, value = (g.transpose(x, [0, 2, 1, 3]) for x in op.inputs[:3])
    mask = op.optional(3)
    causal = mask is None or (mask.shape is not None and mask.rank < 2)  # a scalar stands for the causal mask
    if causal:
        mask = None
    elif mask and not is_float(mask.dtype):
        mask = g.cast(mask, BOOL)
    heads = g.node("Attention", query, key, value, mask, is_causal=int(causal), scale=op.params.attnScale or None)
    return g.node("Reshape", g.transpose(heads, [0, 2, 1, 3]), [0, 0, -1])
