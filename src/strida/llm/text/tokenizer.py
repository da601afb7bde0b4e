"""A tokenizer of the `tokenizers` library, and the bytes that each of its tokens stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from strida.errors import InputError, ModelError, UnsupportedError, how_to_install

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a visible byte as itself, and number the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}


class Tokenizer:
    def __init__(self, description: str, origin: str) -> None:
        """`description` is in the format of tokenizer.json."""
        try:
            import tokenizers
        except ImportError as error:
            raise UnsupportedError(f"text needs the tokenizers library; {how_to_install('llm')}") from error
        try:
            library: Any = tokenizers.Tokenizer.from_str(description)
            if tokenizers.__version__.startswith("0."):  # which transformers asks for, so both must work
                library.no_padding()
                library.no_truncation()
                added = library.get_added_tokens_decoder()
            else:
                library.padding = library.truncation = None
                library = library.compile()
                added = library.added_tokens
        except Exception as error:  # the older library raises nothing more specific
            raise ModelError(f"the tokenizer in {origin} is invalid: {error}") from error
        self._library = library
        self.special: dict[str, int] = {token.content: number for number, token in added.items() if token.special}

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """`framed` adds the tokens that the model expects around a text, such as one that begins it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from None
        return list(self._library.encode(text, add_special_tokens=framed).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        spelt = [token for token in tokens if self.spell(token)]
        return b"".join(self.spell(token, first=not n) for n, token in enumerate(spelt)).decode(errors="replace")

    def find(self, name: str) -> int | None:
        token: int | None = self._library.token_to_id(name)
        return token

    def spell(self, token: int, *, first: bool = False) -> bytes:
        """What a token adds to a text, which may be part of a character. A special or unknown token adds nothing.

        SentencePiece drops the space before the `first` word.
        """
        if (name := self._library.id_to_token(token)) is None or name in self.special:
            return b""
        alone: str = self._library.decode([token])
        if "\ufffd" in alone:
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        later: str = alone if first else self._library.decode([token, token])[len(alone) :]
        return later.encode()
