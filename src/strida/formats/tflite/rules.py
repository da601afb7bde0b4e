"""The table of translations. A rule takes one operator, adds ONNX nodes, and returns the names of its results."""

from __future__ import annotations

from collections.abc import Callable

from strida.formats.tflite.op import Op

Rule = Callable[[Op], str | list[str]]
Formula = Callable[[Op], str]

RULES: dict[str, Rule] = {}


def translates(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule whose results are stored as they are: data movement, integer work, control flow."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def computes(*names: str) -> Callable[[Formula], Formula]:
    """Registers a rule on real numbers. The fused activation and the output's quantisation follow it."""

    def register(formula: Formula) -> Formula:
        translates(*names)(lambda op: op.finish(formula(op)))
        return formula

    return register
