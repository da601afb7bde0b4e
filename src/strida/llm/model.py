"""A loaded language model: prompts in, replies out."""

from __future__ import annotations

from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, overload

from strida.errors import InputError, UnsupportedError
from strida.lazy import lazy
from strida.llm.generation.batch import Batch
from strida.llm.generation.options import Options, Settings, is_whole, settle
from strida.llm.generation.reply import Reply
from strida.llm.generation.request import Request
from strida.llm.sequence import Decoder, Sequence
from strida.llm.text.assets import Assets
from strida.llm.text.streaming import TextStream

if TYPE_CHECKING:
    from strida.llm.generation.schema import SchemaCompiler
    from strida.runtime.model import Model

Messages: TypeAlias = abc.Sequence[Mapping[str, Any]]
Ids: TypeAlias = abc.Sequence[int]
Prompt: TypeAlias = str | Messages | Ids


class LanguageModel:
    """What `strida.llm.load` returns. Calls from several threads decode together, as one batch."""

    def __init__(self, decoder: Decoder, assets: Assets) -> None:
        self._decoder, self._assets, self._batch = decoder, assets, Batch(decoder)

    def __repr__(self) -> str:
        return f"<strida.llm.LanguageModel with a vocabulary of {self.vocabulary} and a context of {self.context}>"

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._decoder.context

    @property
    def vocabulary(self) -> int:
        """The number of logits."""
        return self._decoder.vocabulary

    @property
    def has_chat_template(self) -> bool:
        return self._assets.template is not None

    def prepare(self, *, batches: bool = False) -> None:
        """Compiles all that a conversation needs; with `batches`, also what several requests at once do."""
        self._decoder.prepare(batches)

    def sequence(self) -> Sequence:
        """An empty key/value cache, for working with logits directly."""
        return self._decoder.sequence()

    def encode(
        self,
        prompt: str | Messages,
        *,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that `generate` makes of this prompt."""
        return self._encode(_plain(prompt), settle({"tools": tools, "template_variables": template_variables}, {}))

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of token ids, without the special ones."""
        return self._assets.tokenizer_for("decoding").decode(self._checked(_plain(tokens), "the list"))

    @overload
    def generate(self, prompt: str | Messages, **options: Unpack[Options]) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Ids, **options: Unpack[Options]) -> list[int]: ...
    @overload
    def generate(self, prompt: abc.Sequence[Prompt], **options: Unpack[Options]) -> list[Any]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Any:
        """The reply: text for text or chat messages, and token ids for token ids. A list of prompts makes a batch."""
        prompt, settings = _plain(prompt), self._settle_plain(options)
        several = _is_batch(prompt)
        prompts = [_plain(each) for each in prompt] if several else [prompt]
        replies = [self._reply(each, settings) for each in prompts]
        requests = [Request(self._batch, reply) for reply in replies]
        try:
            completions = [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()
        results = [
            [token.id for token in completion.tokens] if _is_ids(each) else completion.text
            for each, completion in zip(prompts, completions, strict=True)
        ]
        return results if several else results[0]

    @overload
    def stream(self, prompt: str | Messages, **options: Unpack[Options]) -> Iterator[str]: ...
    @overload
    def stream(self, prompt: Ids, **options: Unpack[Options]) -> Iterator[int]: ...
    def stream(self, prompt: Any, **options: Unpack[Options]) -> Iterator[Any]:
        """What `generate` gives for one prompt, in pieces as they come. Leaving the loop ends the reply."""
        prompt = _plain(prompt)
        reply = self._reply(prompt, self._settle_plain(options))  # now, so that a bad prompt fails at the call

        def pieces() -> Iterator[str | int]:
            request = Request(self._batch, reply)
            try:
                if _is_ids(prompt):
                    yield from (token.id for token in request)
                else:
                    yield from (token.text for token in request if token.text)
            finally:
                request.cancel()

        return pieces()

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Adds a prompt to the batch and returns at once. The request gives tokens, log-probabilities and counts."""
        settings = settle(options, self._assets.defaults)
        return Request(self._batch, self._reply(_plain(prompt), settings, with_text=True))

    def _settle_plain(self, options: Options) -> Settings:
        if options.get("logprobs") is not None:
            raise InputError("log-probabilities come with a request: model.submit(prompt, logprobs=...).result()")
        return settle(options, self._assets.defaults)

    def _reply(self, prompt: str | list[Any], settings: Settings, *, with_text: bool = False) -> Reply:
        ids = self._checked(self._encode(prompt, settings), "the prompt")
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) >= self.context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, which leaves no room for a reply in a context of {self.context:,}"
            )
        self._checked(list(settings.logit_bias), "logit_bias")
        ends = self._checked([stop for stop in settings.stop if is_whole(stop)], "stop")
        if not settings.ignore_eos:
            ends += self._assets.end_tokens
        strings = [stop for stop in settings.stop if isinstance(stop, str)]
        tokenizer = text = None
        if strings or not _is_ids(prompt):
            tokenizer = self._assets.tokenizer_for("a stop string")
        elif with_text:
            with suppress(UnsupportedError):  # ids work whatever the tokenizer
                tokenizer = self._assets.tokenizer
        if tokenizer:
            ends += [tokenizer.special[string] for string in strings if string in tokenizer.special]
            begins = _is_messages(prompt) and prompt[-1]["role"] != "assistant"  # type: ignore[index]
            text = TextStream(tokenizer, strings, continues=not begins and any(map(tokenizer.spell, reversed(ids))))
        constraint = None if settings.json_schema is None else self._schemas.compile(settings.json_schema)
        return Reply(ids, settings, self.context - len(ids), frozenset(ends), text, constraint)

    def _encode(self, prompt: str | list[Any], settings: Settings) -> list[int]:
        if isinstance(prompt, list) and _is_messages(prompt):
            tokenizer = self._assets.tokenizer_for("a chat")
            if self._assets.template is None:
                raise InputError("the model has no chat template, so its prompts must be text or token ids")
            text = self._assets.template.render(prompt, settings.tools, settings.template_variables)
            return tokenizer.encode(text, framed=False)
        if settings.tools or settings.template_variables:
            raise InputError("tools and template_variables go to the chat template, so the prompt must be messages")
        if isinstance(prompt, str):
            return self._assets.tokenizer_for("text").encode(prompt, framed=True)
        if not _is_ids(prompt):
            raise InputError(f"one prompt is text, a list of token ids or a list of messages, not {prompt!r:.200}")
        return prompt

    def _checked(self, tokens: Iterable[Any], place: str) -> list[int]:
        for token in tokens:
            if not is_whole(token) or not 0 <= token < self.vocabulary:
                raise InputError(f"{place} has {token!r:.200}, but token ids go from 0 to {self.vocabulary - 1}")
        return [int(token) for token in tokens]

    @lazy
    def _schemas(self) -> SchemaCompiler:
        from strida.llm.generation.schema import SchemaCompiler

        return SchemaCompiler(self._assets.tokenizer_for("json_schema"), self.vocabulary, self._assets.end_tokens)


def assets_of(model: LanguageModel) -> Assets:
    """This and the next three are the way in for serving and training."""
    return model._assets


def decoder_of(model: LanguageModel) -> Decoder:
    return model._decoder


def with_model(model: LanguageModel, compiled: Model) -> LanguageModel:
    return LanguageModel(Decoder(compiled, model.context, model.vocabulary), model._assets)


def example_tokens(model: LanguageModel, prompt: Any, reply: Any) -> tuple[list[int], int]:
    """Their tokens together, and the place of the first to be learnt. A reply in words ends as the model's do."""
    tokens = model._encode(_plain(prompt), Settings())
    first, assets = 1 if reply is None else len(tokens), model._assets
    if isinstance(reply, str):
        reply = [*assets.tokenizer_for("text").encode(reply, framed=False), *assets.end_of_turn]
    tokens = model._checked([*tokens, *(() if reply is None else _plain(reply))], "an example")
    if not 0 < first < len(tokens) <= model.context:
        raise InputError(
            f"an example needs from 2 to {model.context:,} tokens, with some to learn; one has {len(tokens):,}"
        )
    return tokens, first


def _plain(prompt: Any) -> str | list[Any]:
    """Arrays and tensors become lists."""
    plain = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(plain, str):
        return plain
    if isinstance(plain, Mapping | bytes | abc.Set) or not isinstance(plain, Iterable):
        raise InputError(f"expected text, a list of token ids or a list of messages, not {prompt!r:.200}")
    return list(plain)


def _is_ids(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, list) and all(map(is_whole, prompt))


def _is_messages(prompt: str | list[Any]) -> bool:
    return bool(prompt) and all(isinstance(item, Mapping) for item in prompt)


def _is_batch(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, list) and bool(prompt) and _is_prompt(prompt[0])


def _is_prompt(item: Any) -> bool:
    return isinstance(item, str | list | tuple | range) or getattr(item, "ndim", 0) > 0
