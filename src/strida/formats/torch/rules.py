"""The table of translations. A rule takes the translator and the arguments of one call, and returns its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# By operator, or by one overload of it, as in "aten.max.dim".
RULES: dict[str, Rule] = {}
VIEWS: set[str] = set()  # the operators whose results may share memory with their first argument


class NotCovered(Exception):
    """A rule does not cover these arguments, so PyTorch's decomposition is tried. The text completes "aten.op ..."."""


def qualified(name: str) -> str:
    """ATen's operators go without their namespace, and a colon follows any other."""
    return name.replace(":", ".") if ":" in name else f"aten.{name}"


def translates(*names: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(map(qualified, names), rule))
        return rule

    return register


def views(*names: str) -> Callable[[R], R]:
    """Registers a view, and the variant of it that copies."""
    VIEWS.update(map(qualified, names))
    return translates(*names, *(f"{name}_copy" for name in names))
