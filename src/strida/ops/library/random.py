"""Random numbers, as a hash of each element's position. No generator keeps state, so threads need not agree."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strida.errors import ModelError
from strida.ir import build, flow, guards
from strida.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from strida.ir.graph import Node
from strida.ir.sizes import Size, product
from strida.ir.tensor import Tensor, apply, as_tensor, constant
from strida.ops.context import current
from strida.ops.library.casting import element_type
from strida.ops.library.shapes import known_shape
from strida.ops.registry import operator

_UINT64: DType = np.dtype(np.uint64)


def _hash(key: Tensor, position: Tensor) -> Tensor:
    """The output at `position` of the SplitMix64 generator that starts from `key`."""
    bits = key + (position.cast(_UINT64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def uniform(shape: Sequence[Size], node: Node, dtype: DType = FLOAT32) -> Tensor:
    """Values in [0, 1), in float64 if `dtype` is, else in float32. They differ between the trips of a loop.

    A node with a `seed` attribute gives the same values in every run. Register the operator with `random=True`.
    """
    if "seed" in node.attributes:
        key, stream = constant(np.float64(node.attributes["seed"]).view(_UINT64)), 0
    else:
        context = current()
        context.draws += 1
        key, stream = context.seed().cast(_UINT64), context.draws
    path: list[Size] = [stream, *flow.enclosing_counters()]
    for position in path:
        key = _hash(key, as_tensor(position, INT64))
    bits = _hash(key, build.arange(product(shape)).reshape(shape))
    real, digits = (FLOAT64, 53) if dtype == FLOAT64 else (FLOAT32, 24)
    return (bits >> (64 - digits)).cast(INT64).cast(real) * 2.0**-digits


def _chosen_type(code: int | None, default: DType) -> DType:
    return default if code is None else element_type(code)


def _shape_and_type(like: Tensor | None, shape: Sequence[int], code: int | None) -> tuple[Sequence[Size], DType]:
    dtype = _chosen_type(code, FLOAT32 if like is None else like.dtype)
    if not is_float(dtype):
        raise ModelError(f"the result must have a floating-point type, not {dtype}")
    return known_shape(shape) if like is None else like.shape, dtype


@operator("RandomUniform", "RandomUniformLike", random=True, ignored=["seed"])
def random_uniform(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    node: Node,
) -> Tensor:
    sizes, result = _shape_and_type(like, shape, dtype)
    return (uniform(sizes, node, result) * (high - low) + low).cast(result)


@operator("RandomNormal", "RandomNormalLike", random=True, ignored=["seed"])
def random_normal(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    node: Node,
) -> Tensor:
    """By the Box-Muller transform."""
    sizes, result = _shape_and_type(like, shape, dtype)
    pairs = uniform((2, *sizes), node, result)
    radius = apply("sqrt", apply("log", 1 - pairs.select(0, 0)) * -2)
    return (radius * apply("cos", pairs.select(0, 1) * math.tau) * scale + mean).cast(result)


@operator("Bernoulli", random=True, ignored=["seed"])
def bernoulli(chance: Tensor, *, dtype: int | None = None, node: Node) -> Tensor:
    return (uniform(chance.shape, node, chance.dtype) < chance.widen()).cast(_chosen_type(dtype, chance.dtype))


@operator("Multinomial", random=True, ignored=["seed"])
def multinomial(logits: Tensor, *, dtype: int | None = None, sample_size: int = 1, node: Node) -> Tensor:
    if logits.rank != 2 or guards.equal(logits.shape[1], 0) or sample_size < 0:
        raise ModelError(f"cannot draw {sample_size} classes from {list(logits.shape)}; expected [batch, classes]")
    (batch, classes), logits = logits.shape, logits.widen()
    borders = build.scan("add", apply("exp", logits - build.reduce("max", logits, [1])), 1)
    points = uniform((batch, sample_size), node, logits.dtype) * borders.slice(1, classes - 1, 1)
    passed = borders.slice(1, 0, classes - 1).unsqueeze(1) <= points.unsqueeze(2)
    return build.reduce("add", passed.cast(INT32), [2], keep=False).cast(_chosen_type(dtype, INT32))
