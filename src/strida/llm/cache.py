"""Who holds which rows of the key/value cache."""

from __future__ import annotations

from collections import deque

import numpy as np

from strida import tuning
from strida.ir.dtypes import Array
from strida.runtime.state import Variables

PAGE = tuning.CACHE_PAGE_ROWS


class RowPool:
    """A row holds one token in every layer, and forks share those of their common prefix.

    A sequence fills a page before it begins another, so that its rows lie together.
    """

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.holders = np.zeros(0, np.int32)  # of each row
        self.dropped: deque[Array] = deque()  # a finaliser may run at any moment, so it only leaves its rows here

    def share(self, rows: Array) -> None:
        self.holders[rows] += 1

    def release(self, rows: Array) -> None:
        self.dropped.append(rows)

    def find(self, count: int, after: int | None) -> Array:
        """Rows that nobody holds, for the tokens that follow the one in the row `after`."""
        while self.dropped:
            self.holders[self.dropped.popleft()] -= 1
        start = 0 if after is None else after + 1
        end = start + -start % PAGE
        rest = np.arange(start, start if np.count_nonzero(self.holders[start:end]) else min(end, start + count))
        if count == len(rest):
            return rest
        wanted = -(-(count - len(rest)) // PAGE)
        if (missing := wanted - len(self._free_pages())) > 0:
            self._grow(max(missing * PAGE, len(self.holders), tuning.CACHE_FEWEST_ROWS))
        return np.append(rest, self._free_pages()[:wanted, None] * PAGE + np.arange(PAGE))[:count]

    def _free_pages(self) -> Array:
        return np.flatnonzero(~self.holders.reshape(-1, PAGE).any(1))

    def _grow(self, rows: int) -> None:
        """One layer at a time, so that the cache never exists twice. New zeros take memory only once written."""
        capacity, variables = len(self.holders) + rows, self.variables
        with variables.lock:
            for name in list(variables.values):
                if (old := variables.values[name]).shape[1] < capacity:
                    larger = np.zeros((old.shape[0], capacity, old.shape[2]), old.dtype)
                    larger[:, : old.shape[1]] = old
                    variables.values = variables.values | {name: larger}
        self.holders = np.pad(self.holders, (0, rows))
