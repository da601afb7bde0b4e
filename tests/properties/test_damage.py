"""A seeded slice of the damaged files. `python -m tests.properties` runs more."""

import pytest

from tests.properties.damage import FORMATS, check_damage


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_files(format):
    for seed in range(40):
        check_damage(format, seed)
