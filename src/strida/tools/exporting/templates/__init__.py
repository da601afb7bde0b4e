"""The text files that an export writes, with blanks as `string.Template` has them."""

from importlib import resources
from string import Template


def filled(template: str, name: str, **fields: object) -> bytes:
    text = resources.files(__package__).joinpath(f"{template}.in").read_text("ascii")
    return Template(text).substitute(fields, name=name, NAME=name.upper()).encode()
