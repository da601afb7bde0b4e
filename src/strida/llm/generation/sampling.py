"""Chooses a token from logits. Vocabularies are large, so it makes few passes over them and sorts only candidates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from strida.errors import ModelError
from strida.ir.dtypes import Array
from strida.llm.generation.options import Settings
from strida.llm.prediction import Draw
from strida.tuning import SAMPLING_BLOCK

_COLDEST = 1e-6  # a lower temperature counts as 0, as dividing by it could overflow
_LEAST_EXPONENT = -80.0  # below about -87 the powers are subnormal, which is slow


def draw_for(settings: Settings, seed: int) -> Draw:
    if settings.temperature < _COLDEST:
        return Draw()
    return Draw(settings.temperature, settings.top_k, settings.top_p, settings.min_p, seed)


def choose(logits: Array, settings: Settings, uniform: float, proposal: int | None = None) -> int:
    """Applies the temperature, top-k, top-p and min-p in that order, and draws by `uniform`, which is in [0, 1).

    A `proposal` was drawn from the whole distribution, and stands if it is among the tokens that are kept.
    """
    best = int(logits.argmax())
    peak = float(logits[best])
    if not np.isfinite(peak):
        raise ModelError(f"no token can be chosen, as the largest logit is {peak}")
    if settings.temperature < _COLDEST:
        return best
    if 0 < settings.top_k < len(logits):
        tokens = likeliest(logits, settings.top_k)
    elif settings.min_p and settings.top_p == 1:
        tokens = np.flatnonzero(logits >= peak + settings.temperature * np.log(settings.min_p).item())
    else:
        tokens = None
    weights = _weights(logits if tokens is None else logits[tokens], peak, settings.temperature)
    if least := max(settings.min_p, _nucleus_floor(weights, settings.top_p) if settings.top_p < 1 else 0):
        kept = np.flatnonzero(weights >= least)
        tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
    if proposal is not None and (tokens is None or proposal in tokens):
        return proposal
    drawn = _draw(weights, uniform)
    return drawn if tokens is None else int(tokens[drawn])


def likeliest(logits: Array, count: int) -> Array:
    """The `count` best tokens, best first."""
    if count == 0:
        return np.empty(0, np.intp)
    rows, floor = len(logits) // SAMPLING_BLOCK, -np.inf
    if rows and count < SAMPLING_BLOCK:  # the maxima of the columns are logits too, so `count` of them give a bound
        maxima = logits[: rows * SAMPLING_BLOCK].reshape(rows, SAMPLING_BLOCK).max(axis=0)
        floor = np.partition(maxima, -count)[-count]
    tokens = np.flatnonzero(logits > floor)
    if len(tokens) < count:
        tokens = np.concatenate([tokens, np.flatnonzero(logits == floor)[:count]])
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def log_total(logits: Array) -> float:
    """What to take from a logit to get a log-probability."""
    peak = float(logits.max())
    return peak + float(np.log(_weights(logits, peak, 1.0).sum()))


def _weights(logits: Array, peak: float, temperature: float) -> Array:
    """Probabilities, scaled so that the largest is 1."""
    exponents: Array = logits - peak
    if temperature != 1:
        exponents *= 1 / temperature
    np.copyto(exponents, -np.inf, where=exponents < _LEAST_EXPONENT)
    return np.exp(exponents, out=exponents)


def _nucleus_floor(weights: Array, share: float) -> float:
    """The least weight among the fewest tokens that hold `share` of the total."""
    wanted = share * float(weights.sum())
    for floor in (1e-2, 1e-4, 1e-6, 0):
        candidates = weights[weights > floor]
        if candidates.sum() >= wanted:
            break
    falling = np.sort(candidates)[::-1]
    return float(falling[min(int(falling.cumsum(dtype=np.float64).searchsorted(wanted)), len(falling) - 1)])


def _draw(weights: Array, uniform: float) -> int:
    """First a block and then a token within it, since a running sum of all the weights would be slow."""
    if len(weights) <= SAMPLING_BLOCK:
        return _locate(weights, uniform)[0]
    block, uniform = _locate(np.add.reduceat(weights, np.arange(0, len(weights), SAMPLING_BLOCK)), uniform)
    start = block * SAMPLING_BLOCK
    return start + _locate(weights[start : start + SAMPLING_BLOCK], uniform)[0]


def _locate(weights: Array, share: float) -> tuple[int, float]:
    """The weight in which that share of the total ends, and how far into it. It is never a weight of 0."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(share * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(point, side="right"))
    return index, float((point - (ends[index - 1] if index else 0)) / weights[index])


class Penalties:
    """Changes logits by the tokens so far, and by the caller's bias."""

    def __init__(self, settings: Settings, prompt: Iterable[int]) -> None:
        self._settings = settings
        self._prompt = np.fromiter(set(prompt) if settings.repetition_penalty != 1 else (), np.intp)
        self._biased = np.fromiter(settings.logit_bias, np.intp)
        self._biases = np.fromiter(settings.logit_bias.values(), np.float32)
        self._counts = Counter[int]()
        weights = settings.repetition_penalty - 1, settings.presence_penalty, settings.frequency_penalty
        self.change_nothing = not (any(weights) or settings.logit_bias)

    def add(self, token: int) -> None:
        self._counts[token] += 1

    def apply(self, logits: Array) -> Array:
        if self.change_nothing:
            return logits
        settings = self._settings
        factor, presence, frequency = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
        logits, used = logits.copy(), np.fromiter(self._counts, np.intp)
        seen = np.concatenate([self._prompt, used])
        before = logits[seen]
        logits[seen] = np.where(before > 0, before / factor, before * factor)
        logits[used] -= presence + frequency * np.fromiter(self._counts.values(), np.float32)
        logits[self._biased] += self._biases
        return logits
