"""Turns writes into new values. PyTorch changes tensors in place, also through views; the model graph never does."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from strida.formats.torch.aten import Call, Variable
from strida.formats.torch.emitter import Value
from strida.formats.torch.operators.scattering import select_scatter, slice_scatter
from strida.formats.torch.rules import VIEWS

_RESHAPES = {"aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel"}  # they copy where they must
_CONVERSIONS = {"aten.to", "aten.type_as", "aten.contiguous"}  # they return their argument where they can
_SAME_ORDER = _RESHAPES | _CONVERSIONS | {
    "aten.view", "aten.view_as", "aten.unflatten", "aten.squeeze", "aten.unsqueeze", "aten.alias", "aten.detach",
}  # fmt: skip


class Cell:
    """What a variable holds at this point of the graph."""

    is_reinterpreted = False  # it shares memory with a tensor of another type, which no write would reach

    def __init__(self, value: Any) -> None:
        self.value, self.version, self.base = value, 0, self

    def read(self) -> Any:
        return self.value

    def write(self, value: Value) -> None:
        self.value, self.version = replace(value, variable=self.value.variable), self.version + 1


class View(Cell):
    """It is taken from its parent again once anything has written to their base."""

    def __init__(self, value: Value, parent: Cell, call: Call, args: list[Any], take: Callable[[Value], Value]) -> None:
        self.value, self.version, self.base = value, parent.base.version, parent.base
        self.parent, self.call, self.args, self.take = parent, call, args, take

    def read(self) -> Any:
        if self.version != self.base.version:
            self.value, self.version = self.take(self.parent.read()), self.base.version
        return self.value

    def write(self, value: Value) -> None:
        self.value = replace(value, variable=self.value.variable)
        self.parent.write(self._written_into(self.parent.read(), self.value))
        self.version = self.base.version

    def _written_into(self, whole: Value, part: Value) -> Value:
        g, op = whole.g, self.call.op
        if op in _SAME_ORDER:
            return part.reshape(whole.sizes)
        if op in ("aten.slice", "aten.select"):
            scatter: Callable[..., Value] = slice_scatter if op == "aten.slice" else select_scatter
            return scatter(g, whole, part, *self.args)
        # The same view of the elements' numbers says where each element lies.
        places = self.take(replace(g.arange(whole.count).reshape(whole.sizes), variable=whole.variable))
        flat = (x.reshape([-1]) for x in (whole, places, part))
        return g.op("ScatterElements", *flat).reshape(whole.sizes)


def shares_memory(call: Call, result: Variable) -> bool:
    if call.op not in VIEWS or not isinstance(source := call.args[0], Variable) or source.dtype != result.dtype:
        return False
    if call.op in _CONVERSIONS:
        flags = [x for x in call.args if isinstance(x, bool)]  # non_blocking, and then copy
        return not (call.keywords.get("copy") or any(flags[1:])) and source.traced_strides == result.traced_strides
    return call.op not in _RESHAPES or _can_be_viewed(source, result.traced_shape)


def _can_be_viewed(x: Variable, shape: tuple[int, ...]) -> bool:
    """It can unless a new axis spans two old ones that do not follow each other in memory."""
    axes = [(size, stride) for size, stride in zip(x.traced_shape, x.traced_strides, strict=True) if size > 1]
    gaps = (n for n in range(1, len(axes)) if axes[n - 1][1] != math.prod(axes[n]))
    return {math.prod(size for size, _ in axes[:n]) for n in gaps} <= set(itertools.accumulate(shape, operator.mul))
