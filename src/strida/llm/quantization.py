"""Quantises a model's matrices to GGUF's block formats, with the scales that leave the least squared error."""

from __future__ import annotations

from functools import cache
from typing import Literal

import numpy as np

from strida import expr as E
from strida.api import build
from strida.errors import InputError, ModelError
from strida.ir.dtypes import Array
from strida.llm.architecture import Weight, Weights
from strida.runtime.model import Model

_BLOCK = 32  # values, which share a float16 scale
_SCALE_BITS = 16
_MOST_BITS = 5  # for each weight of an "int4" model
_BLOCKS_AT_ONCE = 1 << 15  # so that little is ever held as float32
_CANDIDATES = 16
# By the bits of a code: the least and the greatest number of steps that a block's largest value may be from zero.
_STEPS = {4: (6.9, 9.0), 5: (14.6, 16.9), 8: (120.0, 127.4)}
# Where the bits that are left go, in turn. On SmolLM2, "down" gained far more from them than "output" from 8 bits.
_PRIORITIES = (("output", 5), ("value", 5), ("key", 5), ("down", 5), ("output", 8))
# They are small, or never multiplied, and a router's errors change which experts run.
_LEFT_ALONE = ("positions", "router")


def quantized(weights: Weights, kind: Literal["int8", "int4"]) -> Weights:
    """Matrices that are in blocks already stay as they are, as do those whose rows are not whole blocks."""
    if kind not in ("int8", "int4"):
        raise InputError(f'weights must be "int8", "int4" or None, not {kind!r}')
    names = [
        name
        for name, (data, format) in weights.items()
        if not format and data.ndim == 2 and not data.shape[1] % _BLOCK and not name.endswith(_LEFT_ALONE)
    ]
    widths = dict.fromkeys(names, 8) if kind == "int8" else _mixed_widths(weights, names)
    return {**weights, **{name: _quantized(weights[name].data, bits, name) for name, bits in widths.items()}}


def _mixed_widths(weights: Weights, names: list[str]) -> dict[str, int]:
    """Four bits, and more for the matrices that matter most for their size, as far as the bits that are left go."""
    widths, overhead = dict.fromkeys(names, 4), _SCALE_BITS / _BLOCK
    floats = {name: weight.data for name, weight in weights.items() if not weight.format}
    spare = sum(
        data.size * (_MOST_BITS - (4 + overhead if name in widths else 8 * data.itemsize))
        for name, data in floats.items()
    )
    for role, bits in _PRIORITIES:
        role = "embedding" if role == "output" and role not in weights else role
        for name in names:
            cost = floats[name].size * (bits - widths[name])
            if name.rpartition(".")[2] == role and cost <= spare:
                widths[name], spare = bits, spare - cost
    return widths


def _quantized(matrix: Array, bits: int, name: str) -> Weight:
    rows, width = matrix.shape
    blocks = np.empty((rows, width // _BLOCK * (_SCALE_BITS + _BLOCK * bits) // 8), np.uint8)
    step = max(_BLOCKS_AT_ONCE * _BLOCK // width, 1)
    for first in range(0, rows, step):
        scales, codes = _search(bits)(matrix[first : first + step].astype(np.float32, order="C").reshape(-1, _BLOCK))
        if not np.isfinite(scales).all():
            raise ModelError(f'the weight "{name}" has values that are not finite, or too large to be quantised')
        packed = np.concatenate([scales.view(np.uint8), *_packed(codes, bits)], axis=1)
        blocks[first : first + step] = packed.reshape(-1, blocks.shape[1])
    return Weight(blocks, f"gguf:q{bits}_0")


def _packed(codes: Array, bits: int) -> list[Array]:
    if bits == 8:
        return [codes.view(np.uint8)]
    codes = codes.view(np.uint8) + np.uint8(1 << bits - 1)
    nibbles = codes[:, : _BLOCK // 2] & 15 | codes[:, _BLOCK // 2 :] << 4
    return [nibbles] if bits == 4 else [np.packbits(codes >> 4, axis=1, bitorder="little"), nibbles]


@cache
def _search(bits: int) -> Model:
    """Each candidate step rounds a block in its own way. Least squares gives that rounding's scale and its error."""
    high = 2 ** (bits - 1) - 1
    low = -high if bits == 8 else -high - 1  # integer products negate codes, which -128 would not survive
    x = E.input("x", ("blocks", _BLOCK))
    most, least = E.max(x, 1, keepdims=True), E.min(x, 1, keepdims=True)
    peak = E.where(most > -least, most, least)  # it goes to the negative side, which has one more code

    def over(dividend: E.Expr | Array, divisor: E.Expr) -> E.Expr:
        return E.where(E.abs(divisor) < 1e-30, 0, dividend / divisor)

    inverses = over(-np.linspace(*_STEPS[bits], _CANDIDATES, dtype=np.float32), peak)
    column = x[:, :, None]
    trials = E.clip(E.round(column * inverses[:, None, :]), low, high)
    fitted = over(E.sum(trials * column, 1), E.sum(trials * trials, 1))
    errors = E.sum((trials * fitted[:, None, :] - column) ** 2, 1)
    scales = E.take_along_axis(fitted, E.argmin(errors, 1, keepdims=True), 1).astype(np.float16)
    codes = E.clip(E.round(over(x, scales.astype(np.float32))), low, high)
    return build({"scales": scales, "codes": codes.astype(np.int8)}, device="cpu")
