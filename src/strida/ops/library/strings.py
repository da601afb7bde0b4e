"""Operators on text. A tensor of strings is a NumPy array of `str` objects."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.ir.dtypes import BOOL, FLOAT32, INT64, STRING, Array
from strida.ir.graph import Node
from strida.ops.memo import kept_for
from strida.ops.registry import host_operator

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


@host_operator("StringConcat")
def concat(a: Array, b: Array) -> Array:
    return np.asarray(a + b, STRING)


@host_operator("StringSplit")
def split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    rows: list[list[str]] = [text.split(delimiter or None, maxsplit) if text else [] for text in x.flat]
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
    return padded.reshape((*x.shape, width)), np.array(list(map(len, rows)), INT64).reshape(x.shape)


@host_operator("StringNormalizer", ignored=["locale"])
def normalize(
    x: Array, *, case_change_action: str = "NONE", is_case_sensitive: int = 0, stopwords: Sequence[str] = ()
) -> Array:
    if x.shape[:-1] not in ((), (1,)) or x.ndim == 0:
        raise ModelError(f"the shape must be [words] or [1, words], not {list(x.shape)}")
    change = _CASE_CHANGES[case_change_action]
    comparable = str if is_case_sensitive else str.lower
    dropped = set(map(comparable, stopwords))
    words = [change(word) for word in x.flat if comparable(word) not in dropped]
    return np.array(words or [""], STRING).reshape((*x.shape[:-1], -1))


def regex_of(pattern: str) -> re.Pattern[str]:
    """ONNX specifies RE2's syntax, which Python's shares but for a few classes. In RE2, \\w and \\d are ASCII."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):  # Python would read it as a set of letters
        raise UnsupportedError(f"the pattern {pattern!r} has a POSIX class; list its characters instead")
    try:
        return re.compile(pattern, re.ASCII)
    except re.error as error:
        raise UnsupportedError(f"cannot read the pattern {pattern!r}: {error}") from error


@host_operator("RegexFullMatch")
def full_match(x: Array, *, pattern: str) -> Array:
    regex = regex_of(pattern)
    return np.array([regex.fullmatch(text) is not None for text in x.flat], BOOL).reshape(x.shape)


@host_operator("TfIdfVectorizer")
def tf_idf(
    x: Array,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
    node: Node,
) -> Array:
    if x.ndim not in (1, 2) or mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f'needs one or two axes and the mode TF, IDF or TFIDF, not {list(x.shape)} and "{mode}"')

    def indexed() -> tuple[dict[tuple[object, ...], int], Array]:
        pool = tuple(pool_strings or pool_int64s)
        sections = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
        grams = [pool[at : at + length] for length, (start, end) in sections for at in range(start, end, length)]
        factors = np.ones(max(ngram_indexes) + 1, FLOAT32)
        if mode != "TF" and weights:
            factors[np.array(ngram_indexes)] = weights
        return dict(zip(grams, ngram_indexes, strict=True)), factors

    columns, factors = kept_for(node, indexed)
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), len(factors)), FLOAT32)
    for row, found in zip(rows, counts, strict=True):
        for length in range(min_gram_length, min(max_gram_length, len(row)) + 1):
            for step in range(1, 2 if length == 1 else min(max_skip_count + 2, len(row))):
                for gram in zip(*(row[item * step :] for item in range(length)), strict=False):
                    if (column := columns.get(gram)) is not None:
                        found[column] = 1 if mode == "IDF" else found[column] + 1
    counts *= factors
    return counts.reshape((*x.shape[:-1], counts.shape[1]))
