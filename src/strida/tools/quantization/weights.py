"""Stores weights as integer codes with scales, behind DequantizeLinear."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from strida.ir.dtypes import FLOAT32, Array, DType, is_half, onnx_number
from strida.ir.graph import Graph, Node
from strida.tools.quantization.editor import Editor, is_standard

BLOCK = 32  # how many codes share a scale, where one for a whole channel is too coarse
_BLOCKS_OPSET = 21
_OUTLIER = 12  # times a channel's root mean square; from there on, 8-bit rounding adds about 3% of noise
_SMALLEST = 256  # elements; the nodes and scales for a smaller weight would take what its codes save
_TINY = np.finfo(np.float32).tiny

Use = tuple[Graph, Node, int]  # a node, the graph that it is in, and the position of an input


@dataclass(frozen=True, eq=False)
class Weight:
    graph: Graph
    name: str
    values: Array
    layer: Node  # the first that reads it
    axes: tuple[int, int]  # as `layer_axes` gives them
    lookups: list[Use]

    @property
    def fits_blocks(self) -> bool:
        """Only then can it have 4 bits. A table cannot, as Gather takes no fewer than 8."""
        return not self.lookups and self.values.shape[self.axes[1]] >= BLOCK

    def at_4_bits(self) -> Array:
        """The values that its 4-bit codes stand for."""
        codes, scales = _block_codes(self.values.astype(FLOAT32, copy=False), self.axes[1], 4)
        rounded = codes * scales.repeat(BLOCK, -1)[..., : codes.shape[-1]]
        return np.moveaxis(rounded, -1, self.axes[1]).astype(self.values.dtype, order="C")


def value_count(weights: Iterable[Weight]) -> int:
    return sum(weight.values.size for weight in weights)


def layer_axes(node: Node, position: int, rank: int) -> tuple[int, int] | None:
    """If this input is a layer's weight: its axis of output channels, and an axis that the layer sums over."""
    match "" if node.domain else node.op, position:
        case "Conv", 1:
            return 0, 1
        case "ConvTranspose", 1:
            return 1, 0
        case "MatMul", 1 if rank >= 2:
            return rank - 1, rank - 2
        case "MatMul", 0 if rank >= 2:
            return rank - 2, rank - 1
        case "Gemm", 1:
            return (0, 1) if node.attributes.get("transB") else (1, 0)
        case "LSTM" | "GRU" | "RNN", 1 | 2:
            return 1, 2
    return None


