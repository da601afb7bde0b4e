"""Operators that cut boxes out of images, and bring them to one size."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.errors import UnsupportedError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.values import Value
from strida.ir.dtypes import FLOAT32, INT64


def _rows(g: Emitter, op: Op) -> Value:
    """The boxes as a matrix. Caffe gives them two more axes of size 1."""
    if op.params.outputGrad:
        raise UnsupportedError("the form that gives a gradient is not supported")
    return g.node("Flatten", op.inputs[1], axis=1)


@translates("ROIPooling", params="RoiParameters")
def roi_pooling(g: Emitter, op: Op) -> Value:
    params, boxes = op.params, _rows(g, op)
    bins = {"pooled_shape": [params.pooledHeight, params.pooledWidth], "spatial_scale": params.spatialScale}
    return g.as_image(op.x, lambda x: g.node("MaxRoiPool", x, boxes, **bins))


@translates("ROIAlign", params="RoiParameters")
def roi_align(g: Emitter, op: Op) -> Value:
    """The image that each box belongs to is input 2, or else the first of five columns."""
    params, boxes = op.params, _rows(g, op)
    owners = g.indices(op.optional(2) or g.node("Gather", boxes, np.array(0), axis=1))
    corners = boxes if op.optional(2) else g.node("Slice", boxes, [1], [5], [1])
    if choose({0: True, 1: False}, params.poolType, "pooling type"):
        return g.as_image(op.x, lambda x: _largest_samples(g, x, corners, owners, params))
    attributes = {
        "coordinate_transformation_mode": "half_pixel" if params.aligned else "output_half_pixel",
        "output_height": params.pooledHeight,
        "output_width": params.pooledWidth,
        "sampling_ratio": max(params.samplingRatio, 0),
        "spatial_scale": params.spatialScale,
    }
    return g.as_image(op.x, lambda x: g.node("RoiAlign", x, corners, owners, **attributes))


def _largest_samples(g: Emitter, x: Value, corners: Value, owners: Value, params: Record) -> Value:
    """ONNX's maximum is over the weighted pixels of a sample, and MNN's over samples. So each becomes an empty box."""
    scaled = g.node("Mul", corners, params.spatialScale)
    places = []
    for column, bins in enumerate([params.pooledWidth, params.pooledHeight]):
        start, end = (g.node("Unsqueeze", g.node("Gather", scaled, [n], axis=1), [2]) for n in (column, column + 2))
        extent = g.node("Sub", end, start)
        step = g.node("Div", extent if params.aligned else g.node("Max", extent, 1), bins)
        count = g.constant([params.samplingRatio], FLOAT32) if params.samplingRatio > 0 else g.node("Ceil", step)
        count = g.node("Max", count, 1)
        most = g.cast(g.node("ReduceMax", count), INT64)
        sample = g.node("Min", g.cast(g.count_to(most), FLOAT32), g.node("Sub", count, 1))  # the last may repeat
        shares = g.node(
            "Add", g.node("Div", g.node("Add", sample, 0.5), count), np.arange(bins, dtype=FLOAT32)[:, None]
        )
        place = g.node("Add", g.node("Add", start, g.node("Mul", shares, step)), 0 if params.aligned else 0.5)
        places.append(g.node("Unsqueeze", place, [3, 4, 5] if column else [1, 2, 5]))
    grid = g.node("Shape", g.node("Add", *places))  # boxes, bins and samples down, bins and samples across, 1
    points = g.node("Flatten", g.node("Concat", *[g.node("Expand", p, grid) for p in places * 2], axis=5), axis=5)
    owners = g.reshape(g.node("Expand", g.node("Unsqueeze", owners, [1, 2, 3, 4, 5]), grid), [-1])
    samples = g.node("RoiAlign", x, points, owners, sampling_ratio=1)
    samples = g.reshape(samples, g.join(g.node("Slice", grid, [0], [5]), g.node("Shape", x, start=1, end=2)))
    return g.transpose(g.node("ReduceMax", samples, [2, 4], keepdims=0), [0, 3, 1, 2])


@translates("CropAndResize", params="CropAndResize")
def crop_and_resize(g: Emitter, op: Op) -> Value:
    """TensorFlow's form: channels last, and boxes of (top, left, bottom, right) as shares of the image."""
    images, boxes, owners, crop_size = g.cast(op.x, FLOAT32), op.inputs[1], op.inputs[2], g.indices(op.inputs[3])
    nearest = choose({0: False, 1: True}, op.params.method, "sampling method")
    shape = g.node("Shape", images)
    sizes = [g.node("Gather", shape, [axis]) for axis in (1, 2)]
    lasts = [g.cast(g.node("Sub", size, 1), FLOAT32) for size in sizes]
    wanted = [_sample_places(g, boxes, axis, g.node("Gather", crop_size, [axis]), lasts[axis]) for axis in (0, 1)]
    places = [g.node("Min", g.node("Max", place, 0), last) for place, last in zip(wanted, lasts, strict=True)]
    pixels = g.node("Flatten", images, axis=3)

    def sampled(axis: int, start: Value) -> Value:
        """Interpolates along this axis and the next. `start` numbers the image, or the row, that each sample is in."""
        if axis == 2:
            return g.node("Gather", pixels, start)

        def at(whole: Value) -> Value:
            return sampled(axis + 1, g.node("Add", g.node("Mul", start, sizes[axis]), g.cast(whole, INT64)))

        if nearest:
            return at(g.node("Floor", g.node("Add", places[axis], 0.5)))
        below = g.node("Floor", places[axis])
        low, high = at(below), at(g.node("Ceil", places[axis]))
        share = g.node("Unsqueeze", g.node("Sub", places[axis], below), [3])
        return g.node("Add", low, g.node("Mul", g.node("Sub", high, low), share))

    inside = g.node("And", *[g.node("Equal", *pair) for pair in zip(wanted, places, strict=True)])
    crops = sampled(0, g.node("Unsqueeze", g.indices(owners), [1, 2]))
    filler = np.array(op.params.extrapolationValue, FLOAT32)
    return replace(g.node("Where", g.node("Unsqueeze", inside, [3]), crops, filler), layout=op.x.layout)


def _sample_places(g: Emitter, boxes: Value, axis: int, count: Value, last: Value) -> Value:
    """In pixels, as [boxes, count, 1] for the rows and [boxes, 1, count] for the columns."""
    start, end = (g.node("Gather", boxes, [column], axis=1) for column in (axis, axis + 2))
    gaps = g.cast(g.node("Sub", count, 1), FLOAT32)
    step = g.node("Div", g.node("Mul", g.node("Sub", end, start), last), g.node("Max", gaps, 1))
    spread = g.node("Add", g.node("Mul", start, last), g.node("Mul", g.cast(g.count_to(count), FLOAT32), step))
    middle = g.node("Mul", g.node("Mul", g.node("Add", start, end), 0.5), last)
    return g.node("Unsqueeze", g.node("Where", g.node("Greater", gaps, 0), spread, middle), [2 - axis])
