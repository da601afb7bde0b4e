import math

import numpy as np
import pytest

from strida.tools.similarity import Similarity
from tests.support import random


def observed(*pairs):
    similarity = Similarity()
    for before, after in pairs:
        similarity.observe(np.asarray(before), np.asarray(after))
    return similarity


@pytest.mark.parametrize("shape", [(50,), (1, 50), (1, 50, 1, 1), (1, 1, 50)])
def test_one_row_gives_its_correlation(shape):
    before, after = random(50) + 100, random(50) + random(50, seed=1) - 7
    found = observed((before.reshape(shape), after.reshape(shape)))
    assert found.centred_cosine == pytest.approx(np.corrcoef(before, after)[0, 1])
    assert found.noise == pytest.approx(np.var(after - before) / np.var(before), rel=1e-4)
    assert found.top1_agreement == (before.argmax() == after.argmax())


def test_single_values_are_centred_across_the_samples():
    before, after = random(9) + 100, random(9, seed=1) + 100
    found = observed(*zip(before, after, strict=True))
    assert found.centred_cosine == pytest.approx(np.corrcoef(before, after)[0, 1]) and found.top1_agreement is None
    assert observed((1.0, 2.0)).centred_cosine is None


def test_labels_agree_or_not_and_maps_have_no_top_class():
    found = observed(([7, 900], [7, 901]), ([1, 2], [1, 2]))
    assert (found.top1_agreement, found.centred_cosine, found.noise) == (0.75, None, 0.25)
    assert observed((random(1, 1, 4, 4),) * 2).top1_agreement is None


def test_infinities_must_stay_and_are_left_out():
    assert observed(([1, 2, -np.inf], [11, 12, -np.inf])).noise == 0
    assert observed(([1.0, 2], [1, np.nan])).noise == math.inf
