"""Stores weights as integer codes with scales, behind DequantizeLinear."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from strida.ir.dtypes import FLOAT32, Array
from strida.ir.graph import Graph, Node
from strida.tools.quantization.editor import Editor, is_standard

BLOCK = 32  # how many codes share a scale, where one for a whole channel is too coarse
_BLOCKS_OPSET = 21
_OUTLIER = 12  # times a channel's root mean square; from there on, 8-bit rounding adds about 3% of noise
_SMALLEST = 256  # elements; the nodes and scales for a smaller weight would take what its codes save
_TINY = np.finfo(np.float32).tiny

Use = tuple[Graph, Node, int]  # a node, the graph that it is in, and the position of an input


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


def compress_weights(editor: Editor, bits: int) -> None:
    """Quantises the float32 weights of layers and the embedding tables, in branches and loops too."""
    for graph in list(editor.graph.walk()):
        uses: defaultdict[str, list[Use]] = defaultdict(list)
        for part in graph.walk():
            for node in part.nodes:
                for position, name in enumerate(node.inputs):
                    uses[name].append((part, node, position))
        for name, weight in list(graph.initializers.items()):
            eligible = weight.dtype == FLOAT32 and weight.ndim >= 2 and weight.size >= _SMALLEST
            if not eligible or name in editor.graph.state or not np.isfinite(weight).all():
                continue
            if lookups := [use for use in uses[name] if weight.ndim == 2 and _is_lookup(use)]:
                _compress_table(editor, graph, name, lookups)
            elif axes := _axes_in_use(name, weight.ndim, uses):
                del graph.initializers[name]
                if weight.shape[axes[1]] >= BLOCK and (bits == 4 or _has_outliers(weight, axes[0])):
                    _add_blocks(editor, graph, name, weight, axes[1], bits)
                else:
                    add_int8(editor, graph, name, weight, axes[0], channel_scales(weight, axes[0]))


def _axes_in_use(name: str, rank: int, uses: Mapping[str, list[Use]]) -> tuple[int, int] | None:
    """`layer_axes` for the first layer that reads a weight, directly or transposed."""
    for _, node, position in uses.get(name, ()):
        if axes := layer_axes(node, position, rank):
            return axes
        if is_standard(node, "Transpose", "Identity") and (axes := _axes_in_use(node.outputs[0], rank, uses)):
            order = node.attributes.get("perm", range(rank)[:: -1 if node.op == "Transpose" else 1])
            return order[axes[0]], order[axes[1]]
    return None


def _is_lookup(use: Use) -> bool:
    _, node, position = use
    return is_standard(node, "Gather") and position == 0 and node.attributes.get("axis", 0) in (0, -2)


def _compress_table(editor: Editor, graph: Graph, name: str, lookups: list[Use]) -> None:
    """Lookups fetch codes and scale only those rows. The codes have 8 bits, as Gather takes no fewer."""
    table = graph.initializers.pop(name)
    codes, scales, _ = add_int8(editor, graph, name, table, 0, channel_scales(table, 0)).inputs
    for part, node, _ in lookups:
        rows, indices = node.outputs[0], node.inputs[1]
        node.inputs[0], node.outputs[0] = codes, editor.names.fresh(f"{rows}_codes")
        steps = editor.add(part, "DequantizeLinear", [node.outputs[0], np.array(1, FLOAT32)], editor.names.fresh(rows))
        scale = editor.add(part, "Gather", [scales, indices], editor.names.fresh(f"{rows}_scale"))
        column = editor.add(part, "Unsqueeze", [scale, np.array([-1])], editor.names.fresh(f"{rows}_scale"))
        editor.add(part, "Mul", [steps, column], rows)


def _has_outliers(weight: Array, axis: int) -> bool:
    """Whether one scale for a whole channel would leave its ordinary values with only a few codes."""
    channels = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
    return bool((np.abs(channels).max(1) > _OUTLIER * np.sqrt(np.square(channels).mean(1))).any())


def _add_blocks(editor: Editor, graph: Graph, output: str, weight: Array, axis: int, bits: int) -> None:
    """Like `add_int8`, with a scale for every block along `axis`. The last block may be short."""
    rows, lowest = np.moveaxis(weight, axis, -1), -(2 ** (bits - 1))
    length = rows.shape[-1]
    blocks = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % BLOCK)]).reshape(*rows.shape[:-1], -1, BLOCK)
    # The value of largest magnitude gets the lowest code, which has no positive twin, so a scale may be negative.
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    codes = np.rint(blocks / np.where(np.abs(extreme) > _TINY, extreme, 1) * lowest).clip(lowest, -1 - lowest)
    # Given those codes, least squares finds the best scale.
    scales = (codes * blocks).sum(-1) / np.maximum((codes * codes).sum(-1), 1)
    codes = codes.reshape(*rows.shape[:-1], -1)[..., :length].astype(ml_dtypes.int4 if bits == 4 else np.int8)
    parts = {"codes": codes, "scale": scales}
    inputs = [editor.constant(graph, f"{output}_{part}", np.moveaxis(x, -1, axis).copy()) for part, x in parts.items()]
    editor.opset = max(editor.opset, _BLOCKS_OPSET)
    editor.add(graph, "DequantizeLinear", [*inputs], output, axis=axis, block_size=BLOCK)
    editor.compressed.append(output)
