"""What comes before and after a detector, as expressions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from strida import expr as E
from strida.errors import ModelError
from strida.expr.dimensions import size_scalar
from strida.expr.promotion import as_expr
from strida.vision.preparing import as_pair, as_picture, warp_affine

if TYPE_CHECKING:
    from strida.expr.dimensions import Dim, Dims
    from strida.expr.expression import Expr, Operand


def letterbox(picture: Operand, size: Dim | Dims, fill: float | Sequence[float] = 114) -> Expr:
    """The whole picture, as large as fits in the centre of (height, width), as float32. One number gives a square.

    It is resized as OpenCV's bilinear filter does it, without averaging, since detectors are trained on that.
    """
    x = as_picture(picture)
    (down, top), (across, left) = _letterbox_axes(x, size)
    zero = E.const(0, "float32")
    matrix = E.stack([E.stack([across, zero, -left * across]), E.stack([zero, down, -top * down])])
    return warp_affine(x, matrix, size, fill=fill)


def unletterbox(boxes: Operand, picture: Operand, size: Dim | Dims) -> Expr:
    """Boxes of [..., (left, top, right, bottom)] in `letterbox(picture, size)`, as they lie in `picture`."""
    x, boxes = as_picture(picture), _as_boxes(boxes)
    (down, top), (across, left) = _letterbox_axes(x, size)
    height, width = (size_scalar(side).astype("float32") for side in x.shape[-3:-1])
    moved = (boxes - E.stack([left, top] * 2)) * E.stack([across, down] * 2)
    return E.minimum(E.maximum(moved, 0), E.stack([width, height] * 2))


def _letterbox_axes(picture: Expr, size: Dim | Dims) -> list[tuple[Expr, Expr]]:
    """For the rows and the columns: the picture's pixels for each of the result's, and the margin before it."""
    sides, rooms = (
        [size_scalar(x).astype("float32") for x in xs] for xs in (picture.shape[-3:-1], as_pair("size", size))
    )
    scale = E.minimum(rooms[0] / sides[0], rooms[1] / sides[1])
    lengths = [E.maximum(E.round(side * scale), 1) for side in sides]
    return [(side / n, E.floor((room - n) / 2)) for side, room, n in zip(sides, rooms, lengths, strict=True)]


def nms(
    boxes: Operand,
    scores: Operand,
    *,
    threshold: float = 0.25,
    iou: float = 0.45,
    limit: int = 300,
    centred: bool = False,
) -> tuple[Expr, Expr, Expr]:
    """Non-maximum suppression. Gives the boxes, scores and classes of at most `limit` survivors, the best first.

    `boxes` is [count, (left, top, right, bottom)], or if `centred` [count, (x, y, width, height)]; the result has
    the first form. `scores` is [count] or [count, classes]. A box takes its best class, and survives if that score is
    above `threshold` and no better survivor of the class overlaps it by more than `iou`.
    """
    boxes, scores = _as_boxes(boxes), as_expr(scores).astype("float32")
    if boxes.ndim != 2 or scores.ndim not in (1, 2):
        shapes = f"{list(boxes.shape)} and {list(scores.shape)}"
        raise ModelError(f"nms takes the boxes [count, 4] and scores [count, classes] of one picture, not {shapes}")
    if centred:
        boxes = E.concat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], -1)
    scores = scores[:, None] if scores.ndim == 1 else scores
    best, classes = scores.max(-1), scores.argmax(-1)
    # Each class moves to a place of its own, so that one pass in order of score does for all.
    reach = E.where((best > threshold)[:, None] & (abs(boxes) < np.inf), abs(boxes), 0).max()
    apart = boxes + (classes.astype("float32") * (2 * reach))[:, None]
    limits = E.const([limit], "int64"), E.const([iou], "float32"), E.const([threshold], "float32")
    kept = E.op("NonMaxSuppression", apart[None], best[None, None], *limits)[:, 2]
    return boxes[kept], best[kept], classes[kept]


def _as_boxes(boxes: Operand) -> Expr:
    x = as_expr(boxes).astype("float32")
    if not x.ndim or (isinstance(x.shape[-1], int) and x.shape[-1] != 4):
        raise ModelError(f"boxes have 4 numbers along their last axis, but these are {list(x.shape)}")
    return x
