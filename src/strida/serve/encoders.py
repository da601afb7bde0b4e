"""Embeds texts with a sentence-transformers folder: its tokenizer, its ONNX encoder and its pooling."""

from __future__ import annotations

import asyncio
import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from strida.api import Options, load
from strida.errors import InputError, ModelError, UnsupportedError
from strida.ir.dtypes import Array
from strida.llm.text.tokenizer import Tokenizer
from strida.serve.fields import field, refuse_option
from strida.serve.limits import Limits
from strida.serve.service import Abandoned, Batcher, Job, Service
from strida.tuning import EMBEDDING_BATCH_TOKENS, EMBEDDING_PADDING

ENCODERS = "model.onnx", "onnx/model.onnx"
SETTINGS = "tokenizer.json", "modules.json", "sentence_bert_config.json", "config.json", "*Pooling/config.json"

_TOKEN_INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
_MODULES = "Transformer", "Pooling", "Normalize"
# By their names in the settings, in the order in which several are joined.
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls_token": lambda rows: rows[0],
    "max_tokens": lambda rows: rows.max(0),
    "mean_tokens": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean_tokens": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}
_CHARACTERS_PER_TOKEN = 32  # more than any text has, so a longer one is refused unread
_QUICK_TEXT = 4096  # characters that are tokenized sooner than a thread takes over


