"""The command `chat`."""

from __future__ import annotations

import json
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from strida.cli import options, terminal
from strida.errors import InputError

if TYPE_CHECKING:
    from strida.llm.model import LanguageModel

_CLEAR = "/clear"
_REPLY_SHARE = 8  # old turns are forgotten once less than this part of the context is left for the reply


def chat(
    source: Annotated[str, Argument(metavar="MODEL", help="A folder, hf://owner/repo, or a GGUF or ONNX file.")],
    prompt: Annotated[str | None, Argument(help="Answer this and exit. Without it, each line is a turn.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Of each reply.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="By default the model's, as are the next four.")] = None,
    top_k: Annotated[int | None, Option(min=0)] = None,
    top_p: Annotated[float | None, Option(min=0, max=1)] = None,
    min_p: Annotated[float | None, Option(min=0, max=1)] = None,
    repetition_penalty: Annotated[float | None, Option(min=0.01)] = None,
    seed: Annotated[int | None, Option(help="For replies that can be repeated.")] = None,
    weights: options.Weights = None,
    context: options.Context = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    precision: options.AnyPrecision = None,
    as_json: Annotated[bool, Option("--json", help="Print each reply as one line of JSON, once it ends.")] = False,
) -> None:
    """Talk to a language model."""
    settings = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    with terminal.progress_shown():
        model = options.load_language_model(source, weights, context, device, threads, precision)
        model.encode("")  # builds the tokenizer, or says why it cannot, before the wait for the compiler
        conversation = _Conversation(model, system, settings, as_json)
        model.prepare()
    if prompt is not None:
        conversation.answer(prompt)
        return
    for line in _lines():
        if line.strip() == _CLEAR:
            conversation.turns.clear()
        elif not sys.stdin.isatty():
            conversation.answer(line)
        else:
            try:
                conversation.answer(line)
            except InputError as error:
                terminal.note(f"error: {error}")
            except KeyboardInterrupt:
                pass
            print()


class _Conversation:
    def __init__(self, model: LanguageModel, system: str | None, settings: dict[str, Any], as_json: bool) -> None:
        self._model, self._settings, self._as_json = model, settings, as_json
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []
        if not model.has_chat_template:
            if system is not None:
                raise InputError("the model has no chat template, so it takes no system message")
            terminal.note("The model has no chat template, so it continues each text by itself.")

    def answer(self, text: str) -> None:
        """A reply that is interrupted stays in the conversation as far as it came."""
        question = {"role": "user", "content": text}
        prompt = self._fitted(question) if self._model.has_chat_template else text
        request, reply = self._model.submit(prompt, **self._settings), ""
        try:
            for token in request:
                reply += token.text
                self._show(token.text)
        finally:
            request.cancel()
            self._show("\n")
            if reply:
                self.turns += [question, {"role": "assistant", "content": reply}]
        completion = request.result()
        if self._as_json:
            print(json.dumps(vars(completion) | {"tokens": [token.id for token in completion.tokens]}), flush=True)
        elif completion.finish_reason == "length":
            terminal.note("The reply was cut short by the limit on its length, or by the end of the context.")

    def _show(self, text: str) -> None:
        if not self._as_json:
            print(_harmless(text), end="", flush=True)

    def _fitted(self, question: dict[str, str]) -> list[dict[str, str]]:
        room = self._model.context - self._model.context // _REPLY_SHARE
        while True:
            messages = [*self._opening, *self.turns, question]
            if not self.turns or len(self._model.encode(messages)) <= room:
                return messages
            if len(self._model.encode([*self._opening, question])) >= self._model.context:
                return [*self._opening, question]  # which is refused, so nothing need be forgotten
            # Half at once, since forgetting any means computing the rest again.
            del self.turns[: (len(self.turns) + 2) // 4 * 2]
            terminal.note("The context is full, so the oldest turns are forgotten.")


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin if line.strip())
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history, on the systems that have it)
    terminal.note(f"Ctrl-C stops a reply, {_CLEAR} starts anew, and Ctrl-C or Ctrl-D at the prompt leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input("> ")).strip():
                yield line
    print()


def _harmless(text: str) -> str:
    """Keeps lines, tabs and the invisible marks that scripts and emoji need, but nothing that steers the terminal."""
    return "".join(
        terminal.printable(letter) if unicodedata.category(letter) == "Cc" and letter not in "\n\t" else letter
        for letter in text
    )
