"""Resizing, and sampling at the points of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.formats.mnn.emitter import END, Emitter
from strida.formats.mnn.registry import Op, choose, translates
from strida.formats.mnn.values import Value
from strida.ir.dtypes import FLOAT32, INT64, is_float

_NEAREST, _CUBIC = 1, 3  # Interp.resizeType
_FILTERS: dict[int, dict[str, Any]] = {
    _NEAREST: {"mode": "nearest", "nearest_mode": "floor"},
    2: {"mode": "linear"},
    _CUBIC: {"mode": "cubic"},
    4: {"mode": "nearest", "nearest_mode": "round_prefer_floor"},
}
_COORDINATE_RULES = {1: "align_corners", 2: "half_pixel", 3: "pytorch_half_pixel", 4: "asymmetric"}
_ALIGN_CORNERS, _HALF_PIXELS, _PYTORCH_HALF_PIXELS, _ASYMMETRIC, _TENSORFLOW_HALF_PIXELS = range(1, 6)  # Interp.ctm
_RULE = "coordinate_transformation_mode"


@translates("Interp", "Interp3D", params="Interp")
def interpolate(g: Emitter, op: Op) -> Value:
    params, given = op.params, op.optional(1)
    if op.scope.model.is_static:
        return _static_resize(g, op)
    method = _method(op, params.ctm or _flagged_rule(op))
    if given is not None:
        target = given if is_float(given.dtype) else g.indices(given)
        if target.fixed_size(0) != 2 or (op.x.shape is not None and op.x.rank == 2):
            return _resized_on_all_axes(g, op.x, target, method)
        return g.as_image(op.x, lambda x: _to_size(g, x, g.cast(target, INT64), method))
    sizes = [params.outputDepth, params.outputHeight, params.outputWidth]
    factors = [params.depthScale or 1, params.heightScale, params.widthScale or 1]

    def compute(x: Value) -> Value:
        if all(sizes[5 - x.rank :]):
            return _to_size(g, x, sizes[5 - x.rank :], method)
        return _by_factors(g, x, factors[5 - x.rank :], method)

    return g.as_image(op.x, compute)


@translates("Resize", params="Resize")
def resize(g: Emitter, op: Op) -> Value:
    factors = [op.params.yScale, op.params.xScale]
    return g.as_image(op.x, lambda x: _by_factors(g, x, factors, {"mode": "linear", _RULE: "asymmetric"}))


def _flagged_rule(op: Op) -> int:
    if op.params.halfPixelCenters and op.params.resizeType != _NEAREST:
        return _HALF_PIXELS
    return _ALIGN_CORNERS if op.params.alignCorners else _ASYMMETRIC


def _method(op: Op, rule: int) -> dict[str, Any]:
    """The attributes of ONNX's Resize."""
    kind = op.params.resizeType
    if (kind, rule) == (_NEAREST, _TENSORFLOW_HALF_PIXELS):  # the floor of x is the nearest to x - 0.5
        return {"mode": "nearest", "nearest_mode": "round_prefer_ceil", _RULE: "half_pixel"}
    method = choose(_FILTERS, kind, "resize type") | {_RULE: choose(_COORDINATE_RULES, rule, "coordinate rule")}
    return method | {"cubic_coeff_a": op.params.cubicCoeffA} if kind == _CUBIC else method


def _to_size(g: Emitter, x: Value, sizes: Value | list[int], method: dict[str, Any]) -> Value:
    """Resizes the axes after the batch and the channels."""
    if method["mode"] != "nearest" or x.shape is None:
        return g.node("Resize", x, None, None, g.join(g.node("Shape", x, end=2), sizes), **method)
    for axis in range(2, x.rank):
        old, new = g.node("Shape", x, start=axis, end=axis + 1), g.node("Gather", sizes, [axis - 2])
        x = g.node("Gather", x, _nearest_pixels(g, old, new, method), axis=axis)
    return x