def channel_scales(weight: Array, axis: int) -> Array:
    """The scale that maps each channel to -127..127."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    return np.asarray(np.maximum(np.abs(weight).max(others) / 127, _TINY))


def int8_codes(weight: Array, axis: int, scales: Array) -> Array:
    spread = scales.reshape([-1 if other == axis else 1 for other in range(weight.ndim)])
    return np.asarray(np.rint(weight / spread), np.int8)


def add_int8(editor: Editor, graph: Graph, output: str, weight: Array, axis: int, scales: Array) -> Node:
    """Adds the node that makes `output`, an approximation of `weight`, from 8-bit codes."""
    parts = {"codes": int8_codes(weight, axis, scales), "scale": scales, "zero": np.zeros(len(scales), np.int8)}
    inputs = [editor.constant(graph, f"{output}_{part}", array) for part, array in parts.items()]
    editor.add(graph, "DequantizeLinear", [*inputs], output, axis=axis)
    editor.compressed.append(output)
    return graph.nodes[-1]


def find_weights(editor: Editor) -> list[Weight]:
    """The float weights of layers and the embedding tables, in branches and loops too, in the order of their use."""
    found = []
    for graph in editor.graph.walk():
        uses: defaultdict[str, list[Use]] = defaultdict(list)
        for part in graph.walk():
            for node in part.nodes:
                for position, name in enumerate(node.inputs):
                    uses[name].append((part, node, position))
        for name in [name for name in uses if name in graph.initializers and name not in editor.graph.state]:
            values = graph.initializers[name]
            if not (values.dtype == FLOAT32 or is_half(values.dtype)) or values.ndim < 2 or values.size < _SMALLEST:
                continue
            lookups = [use for use in uses[name] if values.ndim == 2 and _is_lookup(use)]
            layers = [(node, (0, 1)) for _, node, _ in lookups] + list(_layers_reading(name, values.ndim, uses))
            if layers and editor.excluded.isdisjoint(id(node) for node, _ in layers) and np.isfinite(values).all():
                found.append(Weight(graph, name, values, *layers[0], lookups))
    return found


def compress_weights(editor: Editor, weights: Iterable[Weight], block_bits: Mapping[Weight, int]) -> None:
    """Those that `block_bits` leaves out get 8 bits, and blocks only if they need them."""
    for weight in weights:
        graph, name, (channels, depth) = weight.graph, weight.name, weight.axes
        values = graph.initializers.pop(name).astype(FLOAT32, copy=False)
        if weight.values.dtype != FLOAT32:  # scales of 16 bits would add an error of their own
            name = editor.names.fresh(f"{name}_float32")
            editor.add(graph, "Cast", [name], weight.name, to=onnx_number(weight.values.dtype))
        if weight in block_bits or (weight.fits_blocks and _has_outliers(values, channels)):
            _add_blocks(editor, graph, name, values, depth, block_bits.get(weight, 8))
        else:
            codes, scales, _ = add_int8(editor, graph, name, values, channels, channel_scales(values, channels)).inputs
            for lookup in weight.lookups:
                _look_up_codes(editor, lookup, codes, scales, weight.values.dtype)


def _layers_reading(name: str, rank: int, uses: Mapping[str, list[Use]]) -> Iterator[tuple[Node, tuple[int, int]]]:
    """The layers that read a weight, directly or transposed, each with its `layer_axes`."""
    for _, node, position in uses.get(name, ()):
        if axes := layer_axes(node, position, rank):
            yield node, axes
        elif is_standard(node, "Transpose", "Identity"):
            order = node.attributes.get("perm", range(rank)[:: -1 if node.op == "Transpose" else 1])
            for layer, (channels, depth) in _layers_reading(node.outputs[0], rank, uses):
                yield layer, (order[channels], order[depth])


def _is_lookup(use: Use) -> bool:
    _, node, position = use
    return is_standard(node, "Gather") and position == 0 and node.attributes.get("axis", 0) in (0, -2)


def _look_up_codes(editor: Editor, lookup: Use, codes: str, scales: str, dtype: DType) -> None:
    """Makes a lookup fetch codes, and scale only those rows."""
    (part, node, _), fresh = lookup, editor.names.fresh
    rows, indices = node.outputs[0], node.inputs[1]
    node.inputs[0], node.outputs[0] = codes, fresh(f"{rows}_codes")
    steps = editor.add(part, "DequantizeLinear", [node.outputs[0], np.array(1, FLOAT32)], fresh(rows))
    scale = editor.add(part, "Gather", [scales, indices], fresh(f"{rows}_scale"))
    column = editor.add(part, "Unsqueeze", [scale, np.array([-1])], fresh(f"{rows}_scale"))
    scaled = editor.add(part, "Mul", [steps, column], rows if dtype == FLOAT32 else fresh(f"{rows}_float32"))
    if dtype != FLOAT32:
        editor.add(part, "Cast", [scaled], rows, to=onnx_number(dtype))


def _has_outliers(weight: Array, axis: int) -> bool:
    """Whether one scale for a whole channel would leave its ordinary values with only a few codes."""
    channels = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
    return bool((np.abs(channels).max(1) > _OUTLIER * np.sqrt(np.square(channels).mean(1))).any())


def _block_codes(weight: Array, axis: int, bits: int) -> tuple[Array, Array]:
    """Codes, and a scale for every block along `axis`, with that axis last. The last block may be short."""
    rows, lowest = np.moveaxis(weight, axis, -1), -(2 ** (bits - 1))
    length = rows.shape[-1]
    blocks = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % BLOCK)]).reshape(*rows.shape[:-1], -1, BLOCK)
    # The value of largest magnitude gets the lowest code, which has no positive twin, so a scale may be negative.
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    codes = np.rint(blocks / np.where(np.abs(extreme) > _TINY, extreme, 1) * lowest).clip(lowest, -1 - lowest)
    # Given those codes, least squares finds the best scale.
    scales = (codes * blocks).sum(-1) / np.maximum((codes * codes).sum(-1), 1)
    return codes.reshape(*rows.shape[:-1], -1)[..., :length], scales


def _add_blocks(editor: Editor, graph: Graph, output: str, weight: Array, axis: int, bits: int) -> None:
    """Like `add_int8`, with a scale for every block along `axis`."""
    codes, scales = _block_codes(weight, axis, bits)
    parts = {"codes": codes.astype(ml_dtypes.int4 if bits == 4 else np.int8), "scale": scales}
    inputs = [editor.constant(graph, f"{output}_{part}", np.moveaxis(x, -1, axis).copy()) for part, x in parts.items()]
    editor.opset = max(editor.opset, _BLOCKS_OPSET)
    editor.add(graph, "DequantizeLinear", [*inputs], output, axis=axis, block_size=BLOCK)
    editor.compressed.append(output)
