"""What prepares numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, is_float
from strida.ir.graph import ML
from strida.ir.sizes import product
from strida.ir.tensor import Tensor, apply, constant
from strida.ops.library.classical.scores import floats
from strida.ops.registry import operator


@operator("ArrayFeatureExtractor", domain=ML)
def extract(x: Tensor, indices: Tensor) -> Tensor:
    x = x.unsqueeze(0) if x.rank == 1 else x
    return build.take(x, build.checked(indices.reshape((indices.size,)), x.shape[x.axis(-1)], from_end=False), -1)


@operator("Binarizer", domain=ML)
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if is_float(x.dtype) else x.cast(FLOAT32)) > threshold).cast(x.dtype)


@operator("Scaler", domain=ML)
def scale_(x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Tensor:
    x = x if is_float(x.dtype) else x.cast(FLOAT32)
    shift, factor = (floats(values).cast(x.dtype).broadcast(x.shape) for values in (offset, scale))
    return ((x - shift) * factor).cast(FLOAT32)


@operator("Normalizer", domain=ML)
def normalize(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.cast(FLOAT32)
    match norm:
        case "MAX":
            size = build.reduce("max", x, [-1])
        case "L1":
            size = build.reduce("add", apply("abs", x), [-1])
        case "L2":
            size = apply("sqrt", build.reduce("add", x * x, [-1]))
        case _:
            raise ModelError(f'there is no norm "{norm}"')
    return build.where(size.eq(0), x, x / size)


@operator("Imputer", domain=ML)
def impute(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = imputed_value_floats if is_float(x.dtype) else imputed_value_int64s
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    if not values:
        raise ModelError(f"it has no values to impute in {x.dtype}")
    is_missing = x.ne(x) if math.isnan(replaced) else x.eq(replaced)
    return build.where(is_missing, constant(np.array(values).astype(x.dtype)).broadcast(x.shape), x)


@operator("FeatureVectorizer", domain=ML)
def join(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut, or filled up with zeros, to its number of columns."""
    if len(inputs) != len(inputdimensions) or min(inputdimensions) < 0:
        raise ModelError(f"{len(inputs)} inputs cannot have {list(inputdimensions)} columns")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = x.reshape((x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, x.size)).cast(FLOAT32)
        kept = guards.smaller(rows.shape[1], width)
        parts.append(build.pad(rows.slice(1, 0, kept), (0, 0), (0, width - kept)))
    return build.concat(parts, 1)
