"""Convolutions, pools and matrix products.

TFLite keeps channels last and ONNX first, so each window operator sits between two Transposes, which cost nothing.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from circle_schema.v0_10.circle.Padding import Padding
from flatbuffers import flexbuffers

from strida.errors import ModelError
from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import Formula, translates
from strida.formats.tflite.schema import newer_vector
from strida.formats.windows import spans, split_evenly
from strida.ir.dtypes import INT8, INT32, UINT8

_MEDIAPIPE_SAME = 1  # its options are a C struct, whose enum differs from the schema's
_QUANT_SPEC_SLOT = 5
_PLAIN_QUANT_SPEC = "int2_fp32_int4_e8m0_drq"  # only says how LiteRT rounds the input


def channels_first(rank: int = 4) -> tuple[int, ...]:
    return 0, rank - 1, *range(1, rank - 1)


def channels_last(rank: int = 4) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def computes_channels_first(*names: str) -> Callable[[Formula], Formula]:
    """Like `computes`, for a result in ONNX's layout. It is transposed last, to keep QuantizeLinear beside it."""

    def register(formula: Formula) -> Formula:
        for name in names:
            order = channels_last(5 if name.startswith("CONV_3D") else 4)
            translates(name)(partial(_finish_and_transpose, formula, order))
        return formula

    return register


def _finish_and_transpose(formula: Formula, order: Sequence[int], op: Op) -> str:
    return op.transpose(op.finish(formula(op)), *order)


def _strides(op: Op, axes: str) -> list[int]:
    strides = [getattr(op.options, f"Stride{axis}")() for axis in axes]
    if min(strides) < 1:
        raise ModelError(f"{op.label} has the strides {strides}; they must be at least 1")
    return strides


def _dilations(op: Op, axes: str) -> list[int]:
    return [getattr(op.options, f"Dilation{axis}Factor")() for axis in axes]


