"""The choice of a token, against a slow and obvious way to make it."""

import numpy as np
import pytest

from strida import ModelError
from strida import expr as E
from strida.api import model_of
from strida.expr.assembly import graph_of
from strida.llm.generation.options import Settings
from strida.llm.generation.sampling import Penalties, choose, draw_for, likeliest
from strida.llm.prediction import Draw
from strida.llm.proposing import with_proposals
from tests.support import DEVICES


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


@pytest.mark.parametrize("device", DEVICES)
def test_proposals_in_the_graph_and_second_draws_give_the_distribution(device):
    rng, draws = np.random.default_rng(0), 3000
    logits = rng.standard_normal(40, "float32") * 2
    logits[::7] = -np.inf
    decoder = graph_of({"logits": E.input("x", ("batch", "picks", len(logits)))}, {})
    model, x = model_of(with_proposals(decoder), {"device": device}), np.tile(logits, (draws, 1, 1))
    limits = [{"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.9, "min_p": 0.05}, {"top_p": 0}]
    for options in [{"temperature": 0.6}, *({"temperature": 1.5, **each} for each in limits)]:
        settings = Settings(**options)
        asked = np.float32([draw_for(settings, seed) for seed in rng.integers(1 << 24, size=draws)])
        proposals = model(x, asked)[1].tolist()
        tokens = [each if each >= 0 else choose(logits, settings, rng.random(), ~each) for each in proposals]
        counts, wanted = np.bincount(tokens, minlength=len(logits)), distribution(logits, settings) * draws
        assert not counts[wanted == 0].any()
        assert (np.abs(counts - wanted) <= 4 * np.sqrt(wanted) + 1).all()
        assert min(proposals) >= 0 or len(options) > 1
    x[1, 0, 3], x[2, 0, 5] = np.nan, np.inf
    assert model(x[:3], np.float32([Draw()] * 3))[1].tolist() == [logits.argmax(), ~3, ~5]
