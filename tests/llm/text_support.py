"""Small tokenizers, and a decoder in NumPy, for the tests of all that lies above logits."""

import itertools
import json
import zlib
from collections import Counter

import numpy as np

from strida.errors import Stopped
from strida.llm.model import LanguageModel
from strida.llm.prediction import Prediction
from strida.llm.text.assets import Assets

CORPUS = "the cat sat on the mat, and then the other cat said hello 12345 世界 😀      user assistant name age"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = 2
_SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
_HIDDEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
LETTERS = [chr(256 + _HIDDEN.index(byte)) if byte in _HIDDEN else chr(byte) for byte in range(256)]


def learn_merges(symbols, count):
    merges = []
    for _ in range(count):
        pair = Counter(itertools.pairwise(symbols)).most_common(1)[0][0]
        merges.append(pair)
        symbols = join(symbols, pair)
    return merges


def join(symbols, pair):
    joined = []
    for symbol in symbols:
        if joined and (joined[-1], symbol) == pair:
            joined[-1] += symbol
        else:
            joined.append(symbol)
    return joined


def _metadata(kind, pieces, types, **more):
    entries = {"model": kind, "tokens": _SPECIAL + pieces, "token_type": [2, 3, 3, 3, *types], **more}
    entries |= {"bos_token_id": 1, "eos_token_id": END}
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()} | {"tokenizer.chat_template": TEMPLATE}


def byte_level(pre="gpt-2", merges=None):
    """GGUF metadata, as is `sentencepiece`'s."""
    if merges is None:
        words = [[LETTERS[byte] for byte in f" {word}".encode()] for word in CORPUS.split()]
        merges = [pair for word in words for pair in learn_merges(word, len(word) // 2)]
    merges = list(dict.fromkeys(merges))
    pieces = list(dict.fromkeys([*LETTERS, *map("".join, merges)]))
    return _metadata("gpt2", pieces, [1] * len(pieces), pre=pre, merges=[" ".join(pair) for pair in merges])


def sentencepiece():
    text = CORPUS.replace(" ", "▁").replace("😀", "").replace("界", "")
    pieces = list(dict.fromkeys([*map("".join, learn_merges(list(text), 25)), *text]))
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    scores = [0.0] * 260 + [-float(rank) for rank in range(len(pieces))]
    return _metadata("llama", fallback + pieces, [6] * 256 + [1] * len(pieces), scores=scores)


class Decoder:
    """Its logits are a random function of all the tokens so far, or else they spell out `script` after any prompt."""

    def __init__(self, vocabulary, context=2000):
        self.vocabulary, self.context = vocabulary, context
        self.steps, self.script, self.before_step = [], None, lambda: None

    def prepare(self, batches):
        pass

    def sequence(self):
        return Sequence([])

    def logits(self, tokens):
        if self.script is not None:
            return np.eye(self.vocabulary, dtype="float32")[next(self.script, END)] * 9
        seed = zlib.crc32(np.array(tokens).tobytes())
        return np.random.default_rng(seed).standard_normal(self.vocabulary, "float32")

    def extend(self, batch, stop=None):
        self.before_step()
        if stop.is_set():
            raise Stopped("stopped")
        self.steps.append([len(each.tokens) for each in batch])
        for sequence, tokens, _ in batch:
            assert tokens and len(sequence) + len(tokens) <= self.context
            sequence.tokens = sequence.tokens + tokens
        return [Prediction(self.logits(each.sequence.tokens)[None].copy) for each in batch]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[len(prompt) :]


class Sequence:
    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return len(self.tokens)

    def truncate(self, length):
        self.tokens = self.tokens[:length]

    def fork(self):
        return Sequence(self.tokens)


def model_with(metadata, context=2000):
    """With a few more logits than tokens, as real models have."""
    decoder = Decoder(len(metadata.get("tokenizer.ggml.tokens", range(300))) + 5, context)
    return LanguageModel(decoder, Assets.from_gguf(metadata)), decoder


def write_files(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Assets.from_folder(folder)
