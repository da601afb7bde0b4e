"""A seeded slice of the random graphs. `python -m tests.properties` runs more."""

import platform

import pytest

from tests.properties.graphs import FAMILIES, check_graph, draw


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_graph(family, seed):
    check_graph(family, seed)


@pytest.mark.parametrize("family", FAMILIES)
def test_enough_steps_are_accepted(family):
    """A fuzzer whose oracle refused nearly everything would pass on empty graphs."""
    sketches = [draw(family, seed)[0] for seed in range(20)]
    accepted, refused = sum(s.accepted for s in sketches), sum(s.refused for s in sketches)
    assert accepted >= 3 * len(sketches) and accepted >= 0.3 * (accepted + refused)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the baseline is an x86 processor")
@pytest.mark.parametrize("seed", range(40, 48))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_graph_on_the_oldest_processor(family, seed, monkeypatch):
    monkeypatch.setenv("STRIDA_CPU", "x86-64")
    check_graph(family, seed)
