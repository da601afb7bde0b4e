"""Holds a reply to a JSON schema, with llguidance."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from strida.errors import InputError, LimitError, UnsupportedError, how_to_install
from strida.ir.dtypes import Array
from strida.llm.text.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
except ImportError as error:
    raise UnsupportedError(f"json_schema needs llguidance; {how_to_install('llm')}") from error

# Given free white space, a small model may never write anything else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LEAD = "\x02"  # takes the space that SentencePiece puts before a text, and merges with nothing


class Constraint:
    """The tokens that can come next in one reply."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def apply(self, logits: Array) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise LimitError(f"the reply cannot be held to json_schema: {self._matcher.get_error()}")


class SchemaCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        spellings = _Spellings(tokenizer, vocabulary, end_tokens)
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(spellings), eos_token=spellings.ends, slices=LLTokenizer.json_slices()
        )

    def compile(self, schema: Mapping[str, Any]) -> Constraint:
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), defaults=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise InputError(f"json_schema is not JSON: {error}") from error
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise InputError(f"json_schema cannot be followed: {matcher.get_error()}")
        return Constraint(matcher)


class _Spellings:
    """A tokenizer as llguidance wants it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._lead = len(tokenizer.encode(_LEAD, framed=False))
        # It needs a token that ends the text, so a model without one gets one that it can never choose.
        self.ends = sorted(token for token in end_tokens if 0 <= token < vocabulary) or [vocabulary]
        self.eos_token_id = self.ends[0]
        spelt = [b"" if token in end_tokens else tokenizer.spell(token) for token in range(vocabulary)] + [b""]
        self.special_token_ids = [token for token, spelling in enumerate(spelt) if not spelling]
        self.tokens = [spelling or b"\xff<[%d]>" % token for token, spelling in enumerate(spelt)]
        self._bytes = {spelling[0]: token for token, spelling in enumerate(spelt) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for a stretch that the schema leaves no choice about."""
        tokens = self._tokenizer.encode(_LEAD + text.decode(), framed=False)[self._lead :]
        if b"".join(map(self._tokenizer.spell, tokens)) == text:
            return tokens
        return [self._bytes[byte] for byte in text if byte in self._bytes]  # it is normalised, or names a special token
