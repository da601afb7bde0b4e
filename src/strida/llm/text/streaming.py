"""Turns tokens into text as they come. A token can end within a character, and a stop string can span tokens."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from strida.llm.text.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], *, continues: bool) -> None:
        """A text that `continues` another keeps the space before its first word."""
        self._tokenizer, self._stops, self._begun = tokenizer, stops, continues
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain to be part of the result."""
        spelling = self._tokenizer.spell(token, first=not self._begun)
        self._begun = self._begun or bool(self._tokenizer.spell(token))
        text = self._held + self._characters.decode(spelling)
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            # The one that ends first, so that the result does not depend on where the tokens end.
            self._held, self.stopped = "", True
            return text[: min(found)[1]]
        doubtful = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        certain = next(doubtful, len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back in case it began a stop string. An unfinished character is dropped."""
        return self._held