def _nearest_pixels(g: Emitter, old: Value, new: Value, method: dict[str, Any]) -> Value:
    """MNN multiplies by a rounded step where ONNX divides, which at one size in 25 picks other pixels."""
    rule, rounding, last = method[_RULE], method["nearest_mode"], g.node("Sub", old, 1)
    span, gaps = (last, g.node("Max", g.node("Sub", new, 1), 1)) if rule == "align_corners" else (old, new)
    step = g.node("Div", g.cast(span, FLOAT32), g.cast(gaps, FLOAT32))
    places = g.node("Mul", g.cast(g.count_to(new), FLOAT32), step)
    if rule.endswith("half_pixel"):
        half_step = g.node("Mul", step, 0.5)
        places = g.node("Add", places, half_step if rounding == "round_prefer_ceil" else g.node("Sub", half_step, 0.5))
    if rounding == "round_prefer_floor":
        places = g.node("Add", places, 0.499)
    if rule == "pytorch_half_pixel":  # a lone pixel is the first
        last = g.node("Where", g.node("Greater", new, 1), last, [0])
    return g.node("Min", g.cast(g.node("Max", places, 0), INT64), last)


def _by_factors(g: Emitter, x: Value, factors: Sequence[float], method: dict[str, Any]) -> Value:
    """Factors among the parameters only decide the size. Coordinates follow from that, once it is rounded down."""
    if all(float(factor).is_integer() for factor in factors):
        return g.node("Resize", x, None, np.array([1, 1, *factors], FLOAT32), **method)
    sizes = g.node("Mul", g.cast(g.node("Shape", x, start=2), FLOAT32), np.array(factors, FLOAT32))
    return _to_size(g, x, g.cast(sizes, INT64), method)


def _resized_on_all_axes(g: Emitter, x: Value, target: Value, method: dict[str, Any]) -> Value:
    """ONNX's form: `target` has a size, or if it is of floats a factor, for each axis."""
    if is_float(target.dtype):
        return g.node("Resize", x, None, target, **method)
    if target.fixed_size(0) >= 4:  # MNN cannot resize such a batch, and the model may be given another one
        target = g.join(g.node("Shape", x, end=1), g.node("Slice", target, [1], [END]))
    if method["mode"] != "nearest" or x.shape is None or x.rank < 3:
        return g.node("Resize", x, None, None, target, **method)
    leading = g.join(g.node("Slice", target, [0], [2]), g.node("Shape", x, start=2))
    if leading.array is None or tuple(leading.numbers()) != x.shape:
        x = g.node("Resize", x, None, None, leading, **method)
    return _to_size(g, x, g.node("Slice", target, [2], [END]), method)


def _static_resize(g: Emitter, op: Op) -> Value:
    """A static model has reduced the rule to `source = position * step + offset`, from which it is recovered."""
    params, shape = op.params, op.described().blob.dims.tolist()
    named = ["depth", "height", "width"] if op.name == "Interp3D" else ["height", "width"][: len(shape) - 2]
    steps, offsets = (np.array([getattr(params, axis + field) for axis in named]) for field in ("Scale", "Offset"))
    old, new = np.array([op.x.fixed_size(axis) for axis in range(2, len(shape))]), np.array(shape[2:])
    if offsets.any():
        rule = _TENSORFLOW_HALF_PIXELS if np.allclose(offsets, steps / 2) else _HALF_PIXELS
        rule = rule if steps.all() else _PYTORCH_HALF_PIXELS
    else:
        rule = _ALIGN_CORNERS if np.allclose(steps * (new - 1), (old - 1) * (new > 1)) else _ASYMMETRIC
    if rule == _ALIGN_CORNERS or np.allclose(steps[steps > 0], (old / new)[steps > 0]):
        return _to_size(g, op.x, shape[2:], _method(op, rule))
    return g.node("Resize", op.x, None, np.array([1, 1, *(1 / steps)], FLOAT32), **_method(op, rule))


@translates("GridSample", params="GridSample")
def grid_sample(g: Emitter, op: Op) -> Value:
    mode = choose({0: "linear", 1: "nearest"}, op.params.mode, "sampling mode")
    padding = choose({0: "zeros", 1: "border", 2: "reflection"}, op.params.paddingMode, "padding mode")
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": op.params.alignCorners}
    return g.as_image(op.x, lambda x: g.node("GridSample", x, op.inputs[1], **attributes))
