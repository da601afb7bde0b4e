"""Sequences of tokens, and the compiled decoder that extends them."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from strida import tuning
from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.llm.cache import PAGE, RowPool
from strida.llm.prediction import Draw, Prediction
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
        return self._decoder.logits_after(self, tokens, all_logits, stop)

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


class Extension(NamedTuple):
    sequence: Sequence
    tokens: list[int]
    draw: Draw = Draw()


class Decoder:
    """Runs a model whose graph is that of a `strida.llm.step.Step`."""

    def __init__(self, model: Model, context: int, vocabulary: int) -> None:
        self.model, self.context, self.vocabulary = model, context, vocabulary
        self.pool, self.lock = RowPool(session_of(model).variables), threading.RLock()
        self.proposes = len(model.outputs) > 1
        if self.proposes:
            session_of(model).leave_on_device("logits")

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

    def extend(self, batch: list[Extension], stop: Event | None = None) -> list[Prediction]:
        """What follows each sequence's new tokens. Those that get a single one share a pass over the weights."""
        if len({id(each.sequence) for each in batch}) < len(batch):
            raise InputError("a sequence is in the batch twice")
        with self.lock:
            batch = [Extension(sequence, self._checked(sequence, tokens), draw) for sequence, tokens, draw in batch]
            found = {x.sequence: self._in_pieces(x, False, stop)[-1] for x in batch if len(x.tokens) > 1}
            singles = [each for each in batch if len(each.tokens) == 1]
            for start in range(0, len(singles), tuning.MOST_SEQUENCES):
                together = singles[start : start + tuning.MOST_SEQUENCES]
                found.update(zip((x.sequence for x in together), self._step(together, False, stop), strict=True))
            return [found[each.sequence] for each in batch]

    def logits_after(self, sequence: Sequence, tokens: Iterable[int], all_logits: bool, stop: Event | None) -> Array:
        with self.lock:
            pieces = self._in_pieces(Extension(sequence, self._checked(sequence, tokens)), all_logits, stop)
        return np.concatenate([piece.logits() for piece in pieces]) if all_logits else pieces[-1].logits()[0]

    def _in_pieces(self, whole: Extension, all_logits: bool, stop: Event | None) -> list[Prediction]:
        """A long prompt goes in equal pieces, which bounds the working memory."""
        sequence, tokens, draw = whole
        size = -(-len(tokens) // -(-len(tokens) // tuning.PROMPT_PIECE_TOKENS))
        pieces = (Extension(sequence, tokens[start : start + size], draw) for start in range(0, len(tokens), size))
        return [self._step([piece], all_logits, stop)[0] for piece in pieces]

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

    def _step(self, batch: list[Extension], all_logits: bool, stop: Event | None) -> list[Prediction]:
        """Each gets as many tokens. They count only once the run has ended well."""
        count, lengths = len(batch[0].tokens), [len(each.sequence) for each in batch]
        table = np.empty((len(batch), -(-(max(lengths) + count) // PAGE) * PAGE), np.int64)
        claims: list[Array] = []
        try:
            for (sequence, *_), line, length in zip(batch, table, lengths, strict=True):
                rows = sequence._content[1]
                self.pool.share(new := self.pool.find(count, int(rows[-1]) if length else None))
                claims.append(new)
                # The masked rest repeats a row that has been written, as another might hold a NaN.
                line[:length], line[length : length + count], line[length + count :] = rows, new, new[0]
            inputs = {
                "tokens": np.array([each.tokens for each in batch], np.int64),
                "positions": np.array([[*range(length, length + count)] for length in lengths], np.int64),
                "rows": table,
                "wanted": np.array([[*range(0 if all_logits else count - 1, count)]] * len(batch), np.int64),
            }
            if self.proposes:
                inputs["draws"] = np.array([each.draw for each in batch], np.float32)
            outputs = self.model.run(inputs, stop=stop)
            for (sequence, tokens, _), line, length in zip(batch, table, lengths, strict=True):
                claims.pop(0)
                sequence._content = sequence._content[0] + tokens, line[: length + count].copy()
            return _predictions(outputs)
        finally:
            for rows in claims:
                self.pool.release(rows)


def _predictions(outputs: dict[str, Any]) -> list[Prediction]:
    fetched: list[Array] = []

    def logits(place: int) -> Array:
        fetched[:] = fetched or np.asarray(outputs["logits"])
        return fetched[place]

    proposals = outputs["proposals"].tolist() if "proposals" in outputs else [None] * outputs["logits"].shape[0]
    return [
        Prediction(functools.partial(logits, place), *(() if token is None else (max(token, ~token), token >= 0)))
        for place, token in enumerate(proposals)
    ]
