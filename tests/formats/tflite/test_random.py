"""Operators with random types, sizes and options, against LiteRT. `STRIDA_TFLITE_SEEDS=500` runs more of them."""

import os

import pytest

from tests.formats.tflite.generators import FAMILIES, drawn


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRIDA_TFLITE_SEEDS", "10"))))
@pytest.mark.parametrize("family", FAMILIES)
def test_operator(family, seed):
    case, sizes = drawn(family, seed)
    case.check_reader(sizes)
