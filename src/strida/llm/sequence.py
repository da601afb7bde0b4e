"""Sequences of tokens, and the compiled decoder that extends them."""

from __future__ import annotations

import operator
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from strida import tuning
from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.llm.cache import PAGE, RowPool
from strida.runtime.model import Model, session_of
from strida.runtime.run import Event


class Sequence:
    """Tokens, and their keys and values. Make one with `LanguageModel.sequence`."""

    def __init__(self, decoder: Decoder, tokens: list[int], rows: Array) -> None:
        self._decoder = decoder
        self._content = tokens, rows  # in one attribute, so that an interrupt never finds them disagreeing

    def __del__(self) -> None:
        self._decoder.pool.release(self._content[1])

    def __len__(self) -> int:
        return len(self._content[0])

    def __reduce__(self) -> str:
        raise TypeError("a sequence lives in its model's cache; copy it with fork()")

    @property
    def tokens(self) -> list[int]:
        return list(self._content[0])

    def extend(self, tokens: Iterable[int], all_logits: bool = False, *, stop: Event | None = None) -> Array:
        """Appends tokens. Gives the float32 logits that follow the last, or with `all_logits` a row for each."""
        return self._decoder.extend_one(self, tokens, all_logits, stop)

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        with self._decoder.lock:
            tokens, rows = self._content
            if not isinstance(length, int | np.integer) or not 0 <= length <= len(tokens):
                raise InputError(f"cannot cut a sequence of {len(tokens)} tokens to {length!r}")
            self._content = tokens[:length], rows[:length]
            self._decoder.pool.release(rows[length:])

    def fork(self) -> Sequence:
        """A sequence that goes on from here by itself. The two share the memory of the tokens so far."""
        with self._decoder.lock:
            self._decoder.pool.share(self._content[1])
            return Sequence(self._decoder, *self._content)


class Decoder:
    """Runs a model whose graph is that of a `strida.llm.step.Step`."""

    def __init__(self, model: Model, context: int, vocabulary: int) -> None:
        self.model, self.context, self.vocabulary = model, context, vocabulary
        self.pool, self.lock = RowPool(session_of(model).variables), threading.RLock()

    def sequence(self) -> Sequence:
        return Sequence(self, [], np.arange(0))

    def prepare(self, batches: bool = False) -> None:
        """Compiles all that a conversation needs; with `batches`, also what several sequences at once do."""
        keys, longest = range(PAGE, self.context + PAGE, PAGE), tuning.PROMPT_PIECE_TOKENS
        with self.lock:
            self.pool.find(1, None)  # an empty cache would have plans of its own
            self.model.prepare(batch=1, length=range(longest, 0, -1), keys=keys, picks=1)
            if batches:
                self.model.prepare(batch=range(2, tuning.MOST_SEQUENCES + 1), length=1, keys=keys, picks=1)

    def extend(self, batch: list[tuple[Sequence, list[int]]], stop: Event | None = None) -> Array:
        """The logits after each sequence's new tokens. Those that get a single one share a pass over the weights."""
        if len({id(sequence) for sequence, _ in batch}) < len(batch):
            raise InputError("a sequence is in the batch twice")
        with self.lock:
            batch = [(sequence, self._checked(sequence, tokens)) for sequence, tokens in batch]
            steps: dict[int, list[int]] = defaultdict(list)
            logits = np.empty((len(batch), self.vocabulary), np.float32)
            for place, (sequence, tokens) in enumerate(batch):
                if len(tokens) == 1:
                    steps[place // tuning.MOST_SEQUENCES].append(place)
                else:
                    logits[place] = self.extend_one(sequence, tokens, False, stop)
            for places in steps.values():
                found = self._step([batch[place] for place in places], False, stop)[:, 0]
                if len(places) == len(batch):
                    return found
                logits[places] = found
            return logits

    def extend_one(self, sequence: Sequence, given: Iterable[int], all_logits: bool, stop: Event | None) -> Array:
        """A long prompt goes in equal pieces, which bounds the working memory."""
        with self.lock:
            tokens = self._checked(sequence, given)
            size = -(-len(tokens) // -(-len(tokens) // tuning.PROMPT_PIECE_TOKENS))
            pieces = (tokens[start : start + size] for start in range(0, len(tokens), size))
            logits = [self._step([(sequence, piece)], all_logits, stop)[0] for piece in pieces]
            return np.concatenate(logits) if all_logits else logits[-1][0]

    def _checked(self, sequence: Sequence, given: Iterable[int]) -> list[int]:
        if sequence._decoder is not self:
            raise InputError("the sequence belongs to another model")
        tokens = None
        with suppress(TypeError):
            tokens = list(map(operator.index, given))
        if not tokens:
            raise InputError(f"needs a list of at least one token id, not {given!r:.60}")
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            worst = min(tokens) if min(tokens) < 0 else max(tokens)
            raise InputError(f"there is no token {worst}; this model has {self.vocabulary:,}")
        if (length := len(sequence) + len(tokens)) > self.context:
            raise InputError(f"that makes {length:,} tokens, and this model's context holds {self.context:,}")
        return tokens

    def _step(self, batch: list[tuple[Sequence, list[int]]], all_logits: bool, stop: Event | None) -> Array:
        """Each gets as many tokens. They count only once the run has ended well."""
        count, lengths = len(batch[0][1]), [len(sequence) for sequence, _ in batch]
        table = np.empty((len(batch), -(-(max(lengths) + count) // PAGE) * PAGE), np.int64)
        claims: list[Array] = []
        try:
            for (sequence, _), line, length in zip(batch, table, lengths, strict=True):
                rows = sequence._content[1]
                self.pool.share(new := self.pool.find(count, int(rows[-1]) if length else None))
                claims.append(new)
                # The masked rest repeats a row that has been written, as another might hold a NaN.
                line[:length], line[length : length + count], line[length + count :] = rows, new, new[0]
            inputs = {
                "tokens": np.array([tokens for _, tokens in batch], np.int64),
                "positions": np.add.outer(lengths, np.arange(count), dtype=np.int64),
                "rows": table,
                "wanted": np.array([range(0 if all_logits else count - 1, count)] * len(batch), np.int64),
            }
            logits: Array = self.model.run(inputs, stop=stop)["logits"]
            for (sequence, tokens), line, length in zip(batch, table, lengths, strict=True):
                claims.pop(0)
                sequence._content = sequence._content[0] + tokens, line[: length + count].copy()
            return logits
        finally:
            for rows in claims:
                self.pool.release(rows)
