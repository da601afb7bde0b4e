"""Calls of Python functions during a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from strida.errors import ModelError
from strida.expr.dimensions import OpenSize
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import as_expr
from strida.expr.recording import as_dtype, record
from strida.expr.trace import TracedOp
from strida.ir.dtypes import STRING
from strida.ir.graph import CALL_PYTHON, OWN_DOMAIN
from strida.ir.sizes import Size
from strida.ops.inference import AbstractValue, open_size


def call_python(function: Callable[..., Any], /, *inputs: Operand, like: Any) -> Any:
    """What `function` returns in each run, when it is called on the inputs as read-only NumPy arrays.

    `like` gives the result's type and shape: an expression that has them, or `(shape, dtype)`, in which None is a
    size that the function decides. A list of these declares several results, and makes this give a tuple.
    """
    if not callable(function):
        raise ModelError(f"call_python takes a function first, not {function!r}")
    abstracts = [_declared(each) for each in (like if isinstance(like, list) and like else [like])]
    attributes = {"function": function, "results": [x.info("") for x in abstracts]}
    traced = TracedOp(CALL_PYTHON, list(map(as_expr, inputs)), attributes, domain=OWN_DOMAIN, opset=1)
    results = record(traced, abstracts)
    return tuple(results) if isinstance(like, list) else results[0]


def _declared(like: Any) -> AbstractValue:
    if isinstance(like, Expr):
        return AbstractValue(like.dtype, like._abstract.shape)
    if not (isinstance(like, tuple) and len(like) == 2 and isinstance(like[0], tuple | list)):
        raise ModelError(f"like is an expression, a pair (shape, dtype) or a list of these, not {like!r}")
    shape, dtype = like
    return AbstractValue(STRING if dtype is str or dtype is STRING else as_dtype(dtype), tuple(map(_size, shape)))


def _size(size: Any) -> Size:
    if size is None:
        return open_size()
    if not isinstance(size, OpenSize) and not (isinstance(size, int) and size >= 0):
        raise ModelError(f"a size of a result is a count, an entry of a .shape or None, not {size!r}")
    return size._size if isinstance(size, OpenSize) else size
