"""The Open Inference Protocol over REST, with Triton's extensions for binary tensors and for sequences."""

from __future__ import annotations

import json
import math
import struct
from typing import Any

import numpy as np
from starlette.responses import Response

from strida.errors import InputError, UnsupportedError
from strida.ir.dtypes import BOOL, STRING, Array, DType, named
from strida.ir.graph import TensorInfo
from strida.limits import MAX_RANK
from strida.serve.fields import field, parsed, refuse_option
from strida.serve.graphs import GraphService, Turn

HEADER_LENGTH = "Inference-Header-Content-Length"
EXTENSIONS = ["binary_tensor_data", "sequence"]

_TYPES = {"BOOL": "bool", "FP16": "float16", "FP32": "float32", "FP64": "float64", "BF16": "bfloat16"} | {
    f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)
}
_LENGTH = struct.Struct("<I")  # before each string


def metadata(service: GraphService) -> dict[str, Any]:
    def described(info: TensorInfo) -> dict[str, Any]:
        shape = [size if isinstance(size, int) else -1 for size in (info.shape if info.shape is not None else [""])]
        return {"name": info.name, "datatype": _datatype(info.dtype or named("float32")), "shape": shape}

    sides = {"inputs": service.model.inputs, "outputs": service.model.outputs}
    about = {"name": service.name, "versions": ["1"], "platform": "strida"}
    return about | {side: list(map(described, infos)) for side, infos in sides.items()}


async def infer(service: GraphService, body: bytes, header_length: str | None) -> Response:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 20):
        raise InputError(f"{HEADER_LENGTH} must be a number of bytes")
    end = len(body) if header_length is None else int(header_length)
    request, binary = parsed(body[:end]), memoryview(body)[end:]
    inputs: dict[str, Array] = {}
    for entry in field(request, "inputs", list):
        if (name := field(entry, "name", str)) in inputs:
            raise InputError(f"the input {name!r:.100} is given twice")
        inputs[name], binary = _tensor(name, entry, binary)
    if binary:
        raise InputError(f"{len(binary):,} bytes follow the last input")
    parameters = field(request, "parameters", dict, {})
    wanted, identity = _wanted(service, request, parameters), field(request, "id", str, None)
    outputs = await service.infer(inputs, _turn(parameters))
    entries, blocks = list[dict[str, Any]](), []
    for name, is_binary in wanted.items():
        y = np.asarray(outputs[name])
        entries.append({"name": name, "datatype": _datatype(y.dtype), "shape": y.shape})
        if is_binary:
            blocks.append(_as_bytes(y))
            entries[-1]["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            entries[-1]["data"] = y.ravel().tolist()
    about = {"model_name": service.name, "model_version": "1"} | ({} if identity is None else {"id": identity})
    head = json.dumps(about | {"outputs": entries}, separators=(",", ":")).encode()
    if not blocks:
        return Response(head, media_type="application/json")
    return Response(b"".join([head, *blocks]), 200, {HEADER_LENGTH: str(len(head))}, "application/octet-stream")


def _wanted(service: GraphService, request: dict[str, Any], parameters: dict[str, Any]) -> dict[str, bool]:
    """Whether each output is to be binary."""
    is_binary, names = field(parameters, "binary_data_output", bool, False), [x.name for x in service.model.outputs]
    wanted = {}
    for entry in field(request, "outputs", list, []):
        if (name := field(entry, "name", str)) not in names:
            raise InputError(f"the model has no output {name!r:.100}; it has {', '.join(map(repr, names))}")
        wanted[name] = field(_own_parameters(entry), "binary_data", bool, is_binary)
    return wanted or dict.fromkeys(names, is_binary)


def _own_parameters(entry: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = field(entry, "parameters", dict, {})
    for name in ("shared_memory_region", "classification"):
        if parameters.get(name):
            refuse_option(name)
    return parameters


def _turn(parameters: dict[str, Any]) -> Turn | None:
    if not (sequence := field(parameters, "sequence_id", (int, str), 0)):
        return None
    if len(str(sequence)) > 128:
        raise InputError("a sequence_id has at most 128 characters")
    return Turn(sequence, *(field(parameters, f"sequence_{flag}", bool, False) for flag in ("start", "end")))


def _tensor(name: str, entry: Any, binary: memoryview) -> tuple[Array, memoryview]:
    """And the bytes that it leaves."""
    datatype, shape = field(entry, "datatype", str), field(entry, "shape", list)
    if datatype != "BYTES" and datatype not in _TYPES:
        raise InputError(f"the input {name!r:.100} has the unknown datatype {datatype!r:.100}")
    if len(shape) > MAX_RANK or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InputError(f"the shape of the input {name!r:.100} must be a list of sizes, not {shape!r:.100}")
    dtype = STRING if datatype == "BYTES" else named(_TYPES[datatype])
    size = field(_own_parameters(entry), "binary_data_size", int, None)
    try:
        if size is not None and not 0 <= size <= len(binary):
            raise ValueError(f"it claims {size:,} bytes, and {len(binary):,} are left")
        flat = _from_json(field(entry, "data", list), dtype) if size is None else _from_bytes(binary[:size], dtype)
        if flat.size != math.prod(shape):
            raise ValueError(f"it has {flat.size:,} elements")
        return flat.reshape(shape), binary[size or 0 :]
    except (ValueError, OverflowError, struct.error) as error:
        raise InputError(f"the data of {name!r:.100} is not {datatype} {shape}: {error}") from None


def _from_json(data: list[Any], dtype: DType) -> Array:
    """NumPy alone would also read numbers from strings, and cut off fractions."""
    items = np.array(data, object).ravel()
    allowed = {str} if dtype == STRING else {bool} if dtype == BOOL else {int} if dtype.kind in "iu" else {int, float}
    if odd := set(map(type, items)) - allowed:
        raise ValueError(f"it holds a {odd.pop().__name__}")
    with np.errstate(over="ignore"):
        return np.array(items.tolist(), dtype)


def _from_bytes(data: memoryview, dtype: DType) -> Array:
    if dtype != STRING:
        return np.frombuffer(data, np.uint8) != 0 if dtype == BOOL else np.frombuffer(data, dtype)
    strings = []
    while data:
        if (end := _LENGTH.size + _LENGTH.unpack_from(data)[0]) > len(data):
            raise ValueError("a string runs past the end")
        strings.append(str(data[_LENGTH.size : end], "utf-8"))
        data = data[end:]
    return np.array(strings, STRING)


def _as_bytes(y: Array) -> bytes:
    if y.dtype != STRING:
        return y.tobytes()
    return b"".join(_LENGTH.pack(len(data := text.encode(errors="replace"))) + data for text in y.ravel().tolist())


def _datatype(dtype: DType) -> str:
    if dtype == STRING:
        return "BYTES"
    if (found := next((key for key, name in _TYPES.items() if name == dtype.name), None)) is None:
        raise UnsupportedError(f"the protocol has no datatype for {dtype}")
    return found
