"""Operators that make new strings."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import numpy as np

from strida.errors import LimitError, ModelError
from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import STRING

_LONGEST_GRAM, _MOST_PATTERNS = 32, 2**16


def _patterns(start: list[int], length: int, skip: int) -> Iterator[list[int]]:
    """The offsets of the words of each gram that begins with `start`. A gram comes after its extensions."""
    for step in range(1, skip + 2) if len(start) < length else ():
        yield from _patterns([*start, start[-1] + step], length, skip)
    yield start


@translates("SKIP_GRAM")
def skip_gram(op: Op) -> str:
    """The runs of words in a sentence, with up to `skip` words left out between neighbours."""
    length, skip = op.options.NgramSize(), op.options.MaxSkipSize()
    if length < 1 or skip < 0:
        raise ModelError(f"{op.label} cannot make grams of {length} words that skip {skip}")
    if length > _LONGEST_GRAM or (skip + 1) ** (length - 1) > _MOST_PATTERNS:
        raise LimitError(f"{op.label} makes too many grams: of {length} words that skip {skip}")
    patterns = [p for p in _patterns([0], length, skip) if len(p) == length or op.options.IncludeAllNgrams()]
    words = op.reshape(op.builder.multi("StringSplit", 2, op.slice(op.reshape(op.stored(0), -1), 0, 0, 1))[0], -1)
    count = op.size(words, 0)
    starts = op.node("Unsqueeze", op.count_to(count), ints(1))
    fits = op.node("Less", op.node("Add", starts, ints(*(pattern[-1] for pattern in patterns))), count)
    first, chosen = (op.reshape(x, -1) for x in op.builder.multi("Split", 2, op.node("NonZero", fits), num_outputs=2))
    # Each word after the first brings its space. The last entry is for the places that a short gram leaves empty.
    spaced = op.node("Concat", op.node("StringConcat", np.array([" "], STRING), words), np.array([""], STRING), axis=0)
    parts = [op.node("Gather", words, first)]
    for place in range(1, length):
        offsets = op.node("Gather", ints(*(p[place] if place < len(p) else 2**31 for p in patterns)), chosen)
        parts.append(op.node("Gather", spaced, op.node("Min", op.node("Add", first, offsets), count)))
    return reduce(lambda gram, word: op.node("StringConcat", gram, word), parts)
