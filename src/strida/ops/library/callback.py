"""A call of the user's own Python function, as a host step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strida.errors import ModelError, StridaError
from strida.ir.dtypes import STRING, Array
from strida.ir.graph import CALL_PYTHON, OWN_DOMAIN, TensorInfo
from strida.ops.registry import host_operator


@host_operator(CALL_PYTHON, domain=OWN_DOMAIN)
def call_python(*arrays: Array, function: Callable[..., Any], results: Sequence[TensorInfo]) -> tuple[Array, ...]:
    name = getattr(function, "__name__", type(function).__name__)
    views = [x.view() for x in arrays]
    for view in views:
        view.flags.writeable = False  # they may be weights, state or the caller's inputs
    try:
        returned = function(*views)
    except StridaError:
        raise
    except Exception as error:
        raise ModelError(f"{name} raised {type(error).__name__}: {error}") from error
    values = (
        returned if isinstance(returned, tuple) or (isinstance(returned, list) and len(results) > 1) else [returned]
    )
    if len(values) != len(results):
        raise ModelError(f"{name} returned {len(values)} value(s), and is declared to return {len(results)}")
    return tuple(_as_declared(name, value, info) for value, info in zip(values, results, strict=True))


def _as_declared(name: str, value: Any, info: TensorInfo) -> Array:
    """A copy, since the function may keep what it returned."""
    array, declared, dtype = np.asarray(value), info.shape, np.dtype(info.dtype)
    fits = declared is None or (
        len(declared) == array.ndim
        and all(a == b or isinstance(a, str) for a, b in zip(declared, array.shape, strict=True))
    )
    converts = array.dtype.kind in "OUT" if dtype == STRING else np.can_cast(array.dtype, dtype, "same_kind")
    if value is None or not fits or (array.size and not converts):
        came = "None" if value is None else f"{array.dtype} {list(array.shape)}"
        raise ModelError(f"{name} returned {came}, and is declared to return {dtype} {list(declared or ())}")
    return np.array(array, dtype, order="C")
