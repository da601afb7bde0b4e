"""The arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from strida.api import Options, load
from strida.errors import InputError
from strida.runtime.model import Model

if TYPE_CHECKING:
    from strida.llm.model import LanguageModel

Source = Annotated[str, Argument(metavar="MODEL", help="A model file or folder, or hf://owner/repo/file.")]
Inputs = Annotated[
    list[str] | None,
    Argument(
        metavar="[INPUTS]...",
        help=".npy, .npz or picture files, in the model's order or as NAME=FILE. Those left out are made up.",
    ),
]
Sizes = Annotated[list[str] | None, Option(metavar="NAME=N", help="An open size, for pictures and made-up inputs.")]
Shapes = Annotated[
    list[str] | None,
    Option(metavar="INPUT=SIZES", help="In place of the declared shape. A name opens a size: x=batch,224,224,3."),
]
Seed = Annotated[int, Option(min=0, help="For made-up inputs.")]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Taken from pixels of 0 to 1. By default the model's, or ImageNet's.")
]
Std = Annotated[
    str | None, Option(metavar="R,G,B", help="What pixels are then divided by. By default the model's, or ImageNet's.")
]
Device = Annotated[str, Option(help="One of those that `strida devices` lists.")]
Places = Annotated[
    list[str] | None, Option(metavar="NAME=DEVICE", help="Another device for a node, or for all of an operator.")
]
Threads = Annotated[int | None, Option(help="By default, all the cores that this process may use.")]
Precision = Annotated[str, Option(help="Of the arithmetic on floats.")]
AnyPrecision = Annotated[str | None, Option(help="Of the arithmetic. By default fp32, or int8 for a language model.")]
Weights = Annotated[str | None, Option(metavar="int8|int4", help="Quantise a language model as it loads.")]
Context = Annotated[int | None, Option(min=1, help="The most tokens that a language model holds in a sequence.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def load_model(
    source: str,
    shapes: Iterable[str] | None,
    device: str = "reference",
    places: Iterable[str] | None = None,
    threads: int | None = None,
    precision: str = "fp32",
) -> Model:
    """Each of `places` is NAME=DEVICE."""
    pairs = (item.rpartition("=") for item in places or ())
    pins = {name: pinned for name, _, pinned in pairs}
    return load(
        source, shapes=parse_shapes(shapes), device=device, threads=threads, precision=precision, placement=pins
    )


def load_language_model(
    source: str, weights: Any, context: int | None, device: str, threads: int | None, precision: str | None
) -> LanguageModel:
    from strida import llm

    given = Options(precision=precision) if precision else Options()
    return llm.load(source, weights, context, **Options(device=device, threads=threads) | given)


def parse_shapes(items: Iterable[str] | None) -> dict[str, list[int | str]]:
    """Each item is INPUT=SIZES, where the sizes may be in brackets, as `inspect` prints them."""
    shapes = {}
    for item in items or ():
        name, _, text = item.rpartition("=")
        sizes = [size.strip() for size in text.strip("[] ").split(",")]
        if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):
            raise InputError(f"--shape takes an input and its sizes or their names, as in x=batch,3,8,8, not {item!r}")
        shapes[name] = [int(size) if size.isdecimal() else size for size in sizes]
    return shapes


def parse_sizes(items: Iterable[str] | None) -> dict[str, int]:
    """Each item is NAME=N, or several of those with commas between them."""
    sizes = {}
    for pair in (pair for item in items or () for pair in item.split(",")):
        name, _, value = (part.strip() for part in pair.rpartition("="))
        if not name or not value.isdecimal():
            raise InputError(f"--size takes NAME=N with a whole number, such as batch=4, not {pair!r}")
        sizes[name] = int(value)
    return sizes
