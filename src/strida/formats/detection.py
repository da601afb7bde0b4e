"""The last steps of object detectors, which the TFLite and MNN readers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strida.ir.dtypes import FLOAT32, INT64, Array, onnx_number
from strida.ir.graph_builder import GraphBuilder


@dataclass(frozen=True)
class Suppression:
    """Which boxes survive: at most `most`, with a score above `floor`, that overlap no better one beyond `overlap`."""

    most: int
    floor: float
    overlap: float


class Detections(NamedTuple):
    """The number of surviving boxes, and three vectors with an entry for each result, best first."""

    survivors: str
    boxes: str  # as positions among the candidates
    classes: str
    scores: str


def _ints(*values: int) -> Array:
    return np.array(values, INT64)


def _columns(g: GraphBuilder, x: str, start: int, end: int) -> str:
    return g.node("Slice", x, _ints(start), _ints(end), _ints(1))


def filled_up(g: GraphBuilder, x: str, length: str | Array) -> str:
    """Extends the first axis with zeros. The Reshape tells the compiler that its size no longer depends on data."""
    missing = g.node("Sub", length, g.node("Shape", x, end=1))
    padded = g.node("Pad", x, g.node("Concat", _ints(0), missing, axis=0), None, _ints(0))
    return g.node("Reshape", padded, g.node("Concat", length, g.node("Shape", x, start=1), axis=0), allowzero=1)


def column(g: GraphBuilder, selected: str, index: int) -> str:
    """ONNX describes each surviving box as (batch, class, box)."""
    return g.node("Gather", selected, np.array(index, INT64), axis=1)


def moved_boxes(g: GraphBuilder, anchors: str, offsets: str) -> str:
    """[boxes, 4] corners. An anchor is a centre and an extent; an offset is a shift and the logarithm of a growth."""
    extent = _columns(g, anchors, 2, 4)
    centre = g.node("Add", g.node("Mul", _columns(g, offsets, 0, 2), extent), _columns(g, anchors, 0, 2))
    half = g.node("Mul", g.node("Mul", g.node("Exp", _columns(g, offsets, 2, 4)), extent), np.array(0.5, FLOAT32))
    return g.node("Concat", g.node("Sub", centre, half), g.node("Add", centre, half), axis=1)


def _suppress(g: GraphBuilder, boxes: str, scores: str, rule: Suppression) -> str:
    """Treats each column of `scores` by itself."""
    batched = (g.node("Unsqueeze", x, _ints(0)) for x in (boxes, g.node("Transpose", scores, perm=[1, 0])))
    thresholds = (np.array([number], FLOAT32) for number in (rule.overlap, rule.floor))
    return g.node("NonMaxSuppression", *batched, _ints(rule.most), *thresholds)


def best_over_all_classes(g: GraphBuilder, boxes: str, scores: str, rule: Suppression, per_box: int) -> Detections:
    """Suppresses by each box's best score, and reports the survivors' best classes."""
    kept = column(g, _suppress(g, boxes, g.node("ReduceMax", scores, _ints(1)), rule), 2)
    best, classes = g.multi("TopK", 2, g.node("Gather", scores, kept), _ints(per_box), axis=1)
    repeated = g.node("Expand", g.node("Unsqueeze", kept, _ints(1)), _ints(1, per_box))
    return Detections(g.node("Shape", kept), *(g.node("Reshape", x, _ints(-1)) for x in (repeated, classes, best)))


def best_of_each_class(g: GraphBuilder, boxes: str, scores: str, rule: Suppression, most: int) -> Detections:
    """Suppresses within each class, and reports the best survivors of them all."""
    selected = _suppress(g, boxes, scores, rule)
    survivors = g.node("GatherND", g.node("Transpose", scores, perm=[1, 0]), _columns(g, selected, 1, 3))
    count = g.node("Min", g.node("Shape", survivors), _ints(most))
    best, order = g.multi("TopK", 2, survivors, count, axis=0)
    selected = g.node("Gather", selected, order)
    return Detections(count, column(g, selected, 2), column(g, selected, 1), best)


@dataclass(frozen=True)
class PostProcess:
    """The operator that ends the SSD models of TensorFlow's object detection library."""

    divisors: Sequence[float]  # of the offsets for y, x, height and width
    class_count: int  # without the background
    classes_per_box: int
    boxes_per_class: int | None  # None suppresses across the classes
    rule: Suppression

    @property
    def result_shapes(self) -> list[tuple[int, ...]]:
        length = self.rule.most * self.classes_per_box
        return [(1, length, 4), (1, length), (1, length), (1,)]

    def emit(self, g: GraphBuilder, offsets: str, predictions: str, anchors: str) -> list[str]:
        """Boxes, classes and scores, each filled up with zeros, and their number."""
        offsets, predictions = (g.node("Squeeze", x, _ints(0)) for x in (offsets, predictions))
        boxes = moved_boxes(g, anchors, g.node("Div", _columns(g, offsets, 0, 4), np.array(self.divisors, FLOAT32)))
        scores = _columns(g, predictions, -self.class_count, np.iinfo(INT64).max)
        if self.boxes_per_class is None:
            found = best_over_all_classes(g, boxes, scores, self.rule, min(self.classes_per_box, self.class_count))
        else:
            within_class = Suppression(self.boxes_per_class, self.rule.floor, self.rule.overlap)
            found = best_of_each_class(g, boxes, scores, within_class, self.rule.most)
        classes, count = (g.node("Cast", x, to=onnx_number(FLOAT32)) for x in (found.classes, found.survivors))
        lists, length = (g.node("Gather", boxes, found.boxes), classes, found.scores), _ints(self.result_shapes[0][1])
        return [*(g.node("Unsqueeze", filled_up(g, x, length), _ints(0)) for x in lists), count]
