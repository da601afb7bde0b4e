"""One reply while it is being written: its tokens, its text, and when it ends."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from strida.errors import Stopped
from strida.llm.generation.options import Settings
from strida.llm.generation.sampling import Penalties, choose, draw_for, likeliest, log_total
from strida.llm.prediction import SEED_BITS, Prediction
from strida.llm.text.streaming import TextStream

if TYPE_CHECKING:
    from strida.llm.generation.schema import Constraint

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class Token:
    """Log-probabilities are the model's own, before penalties and temperature, and are there if `logprobs` is given."""

    id: int
    text: str  # that became certain with this token
    logprob: float | None
    top_logprobs: dict[int, float]  # the likeliest tokens, best first


class Reply:
    """Only the thread that takes a step changes it. Others may read it, and set `cancelled`."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        room: int,
        end_tokens: frozenset[int],
        text: TextStream | None,
        constraint: Constraint | None,
    ) -> None:
        self.ids, self.prompt_length = list(prompt), len(prompt)
        self.tokens: list[Token] = []
        self.reused = 0  # of the prompt's tokens
        self.cancelled = False
        self.error: Exception | None = None
        self._limit = room if settings.max_tokens is None else min(room, settings.max_tokens)
        self.finish_reason: FinishReason | None = None if self._limit else "length"
        self._settings, self._end_tokens, self._text, self._constraint = settings, end_tokens, text, constraint
        self._events = [stop for stop in settings.stop if hasattr(stop, "is_set")]
        self._penalties = Penalties(settings, prompt)
        self._random = random.Random(None if settings.seed is None else str(settings.seed))  # -1 is not 1
        self.draw = draw_for(settings, self._random.getrandbits(SEED_BITS))  # of the next token

    @property
    def ended(self) -> bool:
        if self._events and any(event.is_set() for event in self._events):
            self.cancelled = True  # for good, even if the event is cleared
        return self.finish_reason is not None or self.error is not None or self.cancelled

    def check(self) -> FinishReason:
        """For one that has ended."""
        if self.finish_reason is None:
            raise self.error or Stopped("the request was cancelled")
        return self.finish_reason

    def advance(self, prediction: Prediction) -> None:
        token = self._chosen(prediction, self._random.random())
        self.draw = draw_for(self._settings, self._random.getrandbits(SEED_BITS))
        self._penalties.add(token)
        stops = token in self._end_tokens
        text = self._text.add(token) if self._text and not stops else ""
        if self._constraint and not stops:
            self._constraint.add(token)
            stops = self._constraint.complete
        stops = stops or bool(self._text and self._text.stopped)
        reason: FinishReason | None = "stop" if stops else "length" if len(self.tokens) + 1 == self._limit else None
        if reason and self._text:
            text += self._text.finish()
        self.ids.append(token)
        self.tokens.append(Token(token, text, *self._logprobs(prediction, token)))
        self.finish_reason = reason  # last, so that whoever sees it has all the tokens

    def _chosen(self, prediction: Prediction, uniform: float) -> int:
        is_plain = self._penalties.change_nothing and not self._constraint
        if (proposal := prediction.proposal if is_plain else None) is not None and prediction.is_kept:
            return proposal
        scores = self._penalties.apply(prediction.logits()[-1])
        return choose(self._constraint.apply(scores) if self._constraint else scores, self._settings, uniform, proposal)

    def _logprobs(self, prediction: Prediction, token: int) -> tuple[float | None, dict[int, float]]:
        if (count := self._settings.logprobs) is None:
            return None, {}
        logits = prediction.logits()[-1]
        total, best = log_total(logits), likeliest(logits, count).tolist()
        return float(logits[token]) - total, {other: float(logits[other]) - total for other in best}
