"""Non-maximum suppression, alone and as the last step of SSD detectors. Results are filled up with zeros."""

from __future__ import annotations

import numpy as np
from flatbuffers import flexbuffers

from strida.formats.detection import PostProcess, Suppression, column, filled_up
from strida.formats.tflite.op import Op
from strida.formats.tflite.operators.soft_suppression import soft_suppression
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, INT32

_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(op: Op) -> list[str]:
    with_scores = op.name.endswith("V5")
    if with_scores and ((sigma := op.input(5).data) is None or sigma.any()):
        return soft_suppression(op)
    boxes, scores, limit = op.reshape(op.real(0), 1, -1, 4), op.real(1), op.flat_integers(2)
    overlap = op.node("Mul", op.reshape(op.real(3), 1), np.array(_JUST_BELOW_ONE))  # reaching it suppresses too
    floor = op.reshape(op.real(4), 1)
    selected = op.node("NonMaxSuppression", boxes, op.reshape(scores, 1, 1, -1), limit, overlap, floor)
    kept = column(op.builder, selected, 2)
    results = [op.cast(kept, INT32), *([op.node("Gather", scores, kept)] if with_scores else [])]
    return [*(filled_up(op.builder, x, limit) for x in results), op.cast(op.node("Size", kept), INT32)]


@translates("TFLite_Detection_PostProcess")
def detection_postprocess(op: Op) -> list[str]:
    options = flexbuffers.Loads(op.options)
    floor = np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf))  # reaching it is enough
    step = PostProcess(
        [options[f"{name}_scale"] for name in "yxhw"],
        options["num_classes"],
        options["max_classes_per_detection"],
        options.get("detections_per_class", 100) if options.get("use_regular_nms") else None,
        Suppression(options["max_detections"], float(floor), options["nms_iou_threshold"]),
    )
    # Converters leave these shapes out, for the operator to decide.
    for tensor, shape in zip(op.operator.outputs, step.result_shapes, strict=True):
        tensor.shape, tensor.dtype, tensor.quantization = shape, FLOAT32, None
    return step.emit(op.builder, op.real(0), op.real(1), op.real(2))
