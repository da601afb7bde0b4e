"""What `bench` measures of a language model."""

from __future__ import annotations

import random
import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from strida.errors import InputError
from strida.tools.progress import counted
from strida.tools.timing import check_runs

if TYPE_CHECKING:
    from strida.llm.model import LanguageModel

_PROMPT_TOKENS, _NEW_TOKENS, _RUNS = 512, 64, 3


@dataclass(frozen=True)
class TokenRates:
    """The rates are medians. The first run, which compiles, is no part of them."""

    prompt_tokens_per_second: float
    new_tokens_per_second: float  # of all the sequences together
    first: float  # seconds
    prompt_tokens: int
    new_tokens: int
    sequences: int
    runs: int


def measure(
    model: LanguageModel, prompt_tokens: int | None, new_tokens: int | None, sequences: int, runs: int | None, seed: int
) -> TokenRates:
    """Each run computes a made-up prompt, and then each sequence goes on from that prompt in its own way."""
    new_tokens = new_tokens or min(_NEW_TOKENS, max(model.context // 4, 1))
    prompt_tokens = prompt_tokens or min(_PROMPT_TOKENS, max(model.context // 2, 1))
    check_runs(runs := _RUNS if runs is None else runs)
    if prompt_tokens + new_tokens >= model.context:
        raise InputError(f"{prompt_tokens} + {new_tokens} tokens do not fit in a context of {model.context}")
    choices = random.Random(seed).choices

    def timed(prompts: list[list[int]], count: int) -> float:
        started = time.perf_counter()
        model.generate(prompts, max_tokens=count, temperature=0, ignore_eos=True)
        return time.perf_counter() - started

    times = []
    for run in counted("Timing", range(1 + runs)):
        # Its own first token, so that no run reuses another's prefix.
        prompt = [run % model.vocabulary, *choices(range(model.vocabulary), k=prompt_tokens - 1)]
        branches = [[*prompt, token] for token in choices(range(model.vocabulary), k=sequences)]
        times.append((timed([prompt], 1), timed(branches, new_tokens)))
    reading, writing = map(statistics.median, zip(*times[1:], strict=True))
    rates = prompt_tokens / reading, sequences * new_tokens / writing
    return TokenRates(*rates, sum(times[0]), prompt_tokens, new_tokens, sequences, runs)