def _same_padding(size: int, reach: int, stride: int) -> int:
    """The total over both ends."""
    return max((size - 1) // stride * stride + reach - size, 0)


def _window(op: Op, axes: str, kernel: Sequence[int], dilations: list[int] | None = None) -> dict[str, Any]:
    """The ONNX attributes that place a window."""
    strides = _strides(op, axes)
    window: dict[str, Any] = {"kernel_shape": list(kernel), "strides": strides, "dilations": dilations}
    if op.options.Padding() != Padding.SAME:
        return window
    reach = spans(kernel, dilations or [1] * len(axes))
    # onnxruntime refuses SAME_UPPER with dilation, and crops where a window is shorter than its stride.
    # The padding is the same for all sizes of an axis whose stride or reach is 1.
    sizes = [1 if 1 in rest else size for size, *rest in zip(op.input(0).shape[1:], strides, reach, strict=False)]
    is_plain = reach == list(kernel) and all(np.greater_equal(reach, strides))
    if is_plain or None in sizes or len(sizes) != len(axes):
        return window | {"auto_pad": "SAME_UPPER"}
    totals = [_same_padding(size or 0, *rest) for size, *rest in zip(sizes, reach, strides, strict=True)]
    return window | {"pads": split_evenly(totals)}


def _filter_shape(op: Op, order: Sequence[int]) -> list[int]:
    """The shape of the weights, with their axes in `order`."""
    shape = op.input(1).default_shape
    if len(shape) != len(order):
        raise ModelError(f"{op.label} needs weights of rank {len(order)}, not {list(shape)}")
    return [shape[axis] for axis in order]


# From each operator's layout of weights to ONNX's.
_FILTER_ORDERS = {
    "CONV_2D": (0, 3, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
}


@computes_channels_first(*_FILTER_ORDERS)
def convolution(op: Op) -> str:
    order = _FILTER_ORDERS[op.name]
    filters, per_group, *kernel = _filter_shape(op, order)
    rank, axes = len(order), "DHW"[-len(kernel) :]
    channels = op.input(0).declared_shape[-1] if op.input(0).declared_shape else None
    if channels is None:
        channels = filters // max(op.options.DepthMultiplier(), 1) if op.name == "DEPTHWISE_CONV_2D" else per_group
    x, weights = op.real(0, channels_first(rank)), op.weights(1, order)
    window = _window(op, axes, kernel, _dilations(op, axes))
    return op.node("Conv", x, weights, op.bias(2, op.input(0).quantization, 1), group=channels // per_group, **window)


@computes_channels_first("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_convolution(op: Op) -> str:
    axes, order = ("HW", (3, 0, 1, 2)) if op.name == "TRANSPOSE_CONV" else ("DHW", (4, 3, 0, 1, 2))
    dilations = _dilations(op, axes) if axes == "DHW" else [1, 1]
    sizes = op.fold("Gather", op.integers(0), ints(*range(1, len(axes) + 1)))
    return _spread(op, 2, 3, order, _strides(op, axes), dilations, op.options.Padding() == Padding.SAME, sizes)


@computes_channels_first("Convolution2DTransposeBias")
def mediapipe_transposed_convolution(op: Op) -> str:
    padding, stride_w, stride_h = struct.unpack_from("<3i", op.options)
    order, strides, same = (3, 0, 1, 2), [stride_h, stride_w], padding == _MEDIAPIPE_SAME
    sizes = op.node("Mul", op.sizes(op.stored(0), 1, 3), ints(*strides))
    if not same:
        sizes = op.node("Add", sizes, ints(*_filter_shape(op, order)[2:]) - strides)
    return _spread(op, 0, 2, order, strides, [1, 1], same, sizes)


def _spread(
    op: Op,
    source: int,
    bias: int,
    order: Sequence[int],
    strides: list[int],
    dilations: list[int],
    same: bool,
    sizes: Value,
) -> str:
    """A transposed convolution of the operand `source`, cut or extended to the spatial `sizes`."""
    rank, reach = len(order), ints(*spans(_filter_shape(op, order)[2:], dilations))
    offsets = op.bias(bias, op.input(source).quantization, 1)
    operands = op.real(source, channels_first(rank)), op.weights(1, order), offsets
    steps = {"strides": strides, "dilations": dilations}
    before = op.input(source).shape[1:-1]
    after = op.output.shape[1:-1] if isinstance(sizes, str) else tuple(sizes.tolist())
    if None not in before + after and len(before) == len(after) == len(strides):
        excess = (np.array(before) - 1) * strides + reach - np.array(after)
        start = np.maximum(excess, 0) // 2 * same
        pads = [*start.tolist(), *np.maximum(excess - start, 0).tolist()]
        extra = np.maximum(-excess, 0).tolist()
        return op.node("ConvTranspose", *operands, **steps, pads=pads, output_padding=extra)
    # With open sizes, make the most that could be asked for and cut it down.
    spare = ints(*strides) - 1
    y = op.node("ConvTranspose", *operands, **steps, output_padding=spare.tolist())
    first: Value = np.zeros_like(spare)
    if same:
        surplus = op.node("Sub", op.node("Sub", op.sizes(y, 2), spare), sizes)
        first = op.node("Div", op.node("Max", surplus, ints(0)), ints(2))
    return op.node("Slice", y, first, op.fold("Add", first, sizes), ints(*range(2, rank)))


def _pool(op: Op, kind: str, x: str) -> str:
    window = _window(op, "HW", [op.options.FilterHeight(), op.options.FilterWidth()])
    return op.node(kind, x, **window)


def select_elements(op: Op, selection: Callable[[str], str]) -> str:
    """Applies an operator that only picks among its input's elements, on the integers where ONNX allows."""
    if op.output.dtype in (INT8, UINT8):
        y = selection(op.transpose(op.like_output(0), *channels_first()))
        y = op.finish(op.dequantize(y, op.output.quantization)) if op.activation else y
    else:
        y = op.finish(selection(op.real(0, channels_first())))
    return op.transpose(y, *channels_last())


@translates("MAX_POOL_2D")
def max_pool(op: Op) -> str:
    return select_elements(op, partial(_pool, op, "MaxPool"))


@computes_channels_first("AVERAGE_POOL_2D")
def average_pool(op: Op) -> str:
    return _pool(op, "AveragePool", op.real(0, channels_first()))


@computes_channels_first("L2_POOL_2D")
def l2_pool(op: Op) -> str:
    x = op.real(0, channels_first())
    return op.node("Sqrt", _pool(op, "AveragePool", op.node("Mul", x, x)))


def dense(op: Op, source: int, weights: int, bias: str | None) -> str:
    """Gemm of the operand `source`, taken as rows, with a matrix of weights."""
    rows, matrix, depth = op.stored(source), op.weights(weights), op.input(weights).shape[-1]
    if depth is None or op.input(source).shape[1:] != (depth,):
        rows = op.reshape(rows, -1, op.size(matrix, 1) if depth is None else depth)
    return op.node("Gemm", op.dequantize(rows, op.input(source).quantization), matrix, bias, transB=1)


@translates("FULLY_CONNECTED")
def fully_connected(op: Op) -> str:
    if op.options.WeightsFormat():
        raise op.unsupported("shuffled weights")
    if (spec := newer_vector(op.options, _QUANT_SPEC_SLOT, "u1")).size:
        kind = flexbuffers.Loads(spec.tobytes()).get("spec")
        if kind != _PLAIN_QUANT_SPEC:  # the others change what the stored weights stand for
            raise op.unsupported(f"the quant_spec {kind}")
    y = op.finish(dense(op, 0, 1, op.bias(2, op.input(0).quantization, 1)))
    if op.options.KeepNumDims() and op.input(0).rank != 2:
        return op.reshape(y, op.sizes(op.stored(0), 0, -1), op.size(y, 1))
    return y


@translates("BATCH_MATMUL")
def batch_matmul(op: Op) -> str:
    def order(position: int, adjoint: bool) -> tuple[int, ...]:
        rank = op.input(position).rank
        return (*range(rank - 2), rank - 1, rank - 2) if adjoint else ()

    orders = order(0, op.options.AdjointLhs()), order(1, op.options.AdjointRhs())
    if op.input(0).dtype == INT8 and op.output.dtype == INT32:  # plain sums, without scales or zero points
        codes = [op.transpose(op.stored(i), *axes) if axes else op.stored(i) for i, axes in enumerate(orders)]
        return op.node("MatMulInteger", *codes)
    return op.finish(op.node("MatMul", op.real(0, orders[0]), op.weights(1, orders[1])))
