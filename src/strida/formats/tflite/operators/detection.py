"""Non-maximum suppression, alone and as the last step of SSD detectors. Results are filled up with zeros."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, INT32, INT64

_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def _filled_up(op: Op, x: str, length: int | Value) -> str:
    """Extends the first axis with zeros. The Reshape tells the compiler that its size no longer depends on data."""
    missing = op.node("Sub", op.vector(length), op.size(x, 0))
    return op.reshape(op.node("Pad", x, op.vector(0, missing), None, ints(0)), length, op.sizes(x, 1))


def _column(op: Op, selected: str, index: int) -> str:
    """ONNX describes each surviving box as (batch, class, box)."""
    return op.node("Gather", selected, np.array(index, INT64), axis=1)


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(op: Op) -> list[str]:
    with_scores = op.name.endswith("V5")
    if with_scores and op.constant(5).any():
        raise op.unsupported("soft suppression")
    boxes, scores, limit = op.reshape(op.real(0), 1, -1, 4), op.real(1), op.flat_integers(2)
    overlap = op.node("Mul", op.reshape(op.real(3), 1), np.array(_JUST_BELOW_ONE))  # reaching it suppresses too
    floor = op.reshape(op.real(4), 1)
    kept = _column(op, op.node("NonMaxSuppression", boxes, op.reshape(scores, 1, 1, -1), limit, overlap, floor), 2)
    results = [op.cast(kept, INT32), *([op.node("Gather", scores, kept)] if with_scores else [])]
    return [*(_filled_up(op, x, limit) for x in results), op.cast(op.node("Size", kept), INT32)]


@translates("TFLite_Detection_PostProcess")
def detection_postprocess(op: Op) -> list[str]:
    options = flexbuffers.Loads(op.options)
    boxes = _decoded_boxes(op, options)
    predictions = op.node("Squeeze", op.real(1), ints(0))
    scores = op.slice(predictions, 1, -options["num_classes"], op.size(predictions, 1))  # without the background
    select = _best_of_each_class if options.get("use_regular_nms") else _best_over_all_classes
    count, anchors, classes, best = select(op, options, boxes, scores)
    length = options["max_detections"] * options["max_classes_per_detection"]
    # Converters leave these shapes out, for the operator to decide.
    for tensor, shape in zip(op.operator.outputs, [(1, length, 4), (1, length), (1, length), (1,)], strict=True):
        tensor.shape, tensor.dtype, tensor.quantization = shape, FLOAT32, None
    found = (op.node("Gather", boxes, anchors), op.cast(classes, FLOAT32), best)
    return [*(op.node("Unsqueeze", _filled_up(op, x, length), ints(0)) for x in found), op.cast(count, FLOAT32)]


def _decoded_boxes(op: Op, options: dict[str, Any]) -> str:
    """From offsets against anchors of (y, x, height, width) to [anchors, 4] corners."""
    offsets, anchors = op.node("Squeeze", op.real(0), ints(0)), op.real(2)
    shift = op.node("Div", op.slice(offsets, 1, 0, 2), np.array([options["y_scale"], options["x_scale"]], FLOAT32))
    growth = op.node("Div", op.slice(offsets, 1, 2, 4), np.array([options["h_scale"], options["w_scale"]], FLOAT32))
    extent = op.slice(anchors, 1, 2, 4)
    centre = op.node("Add", op.node("Mul", shift, extent), op.slice(anchors, 1, 0, 2))
    half = op.node("Mul", op.node("Mul", op.node("Exp", growth), extent), np.array(0.5, FLOAT32))
    return op.node("Concat", op.node("Sub", centre, half), op.node("Add", centre, half), axis=1)


def _suppress(op: Op, options: dict[str, Any], boxes: str, scores: str, limit: int) -> str:
    """Treats each column of `scores` by itself. A score that equals the threshold passes, unlike in ONNX."""
    floor = np.nextafter(np.array([options["nms_score_threshold"]], FLOAT32), np.float32(-np.inf))
    overlap = np.array([options["nms_iou_threshold"]], FLOAT32)
    batched = (op.node("Unsqueeze", x, ints(0)) for x in (boxes, op.transpose(scores, 1, 0)))
    return op.node("NonMaxSuppression", *batched, ints(limit), overlap, floor)


def _best_over_all_classes(op: Op, options: dict[str, Any], boxes: str, scores: str) -> tuple[str, str, str, str]:
    """Suppresses by each box's best score, and reports the survivors' best classes."""
    per_box = min(options["max_classes_per_detection"], options["num_classes"])
    peaks = op.node("ReduceMax", scores, ints(1))
    kept = _column(op, _suppress(op, options, boxes, peaks, options["max_detections"]), 2)
    best, classes = op.builder.multi("TopK", 2, op.node("Gather", scores, kept), ints(per_box), axis=1)
    anchors = op.node("Expand", op.node("Unsqueeze", kept, ints(1)), ints(1, per_box))
    anchors, classes, best = (op.node("Reshape", x, ints(-1)) for x in (anchors, classes, best))
    return op.size(kept, 0), anchors, classes, best


def _best_of_each_class(op: Op, options: dict[str, Any], boxes: str, scores: str) -> tuple[str, str, str, str]:
    """Suppresses within each class, and reports the best survivors of them all."""
    selected = _suppress(op, options, boxes, scores, options.get("detections_per_class", 100))
    survivors = op.node("GatherND", op.transpose(scores, 1, 0), op.slice(selected, 1, 1, 3))
    count = op.node("Min", op.size(survivors, 0), ints(options["max_detections"]))
    best, order = op.builder.multi("TopK", 2, survivors, count, axis=0)
    selected = op.node("Gather", selected, order)
    return count, _column(op, selected, 2), _column(op, selected, 1), best
