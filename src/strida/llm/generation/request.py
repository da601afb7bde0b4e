"""The caller's hold on a reply that is in the batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from strida.llm.generation.batch import Batch
from strida.llm.generation.reply import FinishReason, Reply, Token


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop string; empty if the model has no tokenizer
    tokens: list[Token]  # with the one that ended it
    finish_reason: FinishReason  # "length" at `max_tokens` or a full context
    prompt_tokens: int
    reused_tokens: int  # of the prompt's, which an earlier request had computed


class Request:
    """Waiting for it advances all the model's requests. Any thread may use it, and dropping it cancels it."""

    def __init__(self, batch: Batch, reply: Reply) -> None:
        self._batch, self._reply = batch, reply
        batch.add(reply)

    def __del__(self) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Token]:
        """The tokens from the first on, each as soon as it is chosen."""
        reply, given = self._reply, 0

        def has_news() -> bool:
            return reply.ended or given < len(reply.tokens)

        while not reply.ended:
            if given < len(reply.tokens):
                yield reply.tokens[given]
                given += 1
            else:
                self._batch.step(has_news)
        reply.check()
        yield from reply.tokens[given:]

    @property
    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._reply.ended

    def result(self) -> Completion:
        """Waits for the end. Raises `Stopped` if it was cancelled."""
        tokens, reply = list(self), self._reply
        text = "".join(token.text for token in tokens)
        return Completion(text, tokens, reply.check(), reply.prompt_length, reply.reused)

    def cancel(self) -> None:
        """Takes it out of the batch before the next step."""
        self._reply.cancelled = True
