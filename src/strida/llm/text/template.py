"""Renders chat templates as transformers does. They come with models, so they run in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from strida.errors import InputError, ModelError, UnsupportedError, how_to_install

try:
    from jinja2 import Template, TemplateSyntaxError, ext, nodes, parser, sandbox, utils
    from jinja2.exceptions import SecurityError
except ImportError as error:
    raise UnsupportedError(f"chat templates need Jinja; {how_to_install('llm')}") from error

_END_MARK = "\ue000end of the last message\ue000"


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        """`sources` has a "default", and may have a "tool_use". `token_names` has such variables as `bos_token`."""
        self._sources, self._token_names = sources, token_names
        self._compiled: dict[str, Template] = {}
        self.knows_tools = any("tools" in source for source in sources.values())

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        """Up to where the assistant goes on: in a new turn, or in the last message if that is the assistant's."""
        plain = [_with_plain_content(message) for message in messages]
        if unfinished := is_unfinished(plain):
            plain[-1]["content"] += _END_MARK
        template = self._template("tool_use" if tools and "tool_use" in self._sources else "default")
        values = {**self._token_names, "documents": None, "add_generation_prompt": not unfinished, **variables}
        try:
            text = template.render(values | {"messages": plain, "tools": tools})
        except SecurityError as error:
            raise ModelError(f"the chat template does what the sandbox forbids: {error}") from error
        except Exception as error:  # a template can raise whatever Python's operators do
            raise InputError(f"the chat template refuses these messages: {error}") from error
        return text.partition(_END_MARK)[0]

    def _template(self, name: str) -> Template:
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._sources[name])
            except TemplateSyntaxError as error:
                raise ModelError(f"the chat template is invalid at line {error.lineno}: {error.message}") from error
        return self._compiled[name]


def is_unfinished(messages: Sequence[Mapping[str, Any]]) -> bool:
    last = messages[-1]
    return last.get("role") == "assistant" and bool(last.get("content")) and not last.get("tool_calls")


def _with_plain_content(message: Mapping[str, Any]) -> dict[str, Any]:
    """Content may be a list of parts, as OpenAI's interface has it, but most templates know only strings."""
    content = message.get("content")
    if not isinstance(message.get("role"), str) or not (content is not None or message.get("tool_calls")):
        raise InputError(f'a message needs a "role" and a "content", and this one has {dict(message)!r:.200}')
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        if other := [part.get("type") for part in content if not isinstance(part.get("text"), str)]:
            raise UnsupportedError(f"a message can hold only text, not a part of type {other[0]!r}")
        content = "".join(part["text"] for part in content)
    if message["role"] != "tool" and not isinstance(content, str | None):
        raise InputError(f"a message's content must be text, not {content!r:.200}")
    return {**message, "content": "" if content is None else content}


def _environment() -> sandbox.ImmutableSandboxedEnvironment:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        # Functions in place of the classes, whose methods could change the caller's objects.
        dict=lambda *pairs, **items: dict(*pairs, **items),
        namespace=lambda *pairs, **items: _Namespace(dict(*pairs, **items)),
    )
    return environment


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(utils.Namespace):
    """Jinja's own would let a template supply the special attributes that Python looks up."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__()
        for name, value in items.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts the keys and escapes HTML, which the models never saw."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
