"""Keeps the sequences of recent requests, so that a prompt that begins alike need not be computed again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from strida.tuning import KEPT_SEQUENCES

if TYPE_CHECKING:
    from strida.llm.sequence import Decoder, Sequence


class PrefixCache:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._kept: list[Sequence] = []  # the latest last

    def keep(self, sequence: Sequence) -> None:
        """Together, those that are kept hold no more than one context."""
        if len(sequence):
            self._kept.append(sequence)
        while len(self._kept) > KEPT_SEQUENCES or sum(map(len, self._kept)) > self._decoder.context:
            del self._kept[0]

    def take(self, prefix: list[int], busy: Iterable[Sequence]) -> Sequence:
        """A sequence that holds as much of `prefix` as any does. Those that are `busy` can only be forked."""
        candidates = [*reversed(self._kept), *busy]
        lengths = [_shared_length(candidate.tokens, prefix) for candidate in candidates]
        if not (length := max(lengths, default=0)):
            return self._decoder.sequence()
        best = candidates[lengths.index(length)]
        if length == len(best) and best in self._kept:
            self._kept.remove(best)
            return best
        fork = best.fork()  # its end may be another conversation, which will go on
        fork.truncate(length)
        return fork


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
