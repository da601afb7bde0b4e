"""Soft non-maximum suppression, which lowers the scores of overlapping boxes. ONNX has only the hard kind."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.operators.control import close
from strida.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from strida.ir.graph import OWN_DOMAIN, TensorInfo

_ZERO, _GONE = np.array(0, FLOAT32), np.array(-np.inf, FLOAT32)
_CARRIED = (FLOAT32, INT32, FLOAT32, INT32)  # the candidates' scores, then the operator's three results


def soft_suppression(op: Op) -> list[str]:
    """A loop that keeps the best box on each trip. One more box, which never wins, lets it work on none."""
    boxes = op.node("Pad", op.real(0), ints(0, 0, 1, 0))
    scores = op.node("Pad", op.real(1), ints(0, 1), _GONE)
    limit, overlap_limit, floor, sigma = (op.reshape(op.real(position)) for position in range(2, 6))
    corners = op.slice(boxes, 1, 0, 2), op.slice(boxes, 1, 2, 4)
    low, high = op.node("Min", *corners), op.node("Max", *corners)
    decay = op.node("Where", op.node("Greater", sigma, _ZERO), op.node("Div", np.array(-0.5, FLOAT32), sigma), _ZERO)
    numbers, places = op.count_to(op.sizes(scores)), op.cast(op.count_to(op.integers(2)), INT32)

    cond, (left, _, _, count) = _subgraph(op, "cond")
    any_left = cond.node("Greater", cond.node("ReduceMax", left, keepdims=0), _GONE)
    close(cond.builder, [cond.node("And", any_left, cond.node("Less", count, limit))], [BOOL])

    body, (left, kept, kept_scores, count) = _subgraph(op, "body")
    best, is_next = body.node("ArgMax", left, keepdims=0), body.node("Equal", places, count)
    overlap = _overlaps(body, low, high, best)
    lowered = body.node("Mul", left, body.node("Exp", body.node("Mul", body.node("Mul", decay, overlap), overlap)))
    dropped = body.node("Or", body.node("GreaterOrEqual", overlap, overlap_limit), body.node("Equal", numbers, best))
    updated = [
        body.node("Where", dropped, _GONE, _above(body, lowered, floor)),
        body.node("Where", is_next, body.cast(best, INT32), kept),
        body.node("Where", is_next, body.node("Gather", left, best), kept_scores),
        body.node("Add", count, np.array(1, INT32)),
    ]
    close(body.builder, updated, _CARRIED)

    blank = [op.node("Expand", np.zeros((), dtype), op.flat_integers(2)) for dtype in (INT32, FLOAT32)]
    initial = [_above(op, scores, floor), *blank, op.builder.constant(0, INT32)]
    graphs = {"cond": cond.builder.graph, "body": body.builder.graph}
    return op.builder.multi("While", len(initial), *initial, domain=OWN_DOMAIN, **graphs)[1:]


def _subgraph(op: Op, name: str) -> tuple[Op, list[str]]:
    builder = op.builder.subgraph(name)
    builder.graph.inputs = [TensorInfo(builder.names.fresh("carried"), dtype) for dtype in _CARRIED]
    return replace(op, builder=builder), [info.name for info in builder.graph.inputs]


def _above(op: Op, scores: str, floor: str) -> str:
    return op.node("Where", op.node("Greater", scores, floor), scores, _GONE)


def _overlaps(op: Op, low: str, high: str, chosen: str) -> str:
    """The intersection over union of each box with the chosen one."""

    def area(first: str, last: str) -> str:
        sides = op.node("Max", op.node("Sub", last, first), _ZERO)
        return op.node("Mul", *(op.node("Gather", sides, np.array(axis, INT64), axis=-1) for axis in (0, 1)))

    its_low, its_high = op.node("Gather", low, chosen), op.node("Gather", high, chosen)
    shared = area(op.node("Max", low, its_low), op.node("Min", high, its_high))
    union = op.node("Sub", op.node("Add", area(low, high), area(its_low, its_high)), shared)
    return op.node("Where", op.node("Greater", shared, _ZERO), op.node("Div", shared, union), _ZERO)
