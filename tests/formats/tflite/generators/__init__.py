"""Random one-operator models: a generator for each family draws the types, sizes and options that LiteRT accepts."""

from tests.formats.tflite.generators import arithmetic, layers, movement, sequences  # noqa: F401
from tests.formats.tflite.generators.draw import FAMILIES, Draw


def drawn(name, seed):
    """The case, and what its file makes of open sizes."""
    draw = Draw(f"{name} {seed}")
    return FAMILIES[name](draw), draw.one("open", "fixed", "opened")
