"""A plan: compiled code for a stretch of a graph, and the conditions under which it is right."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from strida.ir.lowered import Conditions
from strida.runtime.program import Launch, Program

SEED_INPUT = "#seed"  # the hidden input of random operators

# For each tensor, which sizes are expected to stay (numbers) and which to change (names; equal names, together).
# They only shape the plan: if they are wrong, the plan's conditions fail and another is made.
ShapeHints: TypeAlias = dict[str, tuple[int | str, ...]]


@dataclass(eq=False)
class Plan:
    conditions: Conditions
    outputs: list[str]
    shape_hints: ShapeHints  # on its outputs, for the plans that follow
    end: int  # the first node that it leaves out
    why_it_ends: str  # if that is before the graph does
    then_host: bool  # the node at `end` runs on the host
    is_whole_graph: bool  # its outputs are the graph's, in order
    program: Program | None = None  # None if there is nothing to compute
    used: float = 0.0  # when it last took new sizes

    def bind(self, values: Mapping[str, Any]) -> Launch | None:
        """None if the call does not fit."""
        if self.program:
            return self.program.bind(values)
        return None if self.conditions.match(values) is None else lambda arrays, run, destinations: []
