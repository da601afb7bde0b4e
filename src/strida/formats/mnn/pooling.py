"""Maxima and averages over windows."""

from __future__ import annotations

from typing import Any

from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.padding import EXPLICIT, SAME, check_unpadded, listed_pads
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.values import Value
from strida.ir.dtypes import INT32

_DEFAULT_COUNT, _INCLUDE_PADDING = 0, 1  # AvgPoolCountType
_POOLS = {0: "MaxPool", 1: "AveragePool"}


@translates("Pooling", params="Pool")
def pooling(g: Emitter, op: Op) -> Value | list[Value]:
    params, kind = op.params, choose(_POOLS, op.params.type, "pooling type")
    if params.isGlobal:
        return g.as_image(op.x, lambda x: g.node(f"Global{kind}", x))
    if params.padType != EXPLICIT:
        check_unpadded(params)
    pads = listed_pads(params)
    window: dict[str, Any] = {"strides": [params.strideY, params.strideX]}
    if params.padType == SAME:
        window["auto_pad"] = "SAME_UPPER"
    elif params.padType == EXPLICIT:
        window |= {"pads": pads, "ceil_mode": params.ceilModel}
    if kind == "AveragePool":
        as_in_caffe = params.countType == _DEFAULT_COUNT and params.padType == EXPLICIT and not len(params.pads)
        window["count_include_pad"] = int(as_in_caffe or params.countType == _INCLUDE_PADDING)

    def kernel_for(x: Value) -> list[int]:
        kernel = [params.kernelY, params.kernelX]
        for axis, size in enumerate(x.sizes[2:]):
            if isinstance(size, int) and params.padType != SAME:
                kernel[axis] = min(kernel[axis], size + pads[axis] + pads[axis + 2])
        return kernel

    def positions(x: Value) -> Value:
        """MNN counts them within each channel, and ONNX across the whole tensor."""
        overall = g.multi(kind, 2, x, kernel_shape=kernel_for(x), **window)[1]
        return g.cast(g.node("Mod", overall, g.node("ReduceProd", g.node("Shape", x, start=2))), INT32)

    pooled = g.as_image(op.x, lambda x: g.node(kind, x, kernel_shape=kernel_for(x), **window))
    if op.scope.model.is_static:  # the pools that replace one in 3-D round their sizes down, whatever they say
        listed = op.described().blob.dims.tolist()
        pooled = pooled if pooled.shape == tuple(listed) else g.node("Slice", pooled, [0] * len(listed), listed)
    return [pooled, g.as_image(op.x, positions)] if op.output_count > 1 and kind == "MaxPool" else pooled


@translates("Pooling3D", params="Pool3D")
def pooling_3d(g: Emitter, op: Op) -> Value:
    params, kind, x = op.params, choose(_POOLS, op.params.type, "pooling type"), g.channels_first(op.x)
    if params.isGlobal:
        return g.to_layout(g.node(f"Global{kind}", x), op.x.layout)
    kernel, pads = params.kernels.tolist(), params.pads.tolist()
    strides = params.strides.tolist() or [1] * len(kernel)
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if params.padType == SAME:
        window["auto_pad"] = "SAME_UPPER"
    elif params.padType == EXPLICIT and pads:
        pads = pads * 2 if len(pads) == len(kernel) else pads
        if kind == "AveragePool" and len(kernel) == 3:
            # MNN counts the padding along the height and width, but not along the depth.
            x = g.node("Pad", x, [0, 0, 0, *pads[1:3], 0, 0, 0, *pads[4:]]) if any(pads[1:3] + pads[4:]) else x
            pads = [pads[0], 0, 0, pads[3], 0, 0]
        window["pads"] = pads
    return g.to_layout(g.node(kind, x, **window), op.x.layout)
