"""Checks what the caller passes against what the model takes, and converts it where nothing is lost."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from strida.devices.dlpack import from_dlpack
from strida.devices.memory import DeviceArray
from strida.errors import InputError
from strida.ir.dtypes import STRING, Array, DType, ValueMap, is_float, is_integer
from strida.ir.graph import TensorInfo

Shapes: TypeAlias = dict[str, tuple[int | str, ...]]  # by the input's name


def describe(info: TensorInfo) -> str:
    shape = "" if info.shape is None else f" [{', '.join(map(str, info.shape))}]"
    kind = "" if info.kind == "tensor" else f"{info.kind} of "
    kind += "" if info.key_dtype is None else f"{describe(TensorInfo('', info.key_dtype))} to "
    return f"{kind}{'string' if info.dtype == STRING else info.dtype or 'any type'}{shape}"


def nearest(name: str, names: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    close = difflib.get_close_matches(str(name), list(names), n=5, cutoff=0.3)
    return f"; the nearest are {', '.join(map(repr, close))}" if close else ""


def checked_shapes(shapes: Mapping[str, Sequence[int | str]]) -> Shapes:
    """The `shapes` option in plain types."""

    def is_size(size: object) -> bool:
        return bool(size) if isinstance(size, str) else isinstance(size, SupportsIndex) and int(size) >= 0

    def is_shape(shape: object) -> bool:
        return isinstance(shape, list | tuple) and all(map(is_size, shape))

    if not isinstance(shapes, Mapping) or not all(map(is_shape, shapes.values())):
        raise InputError(f"shapes maps inputs to lists of sizes and names, as in {{'x': ['batch', 3]}}; got {shapes!r}")
    return {name: tuple(n if isinstance(n, str) else int(n) for n in shape) for name, shape in shapes.items()}


def prepare(infos: Sequence[TensorInfo], feeds: Mapping[str, Any], on_device: bool = False) -> dict[str, Any]:
    """With `on_device`, a DeviceArray that needs no conversion stays as it is."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"run takes a dict from input names to arrays, not a {type(feeds).__name__}")
    names = dict.fromkeys(info.name for info in infos)
    for name in feeds:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; it takes {', '.join(map(repr, names)) or 'none'}")
    values: dict[str, Any] = {}
    for info in infos:
        if info.name not in feeds and not info.kind.startswith("optional"):
            raise InputError(f"the input {info.name!r} is missing; expected {describe(info)}")
        value = feeds.get(info.name)
        if value is None and info.kind.startswith("optional"):
            values[info.name] = None
        elif info.kind == "map":
            values[info.name] = _as_map(info, value)
        elif info.kind == "map sequence" and isinstance(value, list | tuple):
            values[info.name] = [_as_map(info, item) for item in value]
        elif not info.kind.endswith("sequence"):
            is_dense = value.flags.carray if type(value) is np.ndarray else on_device and isinstance(value, DeviceArray)
            values[info.name] = value if is_dense and _needs_no_conversion(info, value) else as_array(info, value)
        elif isinstance(value, list | tuple):
            values[info.name] = [as_array(TensorInfo(info.name, info.dtype), item) for item in value]
        else:
            raise InputError(f"the input {info.name!r} is a {type(value).__name__}; expected a list of arrays")
    return values


def _as_map(info: TensorInfo, value: Any) -> ValueMap:
    if not isinstance(value, Mapping):
        raise InputError(f"the input {info.name!r} is a {type(value).__name__}; expected a dict, as a {describe(info)}")
    keys = as_array(TensorInfo(info.name, info.key_dtype, (len(value),)), list(value), "list of keys of")
    values = as_array(TensorInfo(info.name, info.dtype, (len(value),)), list(value.values()), "list of values of")
    result = ValueMap(zip(keys.tolist(), values.tolist(), strict=True))
    result.dtype = values.dtype
    return result


def as_array(info: TensorInfo, value: Any, role: str = "input") -> Array:
    """`value` as a dense, aligned array of the declared type and shape."""

    def refuse(what: str, advice: str = "") -> InputError:
        return InputError(f"the {role} {info.name!r} {what}; expected {describe(info)}{advice}")

    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | DeviceArray)
        array = from_dlpack(value) if foreign else np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise refuse(f"is not an array ({error})") from error
    came = f"is {array.dtype} {list(array.shape)}"
    if not _fits(info, array.shape):
        raise refuse(came, _how_to_open(info, array.shape) if role == "input" else "")
    dtype = array.dtype.newbyteorder("=") if info.dtype is None else info.dtype
    if array.size and not _converts(array.dtype, dtype):
        raise refuse(came)
    with np.errstate(all="ignore"):
        converted: Array = np.require(array, dtype, ["C", "A", "E"])
        if array.dtype != dtype and is_integer(array.dtype) and not _same_integers(array, converted):
            raise refuse(f"{came}, with values that {dtype} cannot hold")
    return np.asarray(_as_text(converted), STRING) if dtype == STRING else converted


def _as_text(strings: Array) -> Any:
    """Bytes are what LiteRT takes. Other objects, such as pandas' NaN, are written out, as onnxruntime has it."""
    text = np.frompyfunc(lambda x: x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x), 1, 1)
    return text(strings)


def _how_to_open(info: TensorInfo, shape: Sequence[int]) -> str:
    if info.shape is None or len(info.shape) != len(shape):
        return ""
    sizes = enumerate(zip(info.shape, shape, strict=True))
    opened = [f"size{axis}" if isinstance(size, int) and size != actual else size for axis, (size, actual) in sizes]
    return f". If the model allows other sizes than its file declares, load it with shapes={ {info.name: opened} }"


def _needs_no_conversion(info: TensorInfo, value: Any) -> bool:
    is_native = isinstance(value, DeviceArray) if info.dtype is None else info.dtype == value.dtype != STRING
    return is_native and _fits(info, value.shape)


def _fits(info: TensorInfo, shape: Sequence[int]) -> bool:
    return info.shape is None or (
        len(shape) == len(info.shape)
        and all(size == actual or not isinstance(size, int) for size, actual in zip(info.shape, shape, strict=True))
    )


def _converts(source: DType, target: DType) -> bool:
    if source.newbyteorder("=") == target:
        return True
    if target == STRING:
        return source.kind in "UST"
    if source.kind in "OUSTMmc":
        return False
    return is_float(target) or (source.kind in "iub" and is_integer(target))


def _same_integers(source: Array, converted: Array) -> bool:
    return bool(((converted.astype(source.dtype) == source) & ((converted < 0) == (source < 0))).all())
