"""Says which calls a plan covers."""

from __future__ import annotations

from collections.abc import Collection

from strida.ir.lowered import Conditions


def in_words(conditions: Conditions, inputs: Collection[str]) -> str:
    """State shows only where the plan depends on its content."""
    parts = [
        f"{pattern.name} {list(pattern.shape)}" + (f" = {list(pattern.elements)}" if pattern.elements else "")
        for pattern in conditions.patterns
        if pattern.name in inputs or pattern.elements
    ]
    limits = " and ".join(f"{guard.size} {guard.relation} 0" for guard in conditions.guards)
    return (", ".join(parts) or "every call") + (f" where {limits}" if limits else "")
