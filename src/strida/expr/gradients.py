"""Derivatives of expressions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from strida.errors import ModelError
from strida.expr.expression import Expr
from strida.expr.recording import record
from strida.expr.trace import TracedOp
from strida.ir.dtypes import is_float
from strida.ir.graph import GRADIENT, OWN_DOMAIN
from strida.ops.inference import AbstractValue


@overload
def grad(y: Expr, xs: Expr) -> Expr: ...
@overload
def grad(y: Expr, xs: Sequence[Expr]) -> list[Expr]: ...
def grad(y: Expr, xs: Expr | Sequence[Expr]) -> Expr | list[Expr]:
    """The gradient of the sum of `y` with respect to each x, in its type and shape. It is 0 for an unused one."""
    if isinstance(xs, Expr):
        return grad(y, [xs])[0]
    for x in (y, *xs):
        if not isinstance(x, Expr) or not is_float(x.dtype):
            raise ModelError(f"only expressions of floats have gradients, and not {x!r:.200}")
    traced = TracedOp(GRADIENT, [y, *xs], domain=OWN_DOMAIN, opset=1)
    gradients = record(traced, [AbstractValue(x.dtype, x._abstract.shape) for x in xs])
    for gradient, x in zip(gradients, xs, strict=True):
        gradient._layout = x.layout
    return gradients
