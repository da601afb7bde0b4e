"""Tensors that are made from sizes and numbers. The keywords give types and devices, which the result also tells."""

from __future__ import annotations

from typing import Any

from strida.formats.torch.emitter import Emitter, Operand, Size, Value, working_type
from strida.formats.torch.rules import NotCovered, translates
from strida.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64


@translates("full")
def full(g: Emitter, sizes: list[Size], fill_value: Operand, **options: Any) -> Value:
    return g.cast(fill_value, g.dtype).expand(sizes)


def _register_filled(name: str, number: int) -> None:
    translates(name, f"{name}_strided", f"{name}_permuted")(lambda g, sizes, *_, **options: full(g, sizes, number))
    translates(f"new_{name}", f"new_{name}_strided")(lambda g, x, sizes, *_, **options: full(g, sizes, number))
    translates(f"{name}_like")(lambda g, x, **options: full(g, x.sizes, number))


for _name, _number in {"empty": 0, "zeros": 0, "ones": 1}.items():
    _register_filled(_name, _number)
translates("new_full")(lambda g, x, sizes, value, **options: full(g, sizes, value))
translates("full_like", "fill", "prims:fill")(lambda g, x, value, **options: full(g, x.sizes, value))
translates("zero")(lambda g, x: full(g, x.sizes, 0))
translates("scalar_tensor", "prims:scalar_tensor")(lambda g, value, **options: g.cast(value, g.dtype))


@translates("arange")
def arange(g: Emitter, *bounds: Operand, **options: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(x, int) or (isinstance(x, Value) and x.dtype.kind == "i") for x in (start, end, step)):
        return g.op("Range", *(g.cast(x, INT64) for x in (start, end, step)))
    if isinstance(count := g.result.shape[0], int):
        return g.arange(count).to(FLOAT64) * step + start
    return g.op("Range", *(g.cast(x, FLOAT64) for x in (start, end, step)))


@translates("prims:iota")
def iota(g: Emitter, length: Size, start: Size, step: Size, **options: Any) -> Value:
    return g.arange(length) * step + start


@translates("linspace.default")
def linspace(g: Emitter, start: Operand, end: Operand, steps: Size, **options: Any) -> Value:
    dtype = FLOAT32 if isinstance(steps, Value) and working_type(g.dtype) == FLOAT32 else FLOAT64
    first, gaps = g.cast(start, dtype), g.op("Max", steps - 1, 1)
    return first + (g.cast(end, dtype) - first) * g.arange(steps) / gaps


@translates("eye")
def eye(g: Emitter, rows: Size, columns: Size | None = None, **options: Any) -> Value:
    return g.arange(rows).unsqueeze(1).equals(g.arange(rows if columns is None else columns))


def _random(op: str, g: Emitter, sizes: list[Size], generator: object = None, **options: Any) -> Value:
    """The numbers come from Strida's generator, not from PyTorch's."""
    if generator is not None:
        raise NotCovered("with a generator")
    return g.op(op, g.constant(0, FLOAT32).expand(sizes))


translates("rand")(lambda g, sizes, **options: _random("RandomUniformLike", g, sizes, **options))
translates("randn")(lambda g, sizes, **options: _random("RandomNormalLike", g, sizes, **options))
translates("rand_like")(lambda g, x, **options: _random("RandomUniformLike", g, x.sizes, **options))
translates("randn_like")(lambda g, x, **options: _random("RandomNormalLike", g, x.sizes, **options))


@translates("uniform")
def uniform(g: Emitter, x: Value, low: float = 0, high: float = 1, **options: Any) -> Value:
    return _random("RandomUniformLike", g, x.sizes, **options) * (high - low) + low


@translates("normal.default", "normal_functional")
def normal(g: Emitter, x: Value, mean: float = 0, std: float = 1, **options: Any) -> Value:
    return _random("RandomNormalLike", g, x.sizes, **options) * std + mean


@translates("dropout", "native_dropout")
def dropout(g: Emitter, x: Value, chance: float, train: bool | None) -> list[Value]:
    if not train or not chance:
        return [x, g.constant(True, BOOL).expand(x.sizes)] if len(g.results) > 1 else [x]
    kept = _random("RandomUniformLike", g, x.sizes) > chance
    return [g.where(kept, x.widened() / (1 - chance), 0), kept]


@translates("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def other_dropout(g: Emitter, x: Value, chance: float, train: bool) -> Value:
    if train and chance:
        raise NotCovered("in training mode; call eval() on the module")
    return x
