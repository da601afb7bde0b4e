"""What comes with a model's weights: its tokenizer, its chat template and its settings for generating.

Each is read when it is first needed, so a model that has none of them still works on token ids.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strida.errors import InputError, ModelError
from strida.lazy import lazy
from strida.llm.text.gguf_vocabulary import GgufVocabulary
from strida.llm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from strida.llm.text.template import ChatTemplate

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_GGUF_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in _SAMPLING[1:]
}


class Assets(ABC):
    @staticmethod
    def from_folder(folder: Path) -> Assets:
        """As transformers, optimum or onnxruntime-genai writes it."""
        return _Folder(Path(folder))

    @staticmethod
    def from_gguf(metadata: Mapping[str, Any]) -> Assets:
        return _Gguf(metadata)

    @lazy
    def tokenizer(self) -> Tokenizer | None:
        return self._read_tokenizer()

    @lazy
    def template(self) -> ChatTemplate | None:
        if "default" not in (sources := self._read_templates()):
            return None
        from strida.llm.text.template import ChatTemplate

        return ChatTemplate(sources, self._read_token_names())

    @lazy
    def end_tokens(self) -> frozenset[int]:
        """Those with which the model ends a text or a turn."""
        return frozenset(self._read_end_tokens())

    @lazy
    def end_of_turn(self) -> list[int]:
        """The one of those that the chat template writes, or else the first. It is empty if there are none."""
        tokens, sources = self._read_end_tokens(), "".join(self._read_templates().values())
        special = {token: text for text, token in self.tokenizer.special.items()} if self.tokenizer else {}
        return [*(token for token in tokens if special.get(token, "\0") in sources), *tokens][:1]

    @lazy
    def defaults(self) -> Mapping[str, Any]:
        """The options of `generate` that the model's makers recommend."""
        return {name: value for name, value in self._read_defaults().items() if value is not None}

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{purpose} needs a tokenizer, and {self._lack()}; only token ids work without one")
        return self.tokenizer

    @abstractmethod
    def _lack(self) -> str: ...
    @abstractmethod
    def _read_tokenizer(self) -> Tokenizer | None: ...
    @abstractmethod
    def _read_templates(self) -> dict[str, str]: ...
    @abstractmethod
    def _read_token_names(self) -> dict[str, str]: ...
    @abstractmethod
    def _read_end_tokens(self) -> list[int]: ...
    @abstractmethod
    def _read_defaults(self) -> dict[str, Any]: ...


class _Folder(Assets):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _lack(self) -> str:
        return f"{self._folder} has no tokenizer.json"

    def _read_tokenizer(self) -> Tokenizer | None:
        description = self._text("tokenizer.json")
        return None if description is None else Tokenizer(description, str(self._folder / "tokenizer.json"))

    def _read_templates(self) -> dict[str, str]:
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        if found := {name: text for name, file in files.items() if (text := self._text(file))}:
            return found
        given = self._tokenizer_config.get("chat_template") or self._json("chat_template.json").get("chat_template")
        match given:
            case None:
                return {}
            case str():
                return {"default": given}
            case list() if all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in given):
                return {str(entry.get("name")): entry["template"] for entry in given}
        raise ModelError(f"the chat_template in {self._folder} is neither text nor a list of named templates")

    def _read_token_names(self) -> dict[str, str]:
        entries = [*self._json("special_tokens_map.json").items(), *self._tokenizer_config.items()]
        names = ((key, value.get("content") if isinstance(value, dict) else value) for key, value in entries)
        return {key: name for key, name in names if key.endswith("_token") and isinstance(name, str)}

    def _read_end_tokens(self) -> list[int]:
        config = self._json("config.json")
        places = (self._json("generation_config.json"), self._genai("model"), config, config.get("text_config"))
        listed = (place.get("eos_token_id") for place in places if isinstance(place, dict))
        given: Any = next((tokens for tokens in listed if tokens is not None), [])
        tokens = given if isinstance(given, list) else [given]
        if not all(isinstance(token, int) for token in tokens):
            raise ModelError(f"the eos_token_id in {self._folder} is {given!r}, which is no token id or list of them")
        # A model that was tuned to chat often names the end of a turn only in its tokenizer's settings.
        name = self._read_token_names().get("eos_token")
        named = self.tokenizer.find(name) if name and self.tokenizer else None
        return tokens if named is None else [*tokens, named]

    def _read_defaults(self) -> dict[str, Any]:
        settings = self._json("generation_config.json") or self._genai("search")
        always = {
            "repetition_penalty": settings.get("repetition_penalty"),
            "max_tokens": settings.get("max_new_tokens"),
        }
        if not settings.get("do_sample"):
            return always
        return (
            always | {"temperature": 1.0} | {key: settings[key] for key in _SAMPLING if settings.get(key) is not None}
        )

    @lazy
    def _tokenizer_config(self) -> dict[str, Any]:
        return self._json("tokenizer_config.json")

    def _genai(self, section: str) -> dict[str, Any]:
        settings = self._json("genai_config.json").get(section)
        return settings if isinstance(settings, dict) else {}

    def _json(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{self._folder / name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self._folder / name} does not hold a JSON object")
        return content

    def _text(self, name: str) -> str | None:
        try:
            return (self._folder / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"cannot read {self._folder / name}: {error}") from error


class _Gguf(Assets):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._vocabulary = metadata, GgufVocabulary(metadata)

    def _lack(self) -> str:
        return "the GGUF file has none"

    def _read_tokenizer(self) -> Tokenizer | None:
        if not self._vocabulary.tokens:
            return None
        return Tokenizer(json.dumps(self._vocabulary.describe(), check_circular=False), "the GGUF file")

    def _read_templates(self) -> dict[str, str]:
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return {name: text for name, key in keys.items() if isinstance(text := self._metadata.get(key), str)}

    def _read_token_names(self) -> dict[str, str]:
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        found = {name: self._vocabulary.token_for(role) for name, role in roles.items()}
        return {name: self._vocabulary.tokens[token] for name, token in found.items() if token is not None}

    def _read_end_tokens(self) -> list[int]:
        return self._vocabulary.end_tokens()

    def _read_defaults(self) -> dict[str, Any]:
        return {name: self._metadata.get(f"general.sampling.{key}") for name, key in _GGUF_SAMPLING.items()}
