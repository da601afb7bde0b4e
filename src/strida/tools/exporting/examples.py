"""The calls that an export makes its plans for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida.errors import InputError, UnsupportedError
from strida.ir.dtypes import STRING, Array
from strida.ir.graph import TensorInfo
from strida.runtime.inputs import as_array, describe, nearest
from strida.runtime.model import Model, session_of

_BATCHES = (1, 2)  # for a size that only ever comes first in a shape
_LENGTH = 128  # for any other; strided networks can halve it many times


class Example(NamedTuple):
    arrays: dict[str, Array]  # the inputs, then the state
    given: frozenset[str]  # those whose content came from the user


def example_calls(
    model: Model, sizes: Sequence[Mapping[str, int]], examples: Sequence[Mapping[str, Any]], batched: bool
) -> list[Example]:
    """With neither sizes nor examples, there is one for a batch of 1, and if `batched` one for larger ones."""
    for info in model.inputs + model.outputs:
        if info.kind != "tensor" or info.dtype == STRING:
            raise UnsupportedError(f"cannot export {info.name!r}, which is {describe(info)}: C takes only numbers")
    for keyword, items in ("sizes", sizes), ("examples", examples):
        if not isinstance(items, Sequence) or not all(isinstance(item, Mapping) for item in items):
            raise InputError(f"{keyword} must be a list of dicts, one for each plan")
    shapes = [info.shape or () for info in model.inputs]
    usual = {shape[0]: _BATCHES[0] for shape in shapes if shape and isinstance(shape[0], str)}
    usual |= {size: _LENGTH for shape in shapes for size in shape[1:] if isinstance(size, str)}
    usual |= {size: _LENGTH for size in usual if size.lower() == "height"}  # a picture may come without a batch
    if not sizes and not examples:
        sizes = [{name: batch for name, size in usual.items() if size != _LENGTH} for batch in _BATCHES[: 1 + batched]]
    for name, size in (pair for item in sizes for pair in item.items()):
        if name not in usual:
            raise InputError(f"the model has no open size {name!r}; it has {', '.join(map(repr, usual)) or 'none'}")
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"the size {name!r} must be a whole number from 0 up, not {size!r}")
    return [_call(model, usual | dict(item), {}) for item in sizes] + [_call(model, usual, item) for item in examples]


def _call(model: Model, sizes: Mapping[str, int], given: Mapping[str, Any]) -> Example:
    """Inputs that are not given are zeros, as a plan seldom looks at more than their shapes."""
    state, sizes = {name: model.state[name] for name in session_of(model).compiled.initial_state}, dict(sizes)
    infos = {info.name: info for info in model.inputs}
    infos |= {name: TensorInfo(name, array.dtype, array.shape) for name, array in state.items()}
    arrays = {}
    for name, value in given.items():
        if name not in infos:
            raise InputError(f"the model has no input {name!r}{nearest(name, infos)}")
        arrays[name] = as_array(infos[name], value)
        declared = zip(infos[name].shape or (), arrays[name].shape, strict=False)
        sizes |= {size: actual for size, actual in declared if isinstance(size, str)}
    for info in model.inputs:
        if info.name in arrays:
            continue
        if info.shape is None or info.dtype is None:
            raise InputError(
                f"the input {info.name!r} is {describe(info)}; give an example to settle its type and rank"
            )
        shape = [sizes[size] if isinstance(size, str) else size for size in info.shape]
        try:
            arrays[info.name] = np.zeros(shape, info.dtype)
        except (MemoryError, ValueError) as error:
            raise InputError(f"the input {info.name!r} would be {shape}, which is too large") from error
    return Example({name: (state | arrays)[name] for name in infos}, frozenset(given))
