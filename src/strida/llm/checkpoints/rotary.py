"""The frequencies of rotary position embeddings, under each way of stretching them to a longer context."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strida.ir.dtypes import Array
from strida.llm.architecture import Rotary
from strida.llm.checkpoints.settings import Settings


class Contexts(NamedTuple):
    trained: int  # before it was stretched
    longest: int
    wanted: int


def rotary_of(rope: Settings, channels: int, contexts: Contexts, interleaved: bool) -> Rotary:
    if channels < 2 or channels % 2 or rope.real("rope_theta") <= 1:
        rope.invalid("rope_theta", f"above 1, and apply to an even number of channels, not {channels}")
    frequencies = rope.real("rope_theta") ** -(np.arange(0, channels, 2) / channels)
    frequencies, magnitude = _SCALINGS[rope.choice("rope_type", _SCALINGS)](frequencies, rope, contexts)
    rope.refuse_unread(rope.values.keys() - {"type", "finetuned", "original_max_position_embeddings"})
    return Rotary(tuple(frequencies.tolist()), magnitude, interleaved)


def _blend(frequencies: Array, factor: float, kept: Array) -> Array:
    """Slows the frequencies down by `factor`, except to the degree that they are kept."""
    kept = np.clip(kept, 0, 1)
    blended: Array = frequencies * kept + frequencies / factor * (1 - kept)
    return blended


def _dynamic(frequencies: Array, rope: Settings, contexts: Contexts) -> tuple[Array, float]:
    """It changes nothing until a sequence outgrows the model's context, which none may."""
    rope.real("factor")
    return frequencies, 1


def _llama3(frequencies: Array, rope: Settings, contexts: Contexts) -> tuple[Array, float]:
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    turns = frequencies * contexts.trained / math.tau
    kept = (turns - low) / (high - low) if high > low else turns >= low
    return _blend(frequencies, rope.real("factor"), kept), 1


def _yarn(frequencies: Array, rope: Settings, contexts: Contexts) -> tuple[Array, float]:
    pairs, factor = len(frequencies), rope.real("factor", contexts.longest / contexts.trained)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(contexts.trained / (times * math.tau), rope.real("rope_theta"))

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.real("beta_fast", 32)), pair_that_turns(rope.real("beta_slow", 1))
    if rope.get("truncate") is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / (last - first or 1e-3)
    magnitude = growth(1)
    if all([rope.get("mscale"), rope.get("mscale_all_dim")]):
        magnitude = growth(rope.real("mscale")) / growth(rope.real("mscale_all_dim"))
    return _blend(frequencies, factor, kept), rope.real("attention_factor", magnitude)


def _longrope(frequencies: Array, rope: Settings, contexts: Contexts) -> tuple[Array, float]:
    """The context picks the factors once, as cached keys would be wrong if they changed while a sequence grew."""
    short, long = (np.array(rope.reals(key, len(frequencies))) for key in ("short_factor", "long_factor"))
    factor = max(rope.real("factor", contexts.longest / contexts.trained), 1)
    magnitude = math.sqrt(1 + math.log(factor, max(contexts.trained, 2)))
    return frequencies / (long if contexts.wanted > contexts.trained else short), rope.real(
        "attention_factor", magnitude
    )


_SCALINGS: dict[str, Callable[[Array, Settings, Contexts], tuple[Array, float]]] = {
    "default": lambda frequencies, rope, contexts: (frequencies, 1),
    "linear": lambda frequencies, rope, contexts: (frequencies / rope.real("factor"), 1),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
