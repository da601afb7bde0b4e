"""Finds the weights of a model among the tensors of its files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.formats.weights.stored import StoredTensor
from strida.llm.architecture import Weight
from strida.llm.checkpoints.config import Shapes

EXPERT = "{expert}"  # in the name of a tensor of which each expert has its own
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def stored_name(name: str, place: Callable[[int | None, str], str]) -> str:
    """`place` gives a module's name from its layer and its role."""
    layer, _, role = name.removesuffix(".bias").rpartition(".")
    return place(int(layer) if layer else None, role) + (".bias" if name.endswith(".bias") else ".weight")


def gather(
    tensors: Mapping[str, StoredTensor],
    shapes: Shapes,
    places: Mapping[str, str],
    origin: str,
    is_transposed: Callable[[str], bool] = lambda name: False,
) -> dict[str, Weight]:
    """Every tensor must be used. Weights that have the same place are its rows in turn."""
    sharers, unused = defaultdict(list), dict(tensors)
    for name in shapes:
        sharers[places[name]].append(name)

    def take(place: str, shape: tuple[int, ...]) -> Weight:
        if place not in unused:
            raise ModelError(f'{origin} lacks the weight "{place}"')
        tensor, step = unused.pop(place), -1 if is_transposed(place) else 1
        if not tensor.format and tensor.encoding.name not in _FLOATS:
            raise UnsupportedError(f'{origin} stores "{place}" as {tensor.encoding.name}, which is not supported')
        if tensor.shape != shape[::step]:
            raise ModelError(
                f'{origin}: "{place}" is {list(tensor.shape)}, but the settings call for {list(shape[::step])}'
            )
        if tensor.format and len(shape) == 1:
            raise UnsupportedError(f'{origin} stores the vector "{place}" in blocks, which is not supported')
        return Weight(tensor.view().T if step < 0 else tensor.view(), tensor.format)

    weights = {}
    for place, names in sharers.items():
        first = shapes[names[0]]
        axis = int(len(first) == 3)  # of the rows
        rows = [shapes[name][axis] for name in names]
        if EXPERT in place:
            experts = [take(place.format(expert=index), first[1:]).data for index in range(first[0])]
            whole = Weight(np.stack(experts))
        else:
            whole = take(place, (*first[:axis], sum(rows), *first[axis + 1 :]))
        for name, part in zip(names, np.split(whole.data, np.cumsum(rows[:-1], dtype=int), axis), strict=True):
            weights[name] = Weight(part.reshape(-1, part.shape[-1]) if axis else part, whole.format)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UnsupportedError(f'{origin} has the weight "{next(iter(unused))}"{others}, which would not be used')
    return weights


def without_repeated_output(weights: dict[str, Weight]) -> dict[str, Weight]:
    """Some files of tied models hold the embedding twice."""
    embedding, output = weights["embedding"], weights.get("output")
    if output and output.format == embedding.format and output.data.dtype == embedding.data.dtype:
        rows = zip(*(np.array_split(each.data.view(np.uint8), 256) for each in (embedding, output)), strict=True)
        if all(np.array_equal(*pair) for pair in rows):
            return {name: weight for name, weight in weights.items() if name != "output"}
    return weights
