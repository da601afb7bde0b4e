"""The derivatives of elementwise operations, reductions, scans and updates. Where there is a choice, PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from strida.ir import build
from strida.ir.dtypes import INT64
from strida.ir.primitives import Reduce, Scan, Update
from strida.ir.tensor import Tensor, apply
from strida.ops.library.training.views import Part, gathered


def _gelu_slope(x: Tensor) -> Tensor:
    return apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5 + x * apply("exp", x * x * -0.5) * math.sqrt(0.5 / math.pi)


def _passed_if(kept: Tensor, g: Tensor) -> Tensor:
    return build.where(kept, g, 0)


# From the result's gradient g, the result y and the operands: a rule for each operand. None stands for zero. A rule
# that can use y does, as the next layer needs that anyway, and then x is never stored.
MAP_RULES: dict[str, tuple[Callable[..., Tensor] | None, ...]] = {
    **dict.fromkeys(("copy", "watch", "cast"), (lambda g, y, x: g,)),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), (None,)),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: build.where(x > 0, g, _passed_if(x < 0, -g)),),
    "sqrt": (lambda g, y, x: g * (0.5 / y),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "erf": (lambda g, y, x: g * (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
    "gelu": (lambda g, y, x: g * _gelu_slope(x),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: g * -apply("sin", x),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    "asin": (lambda g, y, x: g / apply("sqrt", 1 - x * x),),
    "acos": (lambda g, y, x: g / -apply("sqrt", 1 - x * x),),
    "atan": (lambda g, y, x: g / (x * x + 1),),
    "sinh": (lambda g, y, x: g * apply("cosh", x),),
    "cosh": (lambda g, y, x: g * apply("sinh", x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g / apply("sqrt", x * x + 1),),
    "acosh": (lambda g, y, x: g / apply("sqrt", x * x - 1),),
    "atanh": (lambda g, y, x: g / (1 - x * x),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: g * y * (-1 / b)),
    "rem": (lambda g, y, a, b: g, lambda g, y, a, b: g * -apply("trunc", a / b)),
    "pow": (
        lambda g, y, a, b: _passed_if(b.ne(0), g * b * apply("pow", a, b - 1)),
        lambda g, y, a, b: _passed_if(a.ne(0) | (b < 0), g * y * apply("log", a)),
    ),
    "where": (None, lambda g, y, c, a, b: _passed_if(c, g), lambda g, y, c, a, b: build.where(c, 0, g)),
    "dequantize": (None, lambda g, y, q, scale, zero: g * build.dequantize(q, build.full((), 1, g.dtype), zero), None),
}


def of_extreme(g: Tensor, y: Tensor, own: Tensor, other: Tensor, is_shared: bool) -> Tensor:
    """For one operand of max or min. Two that both need a gradient share a tie, and a fixed bound takes it all."""
    return _passed_if(y.eq(own), build.where(own.eq(other), g * 0.5, g)) if is_shared else _passed_if(y.ne(other), g)


def of_reduce(op: Reduce, g: Tensor) -> Iterator[Part]:
    (x,) = op.operands
    axes, y = range(len(op.shape), x.rank), op.tensor
    for _ in axes:
        g, y = g.unsqueeze(-1), y.unsqueeze(-1)
    if op.op == "mul":
        others = build.reduce("mul", build.where(x.eq(0), 1, x), axes)
        g = _product_rule(g, x, others, build.reduce("add", x.eq(0).cast(x.dtype), axes))
    elif op.op != "add":
        winners = x.eq(y).cast(x.dtype)
        g = g / build.reduce("add", winners, axes) * winners
    yield Part(x, g.broadcast(x.shape))


def _product_rule(g: Tensor, x: Tensor, product_of_nonzeros: Tensor, zeros: Tensor) -> Tensor:
    """The product of all factors but x, which a quotient gives only where x is not 0."""
    return _passed_if(zeros.eq(x.eq(0).cast(x.dtype)), g * product_of_nonzeros / build.where(x.eq(0), 1, x))


def of_scan(op: Scan, g: Tensor) -> Iterator[Part]:
    def from_the_end(terms: Tensor) -> Tensor:
        return build.scan("add", terms.flip(-1), -1).flip(-1)

    (x,) = op.operands
    if op.op == "add":
        yield Part(x, from_the_end(g))
        return
    zeros = build.scan("add", x.eq(0).cast(x.dtype), -1)
    is_first_zero = x.eq(0) & zeros.eq(1)
    at_first_zero = from_the_end(g * build.scan("mul", build.where(is_first_zero, 1, x), -1))
    yield Part(x, build.where(zeros.eq(0), from_the_end(g * op.tensor) / x, _passed_if(is_first_zero, at_first_zero)))


def of_update(op: Update, g: Tensor) -> Iterator[Part]:
    base, offsets, updates = op.operands

    def scattered(start: Tensor, values: Tensor, **changes: object) -> Tensor:
        return replace(op, dtype=start.dtype, operands=(start, offsets, values), **changes).tensor  # type: ignore[arg-type]

    def at_targets(x: Tensor) -> Tensor:
        return gathered(x, op.target, offsets)

    if op.op == "add":
        of_base, of_updates = g, at_targets(g)
    elif op.op is None:
        of_base, of_updates = scattered(g, build.full(updates.shape, 0, g.dtype)), at_targets(g)
        if not op.distinct:  # the last of those that collide is the one that counts
            numbers = build.arange(updates.size).reshape(updates.shape)
            last = scattered(build.full(op.shape, -1, INT64).cast("i4"), numbers.cast("i4"), op="max")
            of_updates = _passed_if(at_targets(last).eq(numbers.cast("i4")), of_updates)
    elif op.op == "mul":
        others = scattered(*(build.where(x.eq(0), 1, x) for x in (base, updates)))
        zeros = scattered(base.eq(0).cast(g.dtype), updates.eq(0).cast(g.dtype), op="add")
        of_base = _product_rule(g, base, others, zeros)
        of_updates = _product_rule(at_targets(g), updates, at_targets(others), at_targets(zeros))
    else:
        stays, wins = base.eq(op.tensor).cast(g.dtype), updates.eq(at_targets(op.tensor)).cast(g.dtype)
        share = g / scattered(stays, wins, op="add")
        of_base, of_updates = share * stays, at_targets(share) * wins
    yield from (Part(base, of_base), Part(updates, of_updates))
