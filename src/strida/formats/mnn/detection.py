"""The layers that lay out, move and choose the boxes of object detectors: Caffe's, TensorFlow's and TFLite's."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from strida.errors import ModelError
from strida.formats import detection
from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.records import Record
from strida.formats.mnn.registry import Op, translates
from strida.formats.mnn.schema import Layout
from strida.formats.mnn.values import Value
from strida.formats.mnn.weights import shaped
from strida.ir.dtypes import FLOAT32, INT32, INT64, Array

_LOWEST = np.array([np.finfo(FLOAT32).min])


def _halves(g: Emitter, boxes: Value) -> list[Value]:
    """The two corners of each box."""
    return g.multi("Split", 2, boxes, axis=-1, num_outputs=2)


def _moved(g: Emitter, anchors: Value, offsets: Value) -> Value:
    return Value(detection.moved_boxes(g.builder, anchors.name, offsets.name), FLOAT32, (None, 4))


def _survivors(g: Emitter, boxes: Value, scores: Value, *limits: Value | Array | list[int]) -> Value:
    """The positions of the boxes that non-maximum suppression keeps, best first."""
    selected = g.node("NonMaxSuppression", g.reshape(boxes, [1, -1, 4]), g.reshape(scores, [1, 1, -1]), *limits)
    return g.node("Gather", selected, np.array(2), axis=1)


def _cells(g: Emitter, features: Value) -> Value:
    """The (x, y) of each position of a feature map, as [height * width, 2]."""
    sizes = g.node("Shape", features, start=2)
    rows, columns = (g.cast(g.count_to(g.node("Gather", sizes, [axis])), FLOAT32) for axis in (0, 1))
    x = g.node("Mul", g.node("Unsqueeze", columns, [1]), np.array([1, 0], FLOAT32))
    y = g.node("Mul", g.node("Unsqueeze", rows, [1, 2]), np.array([0, 1], FLOAT32))
    return g.reshape(g.node("Add", x, y), [-1, 2])


@translates("NonMaxSuppressionV2")
def non_max_suppression(g: Emitter, op: Op) -> Value:
    boxes, scores, most, *thresholds = op.inputs
    limits = [g.indices(most), *(g.reshape(threshold, [1]) for threshold in thresholds)]
    return replace(g.cast(_survivors(g, boxes, scores, *limits), INT32), layout=boxes.layout)


@translates("DetectionPostProcess", params="DetectionPostProcessParam")
def detection_post_process(g: Emitter, op: Op) -> list[Value]:
    params = op.params
    step = detection.PostProcess(
        shaped(params.centerSizeEncoding, [4]).tolist(),
        params.numClasses,
        params.maxClassesPerDetection,
        params.detectionsPerClass if params.useRegularNMS else None,
        detection.Suppression(params.maxDetections, params.nmsScoreThreshold, params.iouThreshold),
    )
    offsets, predictions, anchors = (x.name for x in op.inputs)
    names = step.emit(g.builder, offsets, predictions, anchors)
    return [Value(name, FLOAT32, shape, op.x.layout) for name, shape in zip(names, step.result_shapes, strict=True)]


def _prior_extents(params: Record) -> Array:
    """The width and height of each box around a position, in pixels."""
    ratios = [1.0]
    for ratio in params.aspectRatios.tolist():
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if params.flip else [ratio]
    extents = []
    for index, side in enumerate(params.minSizes.tolist()):
        squares = [side, math.sqrt(side * params.maxSizes[index])] if len(params.maxSizes) else [side]
        extents += [(square, square) for square in squares]
        extents += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return shaped(np.array(extents, FLOAT32), [-1, 2])


@translates("PriorBox", params="PriorBox")
def prior_box(g: Emitter, op: Op) -> Value:
    """Gives [1, 2, 4 * boxes, 1]: corners as shares of the image, and then their variances."""
    params, features = op.params, g.channels_first(op.x)

    def width_and_height(x: Value) -> Value:
        return g.cast(g.node("Gather", g.node("Shape", g.channels_first(x)), [3, 2]), FLOAT32)

    def listed_or(listed: list[int], otherwise: Value) -> Value:
        return g.node("Where", np.array(listed) > 0, np.array(listed, FLOAT32), otherwise)

    image = listed_or([params.imageWidth, params.imageHeight], width_and_height(op.inputs[-1]))
    step = listed_or([params.stepWidth, params.stepHeight], g.node("Div", image, width_and_height(features)))
    centres = g.node("Unsqueeze", g.node("Mul", g.node("Add", _cells(g, features), params.offset), step), [1, 2])
    reach = _prior_extents(params)[:, None] * np.array([[-0.5], [0.5]], FLOAT32)
    corners = g.reshape(g.node("Div", g.node("Add", centres, reach), image), [1, -1, 4])
    corners = g.node("Clip", corners, 0, 1) if params.clip else corners
    variances = g.node("Expand", np.broadcast_to(params.variances, 4).copy(), g.node("Shape", corners))
    return replace(g.reshape(g.join(corners, variances), [1, 2, -1, 1]), layout=Layout.NC4HW4)


@translates("DetectionOutput", params="DetectionOutput")
def detection_output(g: Emitter, op: Op) -> Value:
    """Gives [1, 1, detections, 6]: class, score and corners. RefineDet adds a first stage's scores and offsets."""
    params, (offsets, confidences, priors, *first_stage) = op.params, op.inputs
    if min(params.keepTopK, params.classCount - 1) < 1:
        raise ModelError(f"it keeps {params.keepTopK} boxes of {params.classCount} classes, background included")
    boxes, variances = (g.node("Gather", g.reshape(priors, [2, -1, 4]), np.array(part)) for part in (0, 1))
    count = g.node("Shape", boxes, end=1)

    def per_box(x: Value, width: int) -> Value:
        return g.reshape(x, g.join(count, [width]))

    for stage in [*first_stage[1:2], offsets]:
        low, high = _halves(g, boxes)
        anchors = g.node("Concat", g.node("Mul", g.node("Add", low, high), 0.5), g.node("Sub", high, low), axis=1)
        boxes = _moved(g, anchors, g.node("Mul", per_box(stage, 4), variances))
    scores = g.node("Slice", per_box(confidences, params.classCount), [1], [END], [1])  # class 0 is the background
    if len(first_stage) > 1:
        objectness = g.node("Slice", per_box(first_stage[0], 2), [1], [2], [1])
        scores = g.node("Where", g.node("Less", objectness, params.objectnessScore), np.zeros((), FLOAT32), scores)
    rule = detection.Suppression(params.keepTopK, params.confidenceThreshold, params.nmsThresholdold)
    found = detection.best_of_each_class(g.builder, boxes.name, scores.name, rule, params.keepTopK)
    labels = g.cast(g.node("Add", Value(found.classes, INT64, (None,)), 1), FLOAT32)
    columns = [g.node("Unsqueeze", x, [1]) for x in (labels, Value(found.scores, FLOAT32, (None,)))]
    rows = g.node("Concat", *columns, g.node("Gather", boxes, Value(found.boxes, INT64, (None,))), axis=1)
    return replace(g.node("Unsqueeze", rows, [0, 1]), layout=Layout.NC4HW4)


