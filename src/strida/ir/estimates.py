"""What a choice made for speed may assume about a size. Nothing here depends on the call, or records a guard.

`strida.ir.sizes.expected` gives the typical value. A plan serves all other values too, so a choice that would be very
slow for large ones asks these instead.
"""

from __future__ import annotations

from strida import tuning
from strida.ir.sizes import Size, expected


def may_reach(size: Size, limit: int) -> bool:
    """Whether `size` can be `limit` or more, as any open size can."""
    return not isinstance(size, int) or size >= limit


def ample(size: Size, least: int = tuning.AMPLE_SIZE) -> int:
    """The expected size, but at least `least` if it is open."""
    return size if isinstance(size, int) else max(expected(size), least)
