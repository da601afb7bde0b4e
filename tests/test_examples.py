"""The first example, run as a user would. It downloads its model from Hugging Face."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_sentences_about_the_query_come_first():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "rank_sentences.py"], text=True)
    _, first, second, *_ = printed.splitlines()
    assert "charger" in first and "battery" in second
