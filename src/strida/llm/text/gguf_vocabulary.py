"""Describes the tokenizer in a GGUF file's metadata in the format of tokenizer.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from strida.errors import ModelError, UnsupportedError
from strida.lazy import lazy

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"

# A file has room for fewer tokens that end a reply than many models have, so the others go by their names.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")


class _PreTokenizer(NamedTuple):
    """A file only names how its byte-level tokenizer splits text into words."""

    words: str
    lone_digits: bool = False  # are split off first
    whole_words: bool = False  # a word that is a token is never built by merges
    begins: bool = False  # whether a text starts with a token, unless the file says
    composed: bool = False  # Unicode's NFC comes first


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(number: str) -> str:
    return rf"(?i:{_ENDINGS})|{_LEADER}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEADER}{_UPPER}*{_LOWER}+{ending}|{_LEADER}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2": _PreTokenizer(_GPT2),
        "mpt olmo": _PreTokenizer(_GPT2, composed=True),
        "smollm starcoder refact": _PreTokenizer(_GPT2, lone_digits=True),
        "command-r": _PreTokenizer(_GPT2, lone_digits=True, composed=True),
        "llama-bpe llama3 llama-v3": _PreTokenizer(_by_letters(_THREE_DIGITS), whole_words=True, begins=True),
        "dbrx smaug-bpe": _PreTokenizer(_by_letters(_THREE_DIGITS)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer(_by_letters(_DIGIT), composed=True),
        "stablelm2": _PreTokenizer(_by_letters(_DIGIT)),
        "tekken": _PreTokenizer(_by_case(_DIGIT), whole_words=True, begins=True),
        "gpt-4o": _PreTokenizer(_by_case(_THREE_DIGITS, f"(?i:{_ENDINGS})?")),
    }.items()
    for name in names.split()
}


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata

    @lazy
    def tokens(self) -> list[str]:
        return self._array("tokens", str) or []

    def token_for(self, role: str) -> int | None:
        """The id of "bos", "eos" and the like. Some converters write one outside the vocabulary to mean none."""
        token = self._get(f"{role}_token_id")
        return (
            token if isinstance(token, int) and token >= 0 and (token < len(self.tokens) or not self.tokens) else None
        )

    def end_tokens(self) -> list[int]:
        found = [*map(self.token_for, ("eos", "eot", "eom")), *map(self._ids.get, _ENDS)]
        return [token for token in found if token is not None]

    def describe(self) -> dict[str, Any]:
        match self._get("model"):
            case "gpt2":
                parts, begins = self._byte_level()
            case "llama":
                parts, begins = self._sentencepiece(), True
            case other:
                raise UnsupportedError(f"the GGUF tokenizer {other!r} is not supported; 'gpt2' and 'llama' are")
        framing = self._framing(self._get("add_bos_token", begins), self._get("add_eos_token", False))
        return {"version": "1.0", "added_tokens": self._added_tokens(), "post_processor": framing, **parts}

    def _byte_level(self) -> tuple[dict[str, Any], bool]:
        name = self._get("pre")
        if not isinstance(name, str) or (pre := _PRE_TOKENIZERS.get(name)) is None:
            known = ", ".join(sorted(_PRE_TOKENIZERS))
            raise UnsupportedError(f"the GGUF pre-tokenizer {name!r} is not supported; these are: {known}")
        if (merges := self._array("merges", str)) is None:
            raise ModelError(f"the GGUF file lacks {_PREFIX}merges")
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        words = {"type": "Split", "pattern": {"Regex": pre.words}, "behavior": "Isolated", "invert": False}
        digits = [{"type": "Digits", "individual_digits": True}] if pre.lone_digits else []
        return {
            "normalizer": {"type": "NFC"} if pre.composed else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*digits, words, to_bytes]},
            "decoder": to_bytes,
            "model": {"type": "BPE", "vocab": self._ids, "merges": merges, "ignore_merges": pre.whole_words},
        }, pre.begins

    def _sentencepiece(self) -> dict[str, Any]:
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._get("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self.tokens[self._types.index(_UNKNOWN)] if _UNKNOWN in self._types else None
        fallback = {"byte_fallback": "<0x00>" in self._ids, "unk_token": unknown, "fuse_unk": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "vocab": self._ids, "merges": self._merges_by_score(), **fallback},
        }

    def _merges_by_score(self) -> list[str]:
        """SentencePiece joins whichever two neighbours make the piece with the best score."""
        scores = self._for_each_token("scores", float | int, 0.0)
        entries = zip(self.tokens, scores, self._types, strict=True)
        pieces = {piece: score for piece, score, kind in entries if kind == _NORMAL and " " not in piece}
        return [
            f"{piece[:cut]} {piece[cut:]}"
            for piece in sorted(pieces, key=pieces.__getitem__, reverse=True)
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]

    def _added_tokens(self) -> list[dict[str, Any]]:
        # The format has no place for the flag by which this family's markers swallow the white space after them.
        strips = self._metadata.get("general.architecture") == "phi3" and self._get("model") == "llama"
        flags = {"single_word": False, "lstrip": False, "normalized": False}
        return [
            {"id": token, "content": name, "special": kind != _USER_DEFINED, **flags}
            | {"rstrip": strips and name not in ("<unk>", "<s>", "<|endoftext|>")}
            for token, (name, kind) in enumerate(zip(self.tokens, self._types, strict=True))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and name and self._ids[name] == token
        ]

    def _framing(self, begins: bool, ends: bool) -> dict[str, Any]:
        bos, eos = self.token_for("bos") if begins else None, self.token_for("eos") if ends else None
        marks = {self.tokens[token]: token for token in (bos, eos) if token is not None}
        before, after = (
            [] if token is None else [{"SpecialToken": {"id": self.tokens[token], "type_id": 0}}]
            for token in (bos, eos)
        )
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, second, *after],
            "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in marks.items()},
        }

    @lazy
    def _ids(self) -> dict[str, int]:
        """The first of any tokens that are spelt alike."""
        return dict(zip(reversed(self.tokens), range(len(self.tokens) - 1, -1, -1), strict=True))

    @lazy
    def _types(self) -> list[int]:
        return self._for_each_token("token_type", int, _NORMAL)

    def _for_each_token(self, key: str, kind: Any, default: Any) -> list[Any]:
        values = self._array(key, kind) or [default] * len(self.tokens)
        if len(values) != len(self.tokens):
            raise ModelError(f"the GGUF file has {len(self.tokens)} tokens, but {len(values)} items in {_PREFIX}{key}")
        return values

    def _array(self, key: str, kind: Any) -> list[Any] | None:
        values = self._get(key)
        if values is not None and not (isinstance(values, list) and all(isinstance(item, kind) for item in values[:1])):
            raise ModelError(f"the GGUF file's {_PREFIX}{key} has the wrong type")
        return values

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(_PREFIX + key, default)
