"""Makes up inputs, so that a model can be timed or compared without data."""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from strida.errors import InputError, LimitError
from strida.ir.dtypes import BOOL, FLOAT32, STRING, Array, is_integer
from strida.ir.graph import SIZE_HINTS_KEY, TensorInfo
from strida.limits import PHYSICAL_MEMORY
from strida.runtime.inputs import describe
from strida.runtime.model import Model, session_of

_PICTURE_SIDE = 224
_LENGTH = 128
_VOCABULARY = 100  # small enough for any real one
PICTURE_CHANNELS = (1, 3, 4)


def make_inputs(
    model: Model, given: Mapping[str, Any] | None = None, *, sizes: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Any]:
    """`given`, and seeded values for the inputs that it leaves out. `sizes` sets open sizes by name."""
    inputs = dict(given or {})
    known = known_sizes(model, inputs, sizes or {})
    for info in model.inputs:
        if info.kind.startswith("map"):
            inputs.setdefault(info.name, {} if info.kind == "map" else [{}])
        if info.name not in inputs and not info.kind.startswith("optional"):
            rng = np.random.default_rng([seed, zlib.crc32(info.name.encode())])
            array = _values(info, shape_for(info, known), rng)
            inputs[info.name] = [array] if info.kind == "sequence" else array
    return inputs


def known_sizes(model: Model, given: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, int]:
    """Every open size: from the given inputs, else from `sizes`, else from the model's file, else a usual one."""
    names = list(dict.fromkeys(size for info in model.inputs for size in info.shape or () if isinstance(size, str)))
    for name, value in sizes.items():
        if name not in names:
            raise InputError(f"the model has no open size {name!r}; it has {', '.join(map(repr, names)) or 'none'}")
        if value < 0:
            raise InputError(f"the size {name!r} cannot be {value}")
    known = dict(sizes)
    for info in model.inputs:
        pairs = zip(info.shape or (), getattr(given.get(info.name), "shape", ()), strict=False)
        known |= {size: actual for size, actual in pairs if isinstance(size, str)}
    if not known.keys() >= set(names):  # the hints need the file to be parsed, which a start from the cache avoids
        known = _hints(model) | known
    for info in model.inputs:
        for axis, size in enumerate(info.shape or ()):
            if isinstance(size, str):
                known.setdefault(size, _usual_size(info, axis))
    return known


def shape_for(info: TensorInfo, sizes: Mapping[str, int]) -> tuple[int, ...]:
    if info.shape is None:
        raise InputError(f"the model does not declare the shape of the input {info.name!r}; give it an array")
    return tuple(sizes[size] if isinstance(size, str) else size for size in info.shape)


def _hints(model: Model) -> dict[str, int]:
    """The sizes that the file was saved with. Any tool can write metadata, so what is malformed is passed over."""
    try:
        hints = json.loads(session_of(model).compiled.graph.metadata.get(SIZE_HINTS_KEY, "{}"))
        return {name: size for name, size in hints.items() if isinstance(size, int) and size > 0}
    except (ValueError, AttributeError):
        return {}


def _usual_size(info: TensorInfo, axis: int) -> int:
    shape = info.shape or ()
    name = str(shape[axis]).lower()
    if len(shape) == 3 and shape[2] in PICTURE_CHANNELS and not re.match("batch|n$", str(shape[0]).lower()):
        return _PICTURE_SIDE  # one picture, as [height, width, channels]
    if "batch" in name or (axis == 0 and len(shape) > 1):
        return 1
    if len(shape) == 3 and axis == 1 and isinstance(shape[0], int) and shape[0] > 1:
        return 1  # a recurrent state is [layers, batch, width]
    if re.fullmatch(r"past\w*", name):  # with an empty cache, the total length is the sequence's
        return 0
    if len(shape) != 4:
        return _LENGTH
    if shape[1] in PICTURE_CHANNELS or shape[3] in PICTURE_CHANNELS:
        return _PICTURE_SIDE
    if all(isinstance(size, str) for size in shape[1:]):  # a picture whose channels are open too
        channel_axis = 3 if "channel" in str(shape[3]).lower() else 1
        return 3 if axis == channel_axis else _PICTURE_SIDE
    return _LENGTH


def _values(info: TensorInfo, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    name, dtype = info.name.lower(), FLOAT32 if info.dtype is None else info.dtype
    if math.prod(shape) * 8 > PHYSICAL_MEMORY:
        raise LimitError(f"the input {info.name!r}, {describe(info)}, does not fit in memory at {list(shape)}")
    if dtype == STRING:
        return np.full(shape, "text", STRING)
    if "mask" in name:
        return np.ones(shape, dtype)
    if dtype == BOOL:
        return np.zeros(shape, dtype)
    if not is_integer(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if dtype.itemsize == 1:  # pixels or quantised values
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    if re.search("type|segment", name):
        return np.zeros(shape, dtype)
    if len(shape) > 1 or re.search("ids|token", name):
        return np.asarray(rng.integers(0, _VOCABULARY, shape, dtype))
    return np.ones(shape, dtype)  # a count, a length or an index
