"""What choosing one token costs, in microseconds, for small and large vocabularies."""

from __future__ import annotations

import timeit

import numpy as np

from strida.llm.generation.options import Settings
from strida.llm.generation.sampling import choose

_VOCABULARIES = (49_152, 151_936, 262_144)
_CASES = {
    "greedy": Settings(),
    "temperature": Settings(temperature=0.8),
    "top-k and top-p": Settings(temperature=0.8, top_k=40, top_p=0.9),
    "top-p": Settings(temperature=0.8, top_p=0.9),
    "min-p": Settings(temperature=0.8, min_p=0.05),
}


def microseconds(vocabulary: int, settings: Settings) -> float:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(vocabulary, "float32") * 2.5
    logits[rng.integers(vocabulary, size=30)] += 12  # a model favours a few tokens
    return min(timeit.repeat(lambda: choose(logits, settings, 0.5), number=10, repeat=30)) / 10 * 1e6


def main() -> None:
    print(" " * 16 + "".join(f"{vocabulary:10,}" for vocabulary in _VOCABULARIES))
    for name, settings in _CASES.items():
        print(f"{name:16}" + "".join(f"{microseconds(vocabulary, settings):10.0f}" for vocabulary in _VOCABULARIES))


if __name__ == "__main__":
    main()
