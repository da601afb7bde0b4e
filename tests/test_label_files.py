"""Label files as people, spreadsheets and other tools write them."""

import numpy as np
import pytest

import strida
from strida.cli.label_files import parse_labels
from strida.cli.labels import top_classes

NAMES = ["cat", "dog, wild", "sea lion"]


@pytest.mark.parametrize(
    "text",
    [
        "\ncat\n\ndog, wild\n \nsea lion\n\n",
        "Class name\r\ncat\r\ndog, wild\r\nsea lion",
        "# Animals\nlabel\n\ncat\ndog, wild\nsea lion",
        'cat,,\n"dog, wild",,\n,,\nsea lion,,',
        "0  cat\n1  dog, wild\n2  sea lion",
        "1. cat\n2. dog, wild\n3. sea lion",
        'Animals\n\nid,name\n2,sea lion\n0,cat\n1,"dog, wild"',
        'index,mid,display_name,seen\n0,/m/1,cat,yes\n1,/m/2,"dog, wild",no\n2,/m/3,sea lion,',
        ",id,name\n,0.0,cat\n,1.0,dog, wild\n,2.0,sea\xa0lion",
        "id;name\n1;cat\n2;dog, wild\n3;sea lion",
        "name\tid\ndog, wild\t1\ncat\t0\nsea lion\t2",
        "{0: 'cat',\n 1: 'dog, wild',\n 2: 'sea lion'}",
    ],
)
def test_decoration_is_read_through(text):
    assert parse_labels(text).for_classes(3) == NAMES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("cat\n\ndog", ["cat", "", "dog"]),
        ("0 cat\n2 dog", ["cat", "", "dog"]),
        ("1,cat\n2,dog", ["", "cat", "dog"]),
        ("name\naddress\ndate", ["name", "address", "date"]),
        ("1 star\n2 stars\n3 stars", ["1 star", "2 stars", "3 stars"]),
        ("0\n1\n2", ["0", "1", "2"]),
        ("0.5\n1.5\n2.5", ["0.5", "1.5", "2.5"]),
    ],
)
def test_what_only_looks_like_decoration_stays(text, names):
    assert parse_labels(text).for_classes(3) == names


def test_an_unknown_extra_line_is_not_guessed_at():
    with pytest.raises(strida.InputError, match=r"header.*the first is 'Tiere'"):
        top_classes({"y": np.zeros((1, 3))}, parse_labels("\n".join(["Tiere", *NAMES])), 1)