def _proposal_anchors(params: Record) -> Array:
    """[anchors, 4]: the centre and extent of each box at the first position."""
    anchors = []
    for ratio in params.ratios.float32s.tolist():
        width = math.floor(params.baseSize / math.sqrt(ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        anchors += [[params.baseSize / 2] * 2 + [width * scale, height * scale] for scale in params.scales.float32s]
    return shaped(np.array(anchors, FLOAT32), [-1, 4])


@translates("Proposal", params="Proposal")
def proposal(g: Emitter, op: Op) -> list[Value]:
    """Faster R-CNN's region proposals for one image, and their scores. Both are filled up with zeros."""
    params, (objectness, offsets, image_info) = op.params, op.inputs
    templates, most = _proposal_anchors(params), params.afterNmsTopN
    shifts = g.node("Pad", g.node("Mul", _cells(g, objectness), params.featStride), [0, 0, 0, 2])
    anchors = g.reshape(g.node("Add", shifts, templates[:, None]), [-1, 4])
    offsets = g.transpose(g.reshape(g.node("Squeeze", offsets, [0]), [len(templates), 4, -1]), [0, 2, 1])
    image_info = g.reshape(image_info, [-1])  # the height, the width, and the factor by which it was resized
    limits = g.node("Sub", g.node("Gather", image_info, [1, 0, 1, 0]), 1)
    boxes = g.node("Max", g.node("Min", _moved(g, anchors, g.reshape(offsets, [-1, 4])), limits), 0)
    low, high = _halves(g, boxes)
    shorter_side = g.node("Add", g.node("ReduceMin", g.node("Sub", high, low), [1], keepdims=0), 1)
    too_small = g.node("Less", shorter_side, g.node("Mul", g.node("Gather", image_info, [2]), params.minSize))
    scores = g.reshape(g.node("Slice", objectness, [len(templates)], [END], [1]), [-1])  # those of the foreground
    scores = g.node("Where", too_small, _LOWEST, scores)
    if params.preNmsTopN > 0:
        scores, order = g.multi("TopK", 2, scores, g.node("Min", g.node("Shape", scores), params.preNmsTopN))
        boxes = g.node("Gather", boxes, order)
    kept = _survivors(g, boxes, scores, [most], np.array([params.nmsThreshold], FLOAT32), _LOWEST)

    def result(x: Value, width: int) -> Value:
        rows = detection.filled_up(g.builder, g.node("Gather", x, kept).name, np.array([most], INT64))
        return g.reshape(Value(rows, FLOAT32, None, Layout.NC4HW4), [most, width, 1, 1])

    return [result(g.node("Pad", boxes, [0, 1, 0, 0]), 5), result(scores, 1)]
