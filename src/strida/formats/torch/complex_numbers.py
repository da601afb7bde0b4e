"""Operators on complex numbers, and Fourier transforms. A complex tensor is held with a last axis of its two parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from strida.formats.torch.aten import Call
from strida.formats.torch.emitter import Emitter, Size, Value, as_real
from strida.formats.torch.operators.elementwise import atan2
from strida.formats.torch.rules import RULES, VIEWS, NotCovered, Rule

# They treat the two parts alike, and take no other tensors than indices.
_PART_BY_PART = VIEWS - {"aten.to", "aten.type_as", "aten.as_strided"} | {
    f"aten.{name}"
    for name in (
        "clone",
        "cat",
        "stack",
        "index",
        "index_select",
        "gather",
        "flip",
        "roll",
        "repeat",
        "neg",
        "sum",
        "mean",
    )
}
REINTERPRETING = {"aten.real", "aten.imag", "aten.view_as_real", "aten.view_as_complex"}
_SHAPE_ONLY = {"aten.sym_size", "aten.sym_numel", "aten._assert_tensor_metadata"}

_RULES: dict[str, Rule] = {}


def is_complex(call: Call) -> bool:
    return call.op == "aten.stft" or any(x and x.dtype.kind == "c" for x in (*call.variables(), *call.results))


def rule_for(call: Call) -> Rule | None:
    if call.op in _RULES or call.op in _SHAPE_ONLY:
        return _RULES.get(call.op) or RULES.get(call.target) or RULES.get(call.op)
    return _part_by_part(RULES[call.op]) if call.op in _PART_BY_PART else None


def _translates(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({f"aten.{name}": rule for name in names})
        return rule

    return register


def _part(x: Any, number: int) -> Any:
    if isinstance(x, list):
        return [_part(item, number) for item in x]
    if not isinstance(x, Value) or x.dtype.kind != "c":
        return x
    variable = x.variable and replace(x.variable, dtype=as_real(x.dtype))
    return replace(x.g.op("Gather", x, number, axis=-1), dtype=as_real(x.dtype), variable=variable)


def _parts(g: Emitter, x: Value | complex) -> tuple[Value, Value]:
    dtype = as_real(g.dtype)
    if not isinstance(x, Value):
        return g.cast(x.real, dtype), g.cast(x.imag, dtype)
    if x.dtype.kind == "c":
        return _part(x, 0).to(dtype), _part(x, 1).to(dtype)
    return x.to(dtype), g.constant(0, dtype).expand(x.sizes)


def _joined(g: Emitter, real: Value, imaginary: Value) -> Value:
    return replace(g.op("Concat", real.unsqueeze(-1), imaginary.unsqueeze(-1), axis=-1), dtype=g.dtype)


def _part_by_part(rule: Rule) -> Rule:
    def apply(g: Emitter, *args: Any, **keywords: Any) -> list[Value]:
        results = g.results
        g.results = tuple(x and replace(x, dtype=as_real(x.dtype)) for x in results)
        made = [rule(g, *_part(list(args), number), **keywords) for number in (0, 1)]
        g.results = results
        return [_joined(g, *pair) for pair in zip(*(x if isinstance(x, list) else [x] for x in made), strict=True)]

    return apply


_translates("view_as_real", "view_as_complex")(lambda g, x: replace(x, dtype=g.dtype))
_translates("real")(lambda g, x: _part(x, 0))
_translates("imag")(lambda g, x: _part(x, 1))
_translates("complex")(lambda g, a, b: _joined(g, a.expand(b.sizes), b.expand(a.sizes)))
_translates("polar")(lambda g, size, angle: _joined(g, size * g.op("Cos", angle), size * g.op("Sin", angle)))
_translates("angle")(lambda g, x: atan2(g, _part(x, 1), _part(x, 0)))
_translates("conj", "_conj", "conj_physical")(lambda g, x: _joined(g, _part(x, 0), -_part(x, 1)))
_translates("abs")(lambda g, x: g.op("ReduceL2", replace(x, dtype=g.dtype), [-1], keepdims=0))


@_translates("to", "_to_copy", "type_as")
def convert(g: Emitter, x: Value, *args: Any, **keywords: Any) -> Value:
    return _joined(g, *_parts(g, x)) if g.dtype.kind == "c" else _parts(g, x)[0]


@_translates("add")
def add(g: Emitter, x: Value, y: Value | complex, alpha: float = 1) -> Value:
    (a, b), (c, d) = _parts(g, x), _parts(g, y)
    return _joined(g, a + c * alpha, b + d * alpha)


_translates("sub")(lambda g, x, y, alpha=1: add(g, x, y, -alpha))


@_translates("mul")
def multiply(g: Emitter, x: Value, y: Value | complex) -> Value:
    (a, b), (c, d) = _parts(g, x), _parts(g, y)
    return _joined(g, a * c - b * d, a * d + b * c)


@_translates("div")
def divide(g: Emitter, x: Value, y: Value | complex) -> Value:
    (a, b), (c, d) = _parts(g, x), _parts(g, y)
    return _joined(g, (a * c + b * d) / (c * c + d * d), (b * c - a * d) / (c * c + d * d))


@_translates("exp")
def exponential(g: Emitter, x: Value) -> Value:
    size, angle = g.op("Exp", _part(x, 0)), _part(x, 1)
    return _joined(g, size * g.op("Cos", angle), size * g.op("Sin", angle))


def _pairs(x: Value) -> Value:
    """As ONNX's transforms take a signal."""
    return replace(x, dtype=as_real(x.dtype)) if x.dtype.kind == "c" else x.to(as_real(x.g.dtype)).unsqueeze(-1)


