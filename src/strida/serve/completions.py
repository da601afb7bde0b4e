"""OpenAI's completions and chat completions, whole or as server-sent events."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from strida.errors import InputError
from strida.llm import Completion, Token
from strida.serve import tool_calls
from strida.serve.fields import check_size, field, refuse_option
from strida.serve.generating import TextService

# OpenAI's, and then those that other servers have added. The language model checks their values.
_SAMPLING = (
    "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed",
    "top_k", "min_p", "repetition_penalty", "ignore_eos",
)  # fmt: skip
_REFUSED = "echo", "suffix", "functions", "function_call", "audio", "prediction", "web_search_options"
_MOST_CHOICES, _MOST_STOPS, _LONGEST_STOP, _MOST_LOGPROBS = 16, 16, 256, 20
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Completions:
    """One request. Its subclass gives the forms of a chat."""

    kind, chunk_kind, prefix, default_tokens = "text_completion", "text_completion", "cmpl", 16

    def __init__(self, service: TextService, request: dict[str, Any]) -> None:
        self.service, self.request = service, request
        self.streams = field(request, "stream", bool, False)
        self.reports_usage = field(field(request, "stream_options", dict, {}), "include_usage", bool, False)
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
        for name in _REFUSED:
            if request.get(name):
                refuse_option(name)
        self.repeats, options = field(request, "n", int, 1), self.options()
        prompts, seed = self.prompts(options), field(request, "seed", int, None)
        if field(request, "best_of", int, self.repeats) != self.repeats:
            refuse_option("best_of")
        if not 0 < self.repeats * len(prompts) <= _MOST_CHOICES:
            raise InputError(f"a request may ask for 1 to {_MOST_CHOICES} choices over all its prompts")
        variants = [options | {"seed": None if seed is None else seed + n} for n in range(self.repeats)]
        self.jobs = [(prompt, variant) for prompt in prompts for variant in variants]
        self.offsets = [0] * len(self.jobs)

    def options(self) -> dict[str, Any]:
        request, stop = self.request, field(self.request, "stop", (str, list), [])
        stops = [stop] if isinstance(stop, str) else stop
        if len(stops) > _MOST_STOPS or not all(isinstance(x, str) and len(x) <= _LONGEST_STOP for x in stops):
            raise InputError(f'"stop" takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters')
        biases = field(request, "logit_bias", dict, {})
        if not all(token.isdecimal() and len(token) < 10 for token in biases):
            raise InputError('the keys of "logit_bias" must be token ids')
        if not 0 <= ((logprobs := self.logprobs()) or 0) <= _MOST_LOGPROBS:
            raise InputError(f"a token has 0 to {_MOST_LOGPROBS} alternatives with log-probabilities")
        limit = field(request, "max_completion_tokens", int, field(request, "max_tokens", int, self.default_tokens))
        return {name: request.get(name) for name in _SAMPLING} | {
            "max_tokens": limit,
            "stop": list(filter(None, stops)),
            "logit_bias": {int(token): bias for token, bias in biases.items()},
            "logprobs": logprobs,
            "json_schema": self.schema(),
        }

    def logprobs(self) -> Any:
        return field(self.request, "logprobs", int, None)

    def schema(self) -> Any:
        wanted = field(self.request, "response_format", dict, {"type": "text"})
        if (kind := field(wanted, "type", str)) not in ("text", "json_object", "json_schema"):
            refuse_option("response_format")
        if kind != "json_schema":
            return {"type": "object"} if kind == "json_object" else None
        schema = field(field(wanted, "json_schema", dict), "schema", dict, {})
        check_size("json_schema", schema, self.service.limits.schema_bytes)
        return schema

    def prompts(self, options: dict[str, Any]) -> list[Any]:
        given = field(self.request, "prompt", (str, list))
        prompts = [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
        for prompt in prompts[: _MOST_CHOICES + 1]:
            check_size("prompt", prompt, self.service.most_characters)
            if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(x) is int for x in prompt)):
                raise InputError(f"a prompt is text or a list of token ids, not {prompt!r:.100}")
        return list(prompts)

    async def whole(self) -> dict[str, Any]:
        async with aclosing(self.service.events(self.jobs, streams=False)) as events:
            found = {number: last async for number, (*_, last) in events if isinstance(last, Completion)}
        choices = [{"index": number} | self.choice(number, found[number]) for number in sorted(found)]
        return self.head | {"object": self.kind, "choices": choices, "usage": self.usage(found)}

    async def chunks(self) -> AsyncGenerator[str]:
        """The first is empty, and comes once all the prompts have been accepted."""
        head = self.head | {"object": self.chunk_kind} | ({"usage": None} if self.reports_usage else {})
        found, unaccepted, early = {}, len(self.jobs), list[str]()
        async with aclosing(self.service.events(self.jobs, streams=True)) as events:
            async for number, news in events:
                if isinstance(last := news[-1], Completion):
                    found[number] = last
                deltas = [delta for each in news for delta in self.deltas(number, each)]
                early += [event(head | {"choices": [{"index": number} | delta]}) for delta in deltas]
                if last is None and not (unaccepted := unaccepted - 1):
                    yield ""
                if early and not unaccepted:
                    yield "".join(early)
                    early.clear()
        yield event(head | {"choices": [], "usage": self.usage(found)}) * self.reports_usage + "data: [DONE]\n\n"

    def usage(self, found: dict[int, Completion]) -> dict[str, Any]:
        firsts = [each for number, each in found.items() if number % self.repeats == 0]
        prompt, generated = sum(x.prompt_tokens for x in firsts), sum(len(x.tokens) for x in found.values())
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(x.reused_tokens for x in firsts)}}

    def choice(self, number: int, done: Completion) -> dict[str, Any]:
        return {"text": done.text, "logprobs": self.scores(number, done.tokens), "finish_reason": done.finish_reason}

    def deltas(self, number: int, news: Token | Completion | None) -> list[dict[str, Any]]:
        if isinstance(news, Completion):
            return [{"text": "", "logprobs": None, "finish_reason": news.finish_reason}]
        if news is None or not (news.text or news.logprob is not None):
            return []
        return [{"text": news.text, "logprobs": self.scores(number, [news]), "finish_reason": None}]

    def scores(self, number: int, tokens: Sequence[Token]) -> dict[str, Any] | None:
        if self.logprobs() is None:
            return None
        offsets = []
        for token in tokens:
            offsets.append(self.offsets[number])
            self.offsets[number] += len(token.text)
        chosen = [self.scored(token.id, token.logprob) for token in tokens]
        others = [[self.scored(*pair) for pair in token.top_logprobs.items()] for token in tokens]
        return {
            "tokens": [x["token"] for x in chosen],
            "token_logprobs": [x["logprob"] for x in chosen],
            "top_logprobs": [{x["token"]: x["logprob"] for x in reversed(each)} for each in others],
            "text_offset": offsets,
        }

    def scored(self, token: int, logprob: float | None) -> dict[str, Any]:
        spelling = self.service.spelling(token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": max(logprob or 0, _LEAST_LOGPROB),
            "bytes": [*spelling],
        }


class ChatCompletions(Completions):
    kind, chunk_kind, prefix, default_tokens = "chat.completion", "chat.completion.chunk", "chatcmpl", None  # type: ignore[assignment]

    def logprobs(self) -> Any:
        return field(self.request, "top_logprobs", int, 0) if field(self.request, "logprobs", bool, False) else None

    def prompts(self, options: dict[str, Any]) -> list[Any]:
        request, template = self.request, self.service.assets.template
        if not (given := field(request, "messages", list)):
            raise InputError('"messages" is empty')
        check_size("messages", given, self.service.most_characters)
        for name in ("tools", "chat_template_kwargs"):
            check_size(name, request.get(name), self.service.limits.schema_bytes)
        self.tools, messages = tool_calls.Tools(request), tool_calls.for_template(given)
        self.sent = [0] * _MOST_CHOICES  # characters of each choice
        self.held: set[int] = set()  # the choices that may have begun a call
        if self.tools.is_forced:
            options["json_schema"] = self.tools.schema_of_a_call()
        options["template_variables"] = field(request, "chat_template_kwargs", dict, {})
        if template and not template.knows_tools:
            return [tool_calls.in_words(messages, self.tools)]
        options["tools"] = self.tools.listed or None
        return [messages]

    def choice(self, number: int, done: Completion) -> dict[str, Any]:
        words, calls = self.tools.calls_in(done.text)
        message = {"role": "assistant", "content": words} | (
            {"content": words or None, "tool_calls": calls} if calls else {}
        )
        reason = "tool_calls" if calls else done.finish_reason
        return {"message": message, "logprobs": self.scores(number, done.tokens), "finish_reason": reason}

    def deltas(self, number: int, news: Token | Completion | None) -> list[dict[str, Any]]:
        def delta(content: dict[str, Any], scores: Any = None, reason: str | None = None) -> dict[str, Any]:
            return {"delta": content, "logprobs": scores, "finish_reason": reason}

        if news is None:
            return [delta({"role": "assistant", "content": ""})]
        if isinstance(news, Token):
            text = "" if number in self.held else news.text
            if self.tools.schemas and (start := tool_calls.MAY_BEGIN_A_CALL.search(text)):
                text = text[: start.start()]
                self.held.add(number)
            self.sent[number] += len(text)
            return [delta({"content": text}, self.scores(number, [news]))] if text or news.logprob is not None else []
        words, calls = self.tools.calls_in(news.text)
        rest = [delta({"content": words[self.sent[number] :]})] if words[self.sent[number] :] else []
        rest += [delta({"tool_calls": [{"index": place} | call]}) for place, call in enumerate(calls)]
        return [*rest, delta({}, None, "tool_calls" if calls else news.finish_reason)]

    def scores(self, number: int, tokens: Sequence[Token]) -> dict[str, Any] | None:
        if self.logprobs() is None:
            return None
        others = ([self.scored(*pair) for pair in token.top_logprobs.items()] for token in tokens)
        return {"content": [self.scored(token.id, token.logprob) | {"top_logprobs": next(others)} for token in tokens]}


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
