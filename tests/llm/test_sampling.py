"""The choice of a token, against a slow and obvious way to make it."""

import numpy as np
import pytest

from strida import ModelError
from strida.llm.generation.options import Settings
from strida.llm.generation.sampling import Penalties, choose, likeliest


def distribution(logits, settings):
    order = np.argsort(-logits)[: settings.top_k or None]
    weights = np.exp((logits[order].astype(float) - logits.max()) / settings.temperature)
    before = (weights.cumsum() - weights) / weights.sum()
    weights *= ((before < settings.top_p) | (before == 0)) & (weights >= settings.min_p)
    return np.bincount(order, weights / weights.sum(), len(logits))


@pytest.mark.parametrize("size", [50, 5000])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 2, "top_k": 7},
        {"temperature": 1, "top_k": 2000},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1.5, "min_p": 0.1},
        {"temperature": 1.5, "min_p": 0.05, "top_p": 0.2},
        {"temperature": 1.3, "top_k": 20, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_evenly_spaced_draws_give_the_distribution(size, options):
    logits, settings, draws = np.random.default_rng(size).standard_normal(size, "float32") * 4, Settings(**options), 600
    logits[::3] = -np.inf
    uniforms = [*np.arange(draws) / draws, np.nextafter(1, 0)]
    counts = np.bincount([choose(logits, settings, uniform) for uniform in uniforms], minlength=size)
    wanted = distribution(logits, settings)
    assert not counts[wanted == 0].any()
    assert np.abs(counts - wanted * draws).max() < 2


def test_the_likeliest_tokens_with_ties_and_masks():
    rng = np.random.default_rng(0)
    masked = np.where(np.arange(3000) % 1024 == 1, rng.random(3000), -np.inf)
    for logits in (rng.random(3000), rng.integers(0, 4, 3000), np.zeros(3000), masked, rng.random(9)):
        for count in (0, 1, 5, 1023, 4000):
            found = likeliest(logits.astype("float32"), count)
            assert len(set(found)) == len(found)
            assert logits[found].tolist() == sorted(logits, reverse=True)[:count]


def test_penalties():
    settings = Settings(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={4: 3})
    penalties, logits = Penalties(settings, [0, 1, 0]), np.float32([4, -4, 4, 4, 4])
    for token in (2, 2, 0):
        penalties.add(token)
    assert penalties.apply(logits).tolist() == [1.25, -8, 1, 4, 7]
    assert logits.tolist() == [4, -4, 4, 4, 4]


def test_logits_that_are_not_numbers_are_reported():
    with pytest.raises(ModelError, match="largest logit is nan"):
        choose(np.float32([1, np.nan]), Settings(), 0)
