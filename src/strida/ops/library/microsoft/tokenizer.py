"""Splits text into words or characters, as scikit-learn's text vectorisers are exported to do."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from strida.errors import ModelError
from strida.ir.dtypes import STRING, Array
from strida.ops.library.strings import regex_of
from strida.ops.registry import MICROSOFT, host_operator

_START, _END = "\x02", "\x03"
_HAS_CHOICES = re.compile(r"\||[*+?})]\?")  # alternatives, lazy repeats or optional groups
_FLAGS_AND_REST = re.compile(r"((?:\(\?[a-z]+\))*)(.*)", re.DOTALL)


@host_operator("Tokenizer", domain=MICROSOFT)
def tokenize(
    x: Array, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Array:
    if x.ndim not in (1, 2) or mincharnum < 1 or not (separators or tokenexp):
        raise ModelError("it needs one or two axes, a positive mincharnum, and either separators or a tokenexp")

    def tokens_of(text: str) -> list[str]:
        if list(separators) == [""] or (not separators and tokenexp == "."):
            return list(text)
        if not separators:
            return [text[start:end] for start, end in _matches(tokenexp, text, mincharnum)]
        tokens = [text]
        for separator in separators:
            tokens = [part for token in tokens for part in _between(separator, token) if len(part) >= mincharnum]
        return tokens

    rows = [tokens_of(text) for text in x.flat]
    if mark and any(rows):
        rows = [[_START, *row, _END] for row in rows]
    width = max(map(len, rows), default=0)
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], STRING).reshape((*x.shape, width))


def _between(separator: str, text: str) -> Iterator[str]:
    position = 0
    for start, end in _matches(separator, text, 0):
        yield text[position:start]
        position = max(end, start + 1)
    yield text[position:]


def _matches(pattern: str, text: str, shortest: int) -> Iterator[tuple[int, int]]:
    regex, has_choices, position = regex_of(pattern), _HAS_CHOICES.search(pattern), 0
    while position <= len(text) and (match := regex.search(text, position)):
        start, end = match.span()
        if has_choices:
            end = _longest(pattern, text, start, end)
        if is_token := end - start >= shortest:
            yield start, end
        position = max(end, start + 1) if is_token else start + 1


def _longest(pattern: str, text: str, start: int, end: int) -> int:
    """Python takes the first way to match, and RE2 the longest. So this asks for a later end until there is none."""
    flags, rest = _FLAGS_AND_REST.findall(pattern)[0]
    cut = max(start - 1, 0)  # \b needs the character before
    while longer := regex_of(f"{flags}(?:{rest})(?<=(?s:.){{{end - cut + 1}}})").match(text[cut:], start - cut):
        end = cut + longer.end()
    return end