class EncoderService(Service):
    def __init__(self, name: str, limits: Limits, folder: Path, file: Path, **options: Unpack[Options]) -> None:
        super().__init__(name, limits)
        self.tokenizer = Tokenizer((folder / "tokenizer.json").read_text("utf-8-sig"), str(folder))
        self.model, self.batcher = load(file, **options), Batcher(self._choose, self._run)
        if odd := [x.name for x in self.model.inputs if x.name not in _TOKEN_INPUTS or len(x.shape or ()) != 2]:
            raise UnsupportedError(f"{name}: an encoder takes {', '.join(_TOKEN_INPUTS)}, and not {odd[0]!r}")
        if not all(isinstance(size, str) for x in self.model.inputs for size in x.shape or ()):
            raise UnsupportedError(f"{name}: export the encoder with an open batch and an open length")
        modules = {x["type"].rpartition(".")[2]: x["path"] for x in settings_in(folder / "modules.json") or ()}
        if odd := [kind for kind in modules if kind not in _MODULES]:
            raise UnsupportedError(f"{name}: the module {odd[0]} in {folder / 'modules.json'} is not supported")
        self.normalizes = "Normalize" in modules
        self.poolings = _poolings(settings_in(folder / modules.get("Pooling", "1_Pooling") / "config.json"))
        own, config = (settings_in(folder / each) for each in ("sentence_bert_config.json", "config.json"))
        self.longest: int = own.get("max_seq_length") or min(config.get("max_position_embeddings", 512), 512)
        self.lowers, self.vocabulary = own.get("do_lower_case", False), config.get("vocab_size", 2**31)
        self.is_masked = any(x.name == "attention_mask" for x in self.model.inputs)

    def prepare(self) -> None:
        sizes: dict[Any, range] = {}
        for batch, length in (info.shape or () for info in self.model.inputs):
            sizes |= {batch: range(1, self.limits.rows + 1), length: range(self.longest, 0, -1)}
        # Some exporters name each input's sizes apart, although they are always equal.
        for batch, length in [(b, n) for b in (1, 2) for n in (1, 2)] if len(sizes) > 2 else ():
            self._run([[0] * length] * batch, None)
        if len(sizes) == 2:
            self.model.prepare(**sizes)

    async def embeddings(self, request: dict[str, Any]) -> dict[str, Any]:
        given, form = field(request, "input", (str, list)), field(request, "encoding_format", str, "float")
        texts = [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
        dimensions, truncates = field(request, "dimensions", int, None), field(request, "truncate", bool, False)
        if form not in ("float", "base64"):
            refuse_option("encoding_format")
        if not 0 < len(texts) <= self.limits.texts:
            raise InputError(f'"input" must have from 1 to {self.limits.texts:,} texts')

        def tokenized() -> list[list[int]]:
            return [self._tokens(text, truncates) for text in texts]

        with self.admitted():
            is_quick = all(isinstance(text, str) for text in texts) and sum(map(len, texts)) < _QUICK_TEXT
            rows = tokenized() if is_quick else await asyncio.to_thread(tokenized)
            vectors = np.stack(await self.batcher.results(rows)).astype("<f4")
        if dimensions is not None and not 0 < dimensions <= vectors.shape[1]:
            raise InputError(f'"dimensions" must be from 1 to {vectors.shape[1]}')
        vectors = vectors[:, :dimensions]
        if self.normalizes:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        self.prompt_tokens += (count := sum(map(len, rows)))
        listed = vectors.tolist() if form == "float" else [base64.b64encode(x.tobytes()).decode() for x in vectors]
        data = [{"object": "embedding", "index": number, "embedding": x} for number, x in enumerate(listed)]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return {"object": "list", "data": data, "model": self.name, "usage": usage}

    def _tokens(self, text: Any, truncates: bool) -> list[int]:
        """Truncation keeps the last token, which closes the text."""
        if isinstance(text, str):
            most = _CHARACTERS_PER_TOKEN * self.longest
            if len(text) > most and not truncates:
                raise InputError(f"a text has {len(text):,} characters, and {self.name} takes {self.longest} tokens")
            text = text[:most].strip()
            text = self.tokenizer.encode(text.lower() if self.lowers else text, framed=True)
        if not (isinstance(text, list) and text and all(type(x) is int and 0 <= x < self.vocabulary for x in text)):
            raise InputError(f'"input" must hold texts or lists of this model\'s token ids, not {text!r:.100}')
        if len(text) > self.longest and not truncates:
            raise InputError(f'a text has {len(text):,} tokens, and {self.name} takes {self.longest}; see "truncate"')
        return text if len(text) <= self.longest else [*text[: self.longest - 1], text[-1]]

    def _choose(self, jobs: list[Job[list[int]]]) -> list[Job[list[int]]]:
        """The texts nearest in length to the oldest, until more would be mostly padding or leave the cache."""
        batch, tokens, longest = list[Job[list[int]]](), 0, 0
        for job in sorted(jobs, key=lambda job: abs(len(job.work) - len(jobs[0].work)))[: self.limits.rows]:
            tokens, longest = tokens + len(job.work), max(longest, len(job.work))
            padded = longest * (len(batch) + 1)
            if batch and (padded > EMBEDDING_BATCH_TOKENS or padded - tokens > EMBEDDING_PADDING * self.is_masked):
                break
            batch.append(job)
        return batch

    def _run(self, rows: list[list[int]], stop: Abandoned | None) -> list[Array]:
        positions = np.broadcast_to(np.arange(longest := max(map(len, rows))), (len(rows), longest))
        mask, ids = positions < np.array([[len(row)] for row in rows]), np.zeros_like(positions)
        ids[mask] = np.concatenate(rows)
        given = dict(zip(_TOKEN_INPUTS, (ids, mask, np.zeros_like(ids), positions), strict=True))
        outputs = self.model.run(
            {x.name: given[x.name].astype(x.dtype, order="C") for x in self.model.inputs}, stop=stop
        )
        if (hidden := next((y for y in outputs.values() if y.ndim == 3), None)) is None:
            return list(next(iter(outputs.values())))  # the export does its own pooling
        states = (each[: len(row)].astype(np.float32) for each, row in zip(hidden, rows, strict=True))
        return [np.concatenate([_POOLINGS[name](each) for name in self.poolings]) for each in states]


def settings_in(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path} is not JSON: {error}") from error


def _poolings(settings: dict[str, Any]) -> list[str]:
    """Newer folders name them in a list, by their first words; older ones have a flag for each."""
    modes = settings.get("pooling_mode") or []
    short = {name.removesuffix("_tokens").removesuffix("_token"): name for name in _POOLINGS} | {
        x: x for x in _POOLINGS
    }
    named = [modes] if isinstance(modes, str) else modes
    if odd := [mode for mode in named if mode not in short]:
        raise UnsupportedError(f"the pooling {odd[0]!r} is not supported")
    flagged = [name for name in _POOLINGS if settings.get(f"pooling_mode_{name}")]
    return [short[mode] for mode in named] or flagged or ["mean_tokens"]
