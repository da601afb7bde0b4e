"""A seeded slice of the random graphs. `python -m tests.properties` runs more."""

import platform

import pytest

from tests.properties.graphs import FAMILIES, check_graph


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_graph(family, seed):
    check_graph(family, seed)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the baseline is an x86 processor")
@pytest.mark.parametrize("seed", range(40, 48))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_graph_on_the_oldest_processor(family, seed, monkeypatch):
    monkeypatch.setenv("STRIDA_CPU", "x86-64")
    check_graph(family, seed)
