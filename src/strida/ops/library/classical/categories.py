"""Looks categories up in tables: in compiled code if they hold only numbers, and on the host if they hold strings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strida.errors import InputError, ModelError
from strida.ir import build
from strida.ir.dtypes import FLOAT32, INT64, STRING, Array, DType, is_float
from strida.ir.graph import ML, Node
from strida.ir.tensor import Tensor, constant
from strida.ops.context import NeedsHost
from strida.ops.library.classical.keys import key_type, keys_of
from strida.ops.memo import kept_for
from strida.ops.registry import host_operator, operator
from strida.reference import value_of

_KINDS = {"string": (STRING, "_Unused"), "int64": (INT64, -1), "float": (FLOAT32, -0.0)}  # with their defaults
_TABLES = [
    *(name for kind in _KINDS for name in (f"keys_{kind}s", f"values_{kind}s", f"default_{kind}")),
    *("keys_tensor", "values_tensor", "default_tensor", "classes_strings", "cats_strings", "cats_int64s"),
]


@operator("LabelEncoder", domain=ML, ignored=_TABLES)
def encode(x: Tensor, *, node: Node) -> Tensor:
    keys, values = _table(node.attributes, x.dtype)
    if values.dtype == STRING:
        raise NeedsHost("it gives strings")
    return build.take(constant(values), _search(constant(keys, x.dtype), x), 0)


def _search(keys: Tensor, x: Tensor) -> Tensor:
    """The position of each element among the keys, or else their number. The steps of the search are unrolled."""
    if is_float(x.dtype):  # NaN is a key like any other
        keys, x = (keys_of(each.widen(), np.iinfo(key_type(each.widen().dtype)).max) for each in (keys, x))
    ordered, positions = np.unique(value_of(keys)[::-1], return_index=True)  # the last of equal keys counts
    count, table = len(ordered), constant(ordered)
    found = build.full(x.shape, 0, INT64)
    if not count:
        return found
    while count > 1:
        half = count // 2
        found, count = build.where(build.take(table, found + half, 0) <= x, found + half, found), count - half
    is_known = build.take(table, found, 0).eq(x)
    return build.where(is_known, build.take(keys.size - 1 - constant(positions, INT64), found, 0), keys.size)


@host_operator("LabelEncoder", "CategoryMapper", domain=ML, ignored=_TABLES)
def encode_on_host(x: Array, *, node: Node) -> Array:
    def indexed() -> tuple[dict[Any, int], Array]:
        keys, values = _table(node.attributes, x.dtype)
        return {_comparable(key): row for row, key in enumerate(keys.tolist())}, values

    rows, values = kept_for(node, indexed, x.dtype)
    found = np.array([rows.get(_comparable(key), -1) for key in x.ravel().tolist()], INT64)
    return values.take(found).reshape(x.shape)


def _comparable(key: Any) -> Any:
    return key if key == key else None


def _table(attributes: Mapping[str, Any], dtype: DType) -> tuple[Array, Array]:
    """The keys, and their values with the default after them."""
    if (strings := attributes.get("classes_strings", attributes.get("cats_strings"))) is not None:
        numbers = np.array(attributes.get("cats_int64s", range(len(strings))), INT64)
        keys, values = (np.array(strings, STRING), numbers)[:: 1 if dtype == STRING else -1]  # it works both ways
    else:
        keys, values = (_listed(attributes, side) for side in ("keys", "values"))
    if len(keys) != len(values) or (keys.dtype == STRING) != (dtype == STRING):
        raise ModelError(f"{len(keys)} keys of {keys.dtype} do not fit {len(values)} values and an input of {dtype}")
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", _KINDS[kind][1]))
    return keys, np.append(values, np.asarray(default, values.dtype))


def _listed(attributes: Mapping[str, Any], side: str) -> Array:
    for kind, (dtype, _) in _KINDS.items():
        if f"{side}_{kind}s" in attributes:
            return np.array(attributes[f"{side}_{kind}s"], dtype)
    return np.ravel(attributes[f"{side}_tensor"])


@operator("OneHotEncoder", domain=ML)
def one_hot(x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1) -> Tensor:
    if cats_strings or not cats_int64s:
        raise ModelError(f"an input of {x.dtype} needs categories that are integers")
    categories, x = constant(cats_int64s, INT64), x.cast(INT64)
    if zeros:
        return x.unsqueeze(-1).eq(categories).cast(FLOAT32)
    column = build.checked(_search(categories, x), len(cats_int64s))  # an unknown category fails the run
    return column.unsqueeze(-1).eq(build.arange(len(cats_int64s))).cast(FLOAT32)


@host_operator("OneHotEncoder", domain=ML, ignored=["cats_int64s"])
def one_hot_on_host(x: Array, *, cats_strings: Sequence[str], zeros: int = 1, node: Node) -> Array:
    columns = kept_for(node, lambda: {category: column for column, category in enumerate(cats_strings)})
    found = np.array([columns.get(text, -1) for text in x.flat], INT64).reshape(x.shape)
    if not zeros and (found < 0).any():
        raise InputError(f"there is no category {x[found < 0][0]!r}")
    return np.asarray(found[..., None] == np.arange(len(cats_strings)), FLOAT32)
