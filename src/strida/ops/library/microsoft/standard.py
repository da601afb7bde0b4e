"""onnxruntime's own forms of standard operators. Most are from before ONNX had them, or had their types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strida.errors import ModelError, UnsupportedError
from strida.ir import build, guards
from strida.ir.dtypes import INT32, Array, DType, named
from strida.ir.graph import Node
from strida.ir.tensor import Tensor, as_tensor, constant
from strida.ops import functions
from strida.ops.context import current
from strida.ops.known import known_ints
from strida.ops.library.indexing import gather_nd, trilu
from strida.ops.library.layers.convolution import WINDOW_ATTRIBUTES, conv_transpose
from strida.ops.library.layers.sampling import grid_sample
from strida.ops.library.movement import pad
from strida.ops.library.quantization import qlinear_conv, zero_point
from strida.ops.library.selection import unique, unique_on_host
from strida.ops.library.shapes import range_, unsqueeze
from strida.ops.library.signal import dft
from strida.ops.lowering import lower_node
from strida.ops.registry import MICROSOFT, host_operator, operator

_ADOPTING_OPSET = 29
_SHARED_ATTRIBUTES = ("activation", "chunk_size", "dilation", "kv_num_heads", "q_num_heads", "scale", "update_rule")
# What ONNX left out, each with the value at which it does nothing.
_EXTENSIONS = {"ndim": 1, "state_channels_last": -1} | dict.fromkeys(
    (
        "channels_last",
        "input_channel_offset",
        "input_channels",
        "state_length",
        "state_update_capacity",
        "state_window",
    ),
    0,
)

operator("ExpandDims", domain=MICROSOFT)(unsqueeze)
operator("GatherND", domain=MICROSOFT)(gather_nd)
operator("GridSample", domain=MICROSOFT)(grid_sample)
operator("Pad", domain=MICROSOFT)(pad)
operator("Trilu", domain=MICROSOFT)(trilu)


@operator("MemcpyFromHost", "MemcpyToHost")  # left in a model that was optimised for a GPU, in the standard domain
def same_tensor(x: Tensor) -> Tensor:
    return x


@operator("CausalConvWithState", "LinearAttention", domain=MICROSOFT, ignored=[*_SHARED_ATTRIBUTES, *_EXTENSIONS])
def as_standard_function(*inputs: Tensor | None, node: Node) -> tuple[Tensor, ...]:
    """ONNX has since adopted these, with a definition in other operators."""
    if used := [name for name, unused in _EXTENSIONS.items() if node.attributes.get(name, unused) != unused]:
        raise UnsupportedError(f"only the default {', '.join(used)} is supported")
    shared = {name: value for name, value in node.attributes.items() if name in _SHARED_ATTRIBUTES}
    standard = replace(node, domain="", opset=_ADOPTING_OPSET, attributes=shared)
    if not functions.is_supported(standard):
        raise UnsupportedError(f"its definition needs a release of the onnx package with opset {_ADOPTING_OPSET}")
    return tuple(lower_node(standard, inputs, current().inline))


@operator("Range", domain=MICROSOFT)
def range_by_one(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return range_(start, limit, as_tensor(1, start.dtype) if delta is None else delta)


@operator("Unique", domain=MICROSOFT)
def unique_in_order(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, _, inverse, counts = unique(x, sorted=0)
    return values, inverse, counts


@host_operator("Unique", domain=MICROSOFT)
def unique_in_order_on_host(x: Array) -> tuple[Array, Array, Array]:
    values, _, inverse, counts = unique_on_host(x, sorted=0)
    return values, inverse, counts


@operator("TorchEmbedding", domain=MICROSOFT)
def embedding(table: Tensor, indices: Tensor, *for_gradients: Tensor | None) -> Tensor:
    return build.take(table, build.checked(indices, table.shape[0]), 0)


@operator("UnfoldTensor", domain=MICROSOFT)
def unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    """The windows along `dim`, each on a new last axis."""
    axes, axis = x.region.axes, x.axis(dim)
    length, stride = axes[axis]
    if min(size, step) < 1 or guards.less(length, size):
        raise ModelError(f"cannot cut windows of {size} in steps of {step} from axis {axis} of {list(x.shape)}")
    axes[axis] = (length - size) // step + 1, step * stride
    return x.view([*axes, (size, stride)])


@operator("ConvTransposeWithDynamicPads", domain=MICROSOFT, widen=True, ignored=WINDOW_ATTRIBUTES)
def conv_transpose_with_pads(
    x: Tensor,
    w: Tensor,
    pads: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    node: Node,
) -> Tensor:
    padded = replace(node, attributes=node.attributes | {"pads": () if pads is None else known_ints(pads)})
    return conv_transpose(x, w, bias, group=group, output_padding=output_padding, node=padded)


@operator("QLinearConv", domain=MICROSOFT, ignored=WINDOW_ATTRIBUTES)
def qlinear_conv_in_either_layout(
    x: Tensor, *operands: Tensor, channels_last: int = 0, group: int = 1, node: Node
) -> Tensor:
    channels = -1 if channels_last else 1
    return qlinear_conv(x.move_axis(channels, 1), *operands, group=group, node=node).move_axis(1, channels)


def _sums_type(*operands: Tensor) -> DType:
    return named("uint32") if all(x.dtype.kind == "u" for x in operands) else INT32


@operator("MatMulInteger16", domain=MICROSOFT)
def matmul_integer_16(a: Tensor, b: Tensor) -> Tensor:
    return build.matmul(a.cast(INT32), b.cast(INT32)).cast(_sums_type(a, b))


@operator("ReduceSumInteger", domain=MICROSOFT)
def reduce_sum_integer(x: Tensor, *, axes: Sequence[int], keepdims: int) -> Tensor:
    return build.reduce("add", x.cast(INT32), axes, bool(keepdims)).cast(_sums_type(x))


@operator("MulInteger", domain=MICROSOFT)
def mul_integer(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None = None) -> Tensor:
    left, right = (x.cast(INT32) - zero_point(zero, x.dtype).cast(INT32) for x, zero in ((a, a_zero), (b, b_zero)))
    return left * right


@operator("Rfft", "Irfft", domain=MICROSOFT, widen=True)
def real_transform(x: Tensor, *, signal_ndim: int = 1, normalized: int = 0, onesided: int = 1, node: Node) -> Tensor:
    if (signal_ndim, normalized, onesided) != (1, 0, 1):
        raise UnsupportedError("only the one-sided transform along one axis, not normalised, is supported")
    if node.op == "Rfft":
        return dft(x.unsqueeze(-1), axis=-2, onesided=1, node=node)
    return dft(x, axis=-2, inverse=1, onesided=1, node=node).select(-1, 0)


@operator("ComplexMul", "ComplexMulConj", domain=MICROSOFT, widen=True)
def complex_product(a: Tensor, b: Tensor, *, node: Node) -> Tensor:
    """The last axis is (real, imaginary)."""
    turn = constant([1, -1] if node.op == "ComplexMulConj" else [-1, 1], a.dtype)
    return a * b.slice(-1, 0, 1) + a.flip(-1) * b.slice(-1, 1, 1) * turn
