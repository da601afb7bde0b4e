"""Brings a language model's tokens to the event loop. Each reply has a thread, and all of them share one batch."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from strida.errors import InputError
from strida.llm import Completion, LanguageModel, Token
from strida.llm.model import assets_of
from strida.serve.limits import Limits
from strida.serve.service import Service
from strida.tuning import STREAM_SECONDS

# Of a reply, by its number: that it was accepted, some tokens, or the last ones and its end.
Event: TypeAlias = tuple[int, list[Token | Completion | None]]

_CHARACTERS_PER_TOKEN = 32  # more than any text has, so a longer one is refused unread


class TextService(Service):
    def __init__(self, name: str, limits: Limits, model: LanguageModel) -> None:
        super().__init__(name, limits)
        self.model, self.assets = model, assets_of(model)
        self.most_characters = _CHARACTERS_PER_TOKEN * model.context

    def prepare(self) -> None:
        self.model.prepare(batches=True)
        with suppress(InputError):  # it also readies the vocabulary for schemas, if there is one
            self.model.generate([0], max_tokens=1, json_schema={} if self.assets.tokenizer else None)

    def spelling(self, token: int) -> bytes:
        return self.assets.tokenizer_for("logprobs").spell(token)

    async def events(self, requests: Sequence[tuple[Any, dict[str, Any]]], streams: bool) -> AsyncGenerator[Event]:
        """For these prompts and their options. Closing it stops them."""
        loop, queue, stop = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Any]](), threading.Event()

        def generate(number: int, prompt: Any, options: dict[str, Any]) -> None:
            def send(news: object) -> None:
                with suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(queue.put_nowait, (number, news))

            try:
                self._generate(prompt, options | {"stop": [*options["stop"], stop]}, streams, send)
            except Exception as error:
                send(error)

        with self.admitted(remaining := len(requests)):
            try:
                for number, request in enumerate(requests):
                    threading.Thread(target=generate, args=(number, *request), name="strida reply", daemon=True).start()
                while remaining:
                    number, news = await queue.get()
                    if isinstance(news, Exception):
                        raise news
                    if isinstance(last := news[-1], Completion):
                        remaining, self.prompt_tokens = remaining - 1, self.prompt_tokens + last.prompt_tokens
                    yield number, news
            finally:
                stop.set()

    def _generate(self, prompt: Any, options: dict[str, Any], streams: bool, send: Callable[[object], None]) -> None:
        request = self.model.submit(prompt, **options)
        send([None])
        unsent, due = list[Token](), 0.0
        for token in request:
            self.generated_tokens += 1
            unsent += [token] * streams
            if unsent and (now := time.monotonic()) >= due:
                send(unsent)
                unsent, due = [], now + STREAM_SECONDS
        send([*unsent, request.result()])