def _mirrored(half: Value, axis: int, length: Size) -> Value:
    """The whole spectrum of a real signal."""
    g, places = half.g, half.g.arange(length)
    is_mirrored = (places > length // 2).unsqueeze(*range(1, -axis))
    whole = g.op("Gather", half, g.op("Min", places, length - places), axis=axis)
    return g.where(is_mirrored, whole * g.constant([1, -1]), whole)


def _transform(inverse: bool, real: bool, default_dims: list[int] | None) -> Rule:
    def rule(g: Emitter, x: Value, lengths: Any = None, dims: Any = default_dims, norm: str | None = None) -> Value:
        lengths = lengths if lengths is None or isinstance(lengths, list) else [lengths]
        dims = [dims] if isinstance(dims, int) else dims or range(-len(lengths or x.shape), 0)
        steps = list(zip(map(x.axis, dims), lengths or [None] * len(dims), strict=True))
        y = _pairs(x).unsqueeze(0)
        for axis, asked in steps if inverse else steps[::-1]:
            is_halved, axis_in_y = real and axis == steps[-1][0], axis - x.rank - 1
            length = asked or ((x.size(axis) - 1) * 2 if is_halved and inverse else x.size(axis))
            if is_halved and inverse:
                y = _mirrored(g.op("Pad", y, [0, length // 2 + 1 - x.size(axis)], None, [axis_in_y]), axis_in_y, length)
            y = g.op("DFT", y, length, axis_in_y, inverse=int(inverse), onesided=int(is_halved and not inverse))
            if power := {"ortho": 0.5, "forward": 1}.get(norm or "", 0):
                y = y * g.op("Pow", g.cast(length, y.dtype), g.cast(power if inverse else -power, y.dtype))
        y = y.squeeze(0)
        return g.op("Gather", y, 0, axis=-1) if real and inverse else replace(y, dtype=g.dtype)

    return rule


for _suffix, _dims in {"": [-1], "2": [-2, -1], "n": None}.items():
    for _prefix in ("", "i", "r", "ir"):
        _translates(f"fft_{_prefix}fft{_suffix}")(_transform("i" in _prefix, "r" in _prefix, _dims))


def _window(g: Emitter, window: Value | None, width: int, size: int) -> Value:
    """It lies in the middle of the frame."""
    weights = g.constant([1] * width, as_real(g.dtype)) if window is None else window.to(as_real(g.dtype))
    return g.op("Pad", weights, [(size - width) // 2, size - width - (size - width) // 2])


@_translates("stft")
def short_time_transform(
    g: Emitter, x: Value, size: int, hop: int | None = None, width: int | None = None, window: Any = None, *rest: Any
) -> Value:
    """`torch.stft` has padded the signal already."""
    normalized, onesided, *_ = (*rest, None, None)
    if x.dtype.kind == "c" or any(isinstance(option, str) for option in rest):
        raise NotCovered("of a complex signal, or with its own padding")
    batch, weights = [0] * (2 - x.rank), _window(g, window, width or size, size)
    y = g.op("STFT", _pairs(x).unsqueeze(*batch), hop or size // 4, weights, size, onesided=int(onesided is not False))
    return replace((y.permute([0, 2, 1, 3]) / (math.sqrt(size) if normalized else 1)).squeeze(*batch), dtype=g.dtype)


@_translates("istft")
def inverse_short_time_transform(
    g: Emitter,
    x: Value,
    size: int,
    hop: int | None = None,
    width: int | None = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Value:
    if return_complex or x.shape[-2] != size // 2 + 1:
        raise NotCovered("of a two-sided spectrum")
    batch, hop, count = [0] * (3 - x.rank), hop or size // 4, x.size(-1)
    spectra = _mirrored(_pairs(x).unsqueeze(*batch), -3, size)
    frames = g.op("Gather", g.op("DFT", spectra, size, 1, inverse=1), 0, axis=-1)
    weights, total = _window(g, window, width or size, size).reshape([1, size, 1]), (count - 1) * hop + size

    def overlapped(y: Value) -> Value:
        return g.op("Col2Im", y, [1, total], [1, size], strides=[1, hop]).squeeze(1, 2)

    signal = overlapped(frames * weights) / overlapped((weights * weights).expand([1, size, count]))
    start = size // 2 if center else 0
    end = total - start if length is None else length + start
    return (g.op("Pad", signal, [0, -start, 0, end - total]) * (math.sqrt(size) if normalized else 1)).squeeze(*batch)
