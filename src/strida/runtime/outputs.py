"""Gets results to where the caller wants them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strida.devices.cuda_array import borrow
from strida.devices.gpu import Gpu
from strida.devices.memory import DeviceArray
from strida.errors import InputError
from strida.runtime.execution import Residence, fill
from strida.runtime.inputs import nearest


def destinations_in(
    out: Mapping[str, Any], names: Sequence[str], inputs: Mapping[str, Any], cuda: Gpu | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The caller's arrays, and those that kernels may write: the same, or stand-ins where that would not be safe."""
    if not isinstance(out, Mapping):
        raise InputError(f"out is a dict from output names to arrays, not a {type(out).__name__}")
    targets = {name: _target(name, value, names, cuda) for name, value in out.items()}
    taken = list(inputs.values()) if isinstance(inputs, Mapping) else []
    direct = {}
    for name, x in targets.items():
        is_safe = (isinstance(x, DeviceArray) or x.flags.carray) and not any(_overlap(x, other) for other in taken)
        direct[name] = x if is_safe else np.empty(x.shape, x.dtype)
        taken.append(x)
    return targets, direct


def _target(name: str, value: Any, names: Sequence[str], cuda: Gpu | None) -> Any:
    if name not in names:
        raise InputError(f"out names {name!r}, which is no output of the model{nearest(name, names)}")
    if cuda and (borrowed := borrow(cuda, value)) is not None:
        if not isinstance(borrowed, DeviceArray):
            raise InputError(f"out[{name!r}] lies on the GPU, so it must be contiguous")
        return borrowed
    try:
        array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"out[{name!r}] is a {type(value).__name__}; expected an array ({error})") from error
    if not array.flags.writeable:
        raise InputError(f"out[{name!r}] is read-only")
    return array


def _overlap(target: Any, other: Any) -> bool:
    if isinstance(target, DeviceArray) and isinstance(other, DeviceArray):
        return target.handle < other.handle + other.nbytes and other.handle < target.handle + target.nbytes
    if isinstance(target, DeviceArray) or isinstance(other, DeviceArray | list | tuple):
        return False
    return np.may_share_memory(target, other) if isinstance(other, np.ndarray) else hasattr(other, "__dlpack__")


def owned(names: Sequence[str], results: Sequence[Any], taken: set[int], destinations: Sequence[Any]) -> list[Any]:
    """Copies the results that are inputs, weights, views or repeats, so that each has memory of its own."""
    delivered: list[Any] = []
    for name, result, destination in zip(names, results, destinations, strict=True):
        if not isinstance(destination, Residence):
            if not isinstance(result, np.ndarray | DeviceArray):
                raise InputError(f"out names {name!r}, which is not a tensor")
            result = fill(name, destination, result)
        elif isinstance(result, list):
            if not result or type(result[0]) is not dict or id(result) in taken:  # ZipMap's are new in each run
                result = [dict(item) if isinstance(item, dict) else np.array(item) for item in result]
        elif isinstance(result, dict):
            result = dict(result)
        elif result is not None:
            is_shared = getattr(result, "base", None) is not None or id(result) in taken
            if is_shared or (isinstance(result, DeviceArray) and destination is Residence.HOST):
                result = np.array(result, order="C")
        taken.add(id(result))
        delivered.append(result)
    return delivered
