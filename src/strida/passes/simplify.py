"""Common subexpressions, arithmetic identities, and the activations that exporters spell out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from strida import tuning
from strida.ir.dtypes import INT32, is_float
from strida.ir.primitives import Conv, MatMul, Raster, Sort, Suppress, in_order
from strida.ir.regions import Region, compose
from strida.ir.tensor import COMPARISONS, FLOAT_FUNCTIONS, Buffer, Constant, Map, Tensor, apply, attributes
from strida.passes.rewrite import count_uses, made_by, rewrite, scalar_of

_STEPS = COMPARISONS | {"floor", "ceil", "round", "trunc", "rem", "cast", "bitcast"}
_INEXACT = FLOAT_FUNCTIONS - _STEPS - {"sqrt"}  # no two engines agree on their last bit


def share_duplicates(results: Sequence[Tensor]) -> list[Tensor]:
    seen: dict[Any, Buffer] = {}

    def rule(buffer: Buffer) -> Tensor | None:
        if isinstance(buffer, Map) and buffer.op == "watch":  # all gradients have been taken
            return buffer.operands[0]
        if isinstance(buffer, Constant) and buffer.array.nbytes <= tuning.SHARED_CONSTANT_BYTES:
            key: Any = buffer.dtype, buffer.shape, buffer.array.tobytes()
        elif buffer.pure and buffer.operands:
            key = attributes(buffer), buffer.operands, buffer.constant or buffer.scope, buffer.is_recomputed
        else:
            return None
        first = seen.setdefault(key, buffer)
        return None if first is buffer else first.tensor

    return rewrite(results, rule)


def simplify(results: Sequence[Tensor]) -> list[Tensor]:
    uses, exact = count_uses(results), _needed_exactly(results)

    def rule(buffer: Buffer) -> Tensor | None:
        if buffer.constant:
            return None
        if isinstance(buffer, Raster):
            _flatten_raster(buffer, uses)
        if not isinstance(buffer, Map) or len(buffer.operands) != 2:
            return None
        if buffer.op in ("add", "mul") and buffer.operands[0].buffer.constant:
            buffer.operands = buffer.operands[::-1]  # later rules look for a constant on the right only
        if buffer.op == "le" and scalar_of(buffer.operands[0]) == 0 and (inside := made_by(buffer.operands[1], "abs")):
            # NVIDIA's assembler takes 0 <= |x| for true, even of NaN.
            return inside[0].eq(inside[0]) if is_float(inside[0].dtype) else None
        x, number = buffer.operands[0], scalar_of(buffer.operands[1])
        if (buffer.op, number) in (("sub", 0), ("mul", 1), ("div", 1)):
            return x
        if not is_float(buffer.dtype):  # for floats, adding 0.0 is how a model gets rid of -0.0
            return x if (buffer.op, number) == ("add", 0) else merged_offsets(buffer)
        if buffer.op == "div" and number and 1e-30 < abs(number) < 1e30:
            return x * (1 / number) if buffer not in exact or math.frexp(number)[0] == 0.5 else None
        return _gelu(buffer.tensor) if buffer.op == "mul" else None

    return rewrite(results, rule, uses)


def merged_offsets(op: Map) -> Tensor | None:
    """`x - a + b` on integers in one step, as for a zero point's correction and a bias. Likewise `x - a - b`."""
    if op.op not in ("add", "sub") or op.dtype != INT32 or not (inner := made_by(op.operands[0], "sub")):
        return None
    first, second = inner[1].unbroadcast(), op.operands[1].unbroadcast()
    if not (first.is_constant and second.is_constant and first.shape == second.shape):
        return None
    return inner[0] - (first - second if op.op == "add" else first + second)


def _needed_exactly(results: Sequence[Tensor]) -> set[Buffer]:
    """The buffers whose last bit may show: in a step such as rounding, in a result, or in a loop's next trip."""
    stepped: set[Buffer] = set()
    kept = {x.buffer for x in results}
    for buffer in reversed(in_order(kept)):
        op = buffer.op if isinstance(buffer, Map) else None
        if op in _INEXACT:
            continue
        if op in _STEPS or buffer in stepped or isinstance(buffer, Sort | Suppress):
            stepped.update(x.buffer for x in buffer.operands)
        elif (buffer in kept or not buffer.pure) and not isinstance(buffer, MatMul | Conv):  # which sum in any order
            kept.update(x.buffer for x in buffer.operands)
    return stepped | kept


def _factors(x: Tensor, depth: int = 3) -> tuple[list[Tensor], float]:
    """`x` as a product of tensors and one number."""
    if (number := scalar_of(x)) is not None:
        return [], number
    if depth and (parts := made_by(x, "mul")):
        (left, a), (right, b) = (_factors(part, depth - 1) for part in parts)
        return left + right, a * b
    if depth and (parts := made_by(x, "div")) and (number := scalar_of(parts[1])):
        tensors, scale = _factors(parts[0], depth - 1)
        return tensors, scale / number
    return [x], 1.0


def _gelu(product: Tensor) -> Tensor | None:
    """Finds `x * (1 + erf(x / sqrt(2))) / 2`, and the same with tanh, in any order of the factors."""
    tensors, scale = _factors(product)
    if len(tensors) != 2 or scale != 0.5:
        return None
    for x, gate in (tensors, tensors[::-1]):
        if not (terms := made_by(gate, "add")) or scalar_of(terms[1]) != 1:
            continue
        if inside := made_by(terms[0], "tanh"):
            return x * apply("sigmoid", inside[0] * 2)
        if inside := made_by(terms[0], "erf"):
            argument, slope = _factors(inside[0], 1)
            if argument == [x] and math.isclose(slope, math.sqrt(0.5), rel_tol=1e-6):
                return apply("gelu", x)
    return None


def _flatten_raster(raster: Raster, uses: Counter[Buffer]) -> None:
    """Lets the parts of a raster inside another, such as a padded concat, go straight to their final place."""
    parts: list[tuple[Tensor, Region]] = []
    for source, target in zip(raster.operands, raster.targets, strict=True):
        inner, moved = source.buffer, []
        nested = isinstance(inner, Raster) and uses[inner] == 1 and inner.scope is raster.scope and not inner.constant
        few = len(inner.operands) <= tuning.MOST_MOVED_PARTS
        if nested and few and isinstance(inner, Raster) and (back := source.region.inverse(inner.size)):
            place = compose(back, target)
            for part, region in zip(inner.operands, inner.targets, strict=True):
                final = place and compose(region, place)
                moved.append((part, final and final.reshaped(part.shape)))
        whole = [(part, region) for part, region in moved if region]
        parts += whole if moved and len(whole) == len(moved) else [(source, target)]
    raster.operands, raster.targets = tuple(part for part, _ in parts), tuple(region for _, region in parts)
