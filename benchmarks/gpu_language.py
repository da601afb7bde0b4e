"""Tokens a second on a GPU, for a decoder of Llama-3.2-1B's shape with random weights."""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np

from strida.api import model_of
from strida.llm.architecture import Architecture, Layer, Rotary, Weight
from strida.llm.decoder import decoder_graph
from strida.llm.model import LanguageModel
from strida.llm.proposing import with_proposals
from strida.llm.sequence import Decoder
from strida.llm.text.assets import Assets

WIDTH, HIDDEN, KV_WIDTH, LAYERS, VOCABULARY = 2048, 8192, 512, 16, 128256
SHAPES = {
    "query": (WIDTH, WIDTH), "key": (KV_WIDTH, WIDTH), "value": (KV_WIDTH, WIDTH), "attention_output": (WIDTH, WIDTH),
    "gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN),
}  # fmt: skip
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def matrix(kind: str, rows: int, depth: int, rng: np.random.Generator) -> Weight:
    if kind == "fp16":
        return Weight(np.resize((rng.standard_normal(1_000_003) / depth**0.5).astype("f2"), (rows, depth)))
    blocks = rng.integers(0, 256, (rows, depth // 32, BLOCK_BYTES[kind]), np.uint8)
    blocks[..., :2] = np.array([(0.2 if kind == "q4_0" else 0.01) / depth**0.5], "<f2").view(np.uint8)
    return Weight(blocks.reshape(rows, -1), f"gguf:{kind}")


def random_model(kind: str, device: str) -> LanguageModel:
    rng, ones = np.random.default_rng(0), Weight(np.ones(WIDTH, "f4"))
    weights = {"embedding": matrix(kind, VOCABULARY, WIDTH, rng), "norm": ones}
    for layer in range(LAYERS):
        weights |= {f"{layer}.{name}": matrix(kind, *shape, rng) for name, shape in SHAPES.items()}
        weights |= {f"{layer}.attention_norm": ones, f"{layer}.mlp_norm": ones}
    layers = (Layer(Rotary(tuple(500_000 ** -(pair / 32) for pair in range(32)))),) * LAYERS
    settings = Architecture(VOCABULARY, 8192, 32, 8, 64, layers, attention_scale=1 / 8, norm_epsilon=1e-5)
    graph = with_proposals(decoder_graph(settings, weights, np.dtype("f2")))
    model = model_of(graph, {"device": device, "precision": "fp16"})
    return LanguageModel(Decoder(model, settings.context, VOCABULARY), Assets.from_gguf({}))


def rates(model: LanguageModel, depth: int, seed: int, count: int = 128) -> tuple[float, float]:
    """Of a new prompt of `depth` tokens, and of sampling `count` more."""
    prompt, start = np.random.default_rng(seed).integers(VOCABULARY, size=depth).tolist(), time.perf_counter()
    times = [time.perf_counter() for _ in model.stream(prompt, max_tokens=count + 1, temperature=0.7, seed=seed)]
    return depth / (times[0] - start), count / (times[count] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["fp16", *BLOCK_BYTES])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    for kind in args.kinds:
        model = random_model(kind, args.device)
        for depth in (128, 2048):
            rounds = [rates(model, depth, depth + number) for number in range(5)]
            prompt, generating = map(statistics.median, zip(*rounds, strict=True))
            print(f"{kind}: a prompt of {depth} at {prompt:,.0f} tokens/s, then {generating:,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
