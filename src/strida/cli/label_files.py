"""Reads the names of a classifier's classes, from files as people and spreadsheets write them."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import product, zip_longest
from typing import NamedTuple

from strida.cli import paths
from strida.errors import InputError
from strida.formats.files import ModelFile

_INDEX = r'"?(?P<index>\d{1,6})(?:\.0)?"?'
_INDEXED = (
    re.compile(r"\{?" + _INDEX + r"(?:\s*(?P<mark>[,;:|=\t]|[.)]\s)\s*|\s+)(?P<label>\S.*)"),
    re.compile(r"(?P<label>.*\S)\s*(?P<mark>[,;:|\t])\s*" + _INDEX + "[,;]?"),
)
_HEADER = re.compile(r"#.*|(?:(?:display|class(?:es)?|labels?|names?|categor(?:y|ies))[ _]?)+", re.IGNORECASE)
_EMPTY_CELLS = ",;\t "
_LONGEST_HEADING = 3  # lines above a table with an index column


class Labels(NamedTuple):
    """A blank line may hold a class's place, and a first line may be a header. Only the model's width can tell."""

    readings: list[list[str]]  # the most literal first

    def for_classes(self, count: int) -> list[str] | None:
        return next((names for names in self.readings if len(names) == count), None)


def read_labels(source: str) -> Labels:
    """From a file with a label on each line, a JSON list, or a Hugging Face config.json."""
    if (kind := paths.kind_of(source)) in (paths.PICTURE, paths.ARRAYS, paths.MODEL):
        raise InputError(f"--labels takes a text file, but {source} is {kind}; are two arguments swapped?")
    try:
        text = ModelFile.open(source).data[:].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"the labels in {source} are not UTF-8 text; save the file as UTF-8") from error
    if not source.lower().endswith(".json"):
        return parse_labels(text)
    try:
        content = json.loads(text)
        if isinstance(content, list):
            return Labels([list(map(str, content))])
        by_number = content.get("id2label", content)
        return Labels([[str(by_number[str(number)]) for number in range(len(by_number))]])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{source} holds neither a JSON list of labels nor an id2label table") from error


def parse_labels(text: str) -> Labels:
    lines = [line.strip(_EMPTY_CELLS) for line in text.replace("\xa0", " ").rstrip().splitlines()]
    filled = [line for line in lines if _cell(line)]
    names = list(map(_cell, filled))
    headless = names[next((place for place, name in enumerate(names) if not _HEADER.fullmatch(name)), 0) :]
    return Labels([*_by_index(_index_and_name(filled)), list(map(_cell, lines)), names, headless])


def _index_and_name(lines: list[str]) -> list[str]:
    """Only those two columns of a wider table, if its header says which has the names."""
    for place, delimiter in product(range(min(_LONGEST_HEADING, len(lines) - 1)), ",;\t"):
        try:
            header, *rows = csv.reader(lines[place:], delimiter=delimiter, skipinitialspace=True)
        except csv.Error:
            continue
        columns = list(zip(header, zip_longest(*rows, fillvalue=""), strict=False))
        numbers = [cells for _, cells in columns if all(map(str.isdecimal, cells))]
        names = [cells for title, cells in columns if _HEADER.fullmatch(title) and cells not in numbers]
        if len(header) > 2 and numbers and names:
            return [f"{index},{name}" for index, name in zip(numbers[0], names[0], strict=True)]
    return lines


def _by_index(lines: Sequence[str]) -> Iterator[list[str]]:
    """If the rows are numbered, from 0 or from 1: in any order, and with gaps for the classes that have no name."""
    for pattern in _INDEXED:
        matches = [pattern.fullmatch(line) for line in lines]
        heading = next((place for place, match in enumerate(matches) if match), len(lines))
        rows = [match for match in matches if match]
        names = {int(row["index"]): _cell(row["label"].removesuffix("}")) for row in rows}
        if heading > min(_LONGEST_HEADING, len(rows) - 1) or heading + len(names) != len(lines):
            continue
        # "1 star" and "2 stars" are names, so counting from 1 takes more than a space.
        if min(names) == 0 or (min(names) == 1 and all(row["mark"] for row in rows)):
            for first in range(min(names), -1, -1):
                yield [names.get(index, "") for index in range(first, max(names) + 1)]
            return


def _cell(text: str) -> str:
    """Without the quotes and empty columns that a spreadsheet adds."""
    text = text.strip(_EMPTY_CELLS)
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace(text[0] * 2, text[0]).strip() if quoted else text
