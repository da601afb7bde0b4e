"""Asks PyTorch to spell out a call that has no rule in simpler operators. It computes nothing: the tensors are fake."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from strida.formats.torch.aten import AtenGraph, Call, Variable
from strida.formats.torch.fx import aten_graph, traced

_logger = logging.getLogger("strida.torch")


def decomposed(call: Call) -> AtenGraph | None:
    """A graph with an input for each of the call's variables, or None if PyTorch has none."""
    if (function := _decomposition_of(call)) is None:
        return None
    variables = list(call.variables())
    # Dynamo guards whatever a decomposition assumes about its own fakes. Nobody would guard ours.
    is_guarded = bool(variables) and all(x.fake is not None for x in variables)
    maker = _Fakes()

    def spelled_out(*values: Any) -> Any:
        remaining = iter(values)
        args, keywords = call.with_arguments(lambda _: next(remaining))
        results = function(*map(_for_torch, args), **{key: _for_torch(x) for key, x in keywords.items()})
        if results is NotImplemented:
            raise NotImplementedError
        return list(results) if isinstance(results, list | tuple) else [results]

    try:
        module = traced(spelled_out, [x.fake if is_guarded else maker.fake(x) for x in variables])
    except Exception:  # a decomposition may refuse its arguments with any error
        _logger.debug("PyTorch cannot decompose %s", call.target, exc_info=True)
        return None
    if any(size.node.expr.is_Integer for size in maker.sizes.values()):  # it holds for the traced size alone
        return None
    return aten_graph(module, is_guarded)


def _decomposition_of(call: Call) -> Callable[..., Any] | None:
    try:
        op = functools.reduce(getattr, call.target.split("."), torch.ops)
    except AttributeError:
        return None
    if not isinstance(op, torch._ops.OpOverload):
        return None
    function: Callable[..., Any] | None = decomposition_table.get(op)
    return functools.partial(_composite, op) if op._can_decompose() else function


def _composite(op: Any, *args: Any, **keywords: Any) -> Any:
    with torch._C.DisableTorchFunction():  # or the tracer would record this very operator again
        return op.decompose(*args, **keywords)


def _for_torch(x: Any) -> Any:
    return getattr(torch, x.name) if isinstance(x, np.dtype) else x


class _Fakes:
    """With a symbol for each open size."""

    def __init__(self) -> None:
        self.sizes: dict[str, torch.SymInt] = {}

    @functools.cached_property
    def mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def size(self, formula: int | str, value: int) -> int | torch.SymInt:
        if isinstance(formula, int):
            return formula
        if formula not in self.sizes:
            sizes, source = self.mode.shape_env, ConstantSource(f"size{len(self.sizes)}")
            symbol = sizes.create_symbol(max(value, 2), source, DimDynamic.DYNAMIC)
            self.sizes[formula] = sizes.create_symintnode(symbol, hint=max(value, 2), source=source)
        return self.sizes[formula]

    def fake(self, x: Variable) -> Any:
        if x.formula is None:
            with self.mode:
                return torch.empty(list(map(self.size, x.shape, x.traced_shape)), dtype=_for_torch(x.dtype))
        if x.dtype.kind == "i":
            return self.size(int(x.formula) if x.formula.lstrip("-").isdecimal() else x.formula, int(x.traced_number))
        return self.mode.shape_env.create_unbacked_symfloat()
