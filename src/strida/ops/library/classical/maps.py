"""Between tensors and maps, which are dicts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.errors import InputError, ModelError
from strida.ir.dtypes import FLOAT32, INT64, STRING, Array, ValueMap
from strida.ir.graph import ML
from strida.ops.registry import host_operator

_CASTS = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


@host_operator("ZipMap", domain=ML)
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ModelError(f"{len(labels)} labels do not fit the shape {list(x.shape)}")
    return [dict(zip(labels, row, strict=False)) for row in np.atleast_2d(x).tolist()]


@host_operator("DictVectorizer", domain=ML)
def vectorize(x: ValueMap, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()) -> Array:
    absent = "" if x.dtype == STRING else 0
    return np.array([[x.get(key, absent) for key in string_vocabulary or int64_vocabulary]], x.dtype)


@host_operator("CastMap", domain=ML)
def cast_map(x: ValueMap, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    if cast_to not in _CASTS or map_form not in ("DENSE", "SPARSE"):
        raise ModelError(f'there is no cast_to "{cast_to}" or no map_form "{map_form}"')
    dtype = _CASTS[cast_to]

    def cast(value: Any) -> Any:
        if dtype == STRING:
            return value if isinstance(value, str) else f"{value:f}"
        try:
            return float(value) if dtype == FLOAT32 else INT64.type(int(value))
        except (ValueError, OverflowError) as error:
            raise InputError(f"cannot cast {value!r} to {dtype}") from error

    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    return np.array([[cast(x[key]) if key in x else "0.f" if dtype == STRING else 0 for key in keys]], dtype)
