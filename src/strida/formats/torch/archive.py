"""Reads what `torch.export.save` writes: a ZIP archive of JSON and raw weights. Its pickles are never opened."""

from __future__ import annotations

import io
import json
import re
import struct
import zipfile
from typing import Any

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.formats.files import ModelFile
from strida.formats.torch.aten import AtenGraph, Call, Program, Variable
from strida.ir.dtypes import BOOL, FLOAT64, INT64, Array, DType, named

_SCHEMA = 8
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_NUMBERS = {"as_sym_int": INT64, "as_sym_float": FLOAT64, "as_sym_bool": BOOL}
_PLAIN = {"as_int", "as_ints", "as_int_lists", "as_bool", "as_bools", "as_string", "as_strings", "as_operator"}
_WITHOUT_EFFECT = {"as_none", "as_memory_format", "as_layout", "as_device"}
_KEYWORD = 2
_STRIDED = 7
_STAND_IN = 2  # for a size that depends on data
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Window(io.RawIOBase):
    """Lets `zipfile` read a mapped file without a copy, and without moving that file's own position."""

    def __init__(self, data: memoryview) -> None:
        self.data, self.position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(offset + (0, self.position, len(self.data))[whence], 0)
        return self.position

    def read(self, size: int = -1) -> bytes:
        piece = bytes(self.data[self.position :][: size if size >= 0 else None])
        self.position += len(piece)
        return piece


class Archive:
    def __init__(self, file: ModelFile) -> None:
        self.name, self.data = file.name, memoryview(file.data)
        self.zip = zipfile.ZipFile(_Window(self.data))
        self.members = {info.filename.partition("/")[2]: info for info in self.zip.infolist()}

    def content(self, path: str) -> memoryview:
        if (info := self.members.get(path)) is None:
            raise ModelError(f"{self.name} lacks {path}; it is damaged, or was saved by a PyTorch older than 2.9")
        if info.compress_type != zipfile.ZIP_STORED:
            return memoryview(self.zip.read(info))
        start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self.data, info.header_offset))
        return self.data[start : start + info.file_size]

    def json(self, path: str) -> Any:
        return json.loads(bytes(self.content(path)))

    def program(self) -> Program:
        models = [match[1] for path in self.members if (match := re.fullmatch(r"models/([^/]+)\.json", path))]
        if not models:
            raise ModelError(f"{self.name} holds no program; it is truncated or damaged, or has only compiled code")
        model = "model" if "model" in models else models[0]
        document = self.json(f"models/{model}.json")
        if (major := document["schema_version"]["major"]) != _SCHEMA:
            raise UnsupportedError(f"{self.name} has version {major} of PyTorch's schema, and Strida reads {_SCHEMA}")
        stored = {
            name: (f"data/{folder}/{entry['path_name']}", entry)
            for folder in ("weights", "constants")
            for name, entry in self.json(f"data/{folder}/{model}_{folder}_config.json")["config"].items()
        }
        signature, weights, writes = document["graph_module"]["signature"], {}, {}
        for kind, spec in map(_only, signature["input_specs"]):
            if kind in ("parameter", "buffer", "tensor_constant"):
                name = spec[f"{kind}_name"]
                weights[spec["arg"]["name"]] = name, self.weight(name, *stored[name])
        inputs = {name: argument for argument, (name, _) in weights.items()}
        for position, (kind, spec) in enumerate(map(_only, signature["output_specs"])):
            if kind.endswith("_mutation"):
                name = spec[kind.replace("_mutation", "_name")]
                writes[position] = name if kind == "user_input_mutation" else inputs[name]
        ranges = {name: (x["min_val"], x["max_val"]) for name, x in document["range_constraints"].items()}
        graph = _GraphReader(document["graph_module"]["graph"]).graph()
        return Program(graph, weights, writes, ranges, document.get("guards_code", []))

    def weight(self, name: str, path: str, entry: dict[str, Any]) -> Array:
        if entry["use_pickle"] or entry["tensor_meta"]["layout"] != _STRIDED:
            raise UnsupportedError(f"{name} is no plain tensor, so it was pickled, and Strida runs no pickled code")
        x = _tensor(name, entry["tensor_meta"])
        if 0 in x.shape:
            return np.empty(x.traced_shape, x.dtype)
        item, offset = x.dtype.itemsize, x.traced_offset
        if not len(content := self.content(path)):
            raise ModelError(f"{self.name} holds no values for {name}; the module had fake or meta tensors")
        strides = [stride * item for stride in x.traced_strides]
        return np.ndarray(x.traced_shape, x.dtype, np.frombuffer(content, np.uint8), offset * item, strides)


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    ((kind, content),) = union.items()
    return kind, content


def _dtype(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"PyTorch's element type {code} is not supported")
    return named(_DTYPES[code])


def _symbolic(number: dict[str, Any]) -> tuple[Any, Any]:
    """The number or its formula, and its value when traced. A formula is SymPy's source, and is never evaluated."""
    kind, content = _only(number)
    if kind != "as_expr":
        return content, content
    simple = re.fullmatch(r"Symbol\('(\w+)'[\w=, ]*\)", content["expr_str"])
    return simple[1] if simple else content["expr_str"], _only(content["hint"])[1] if content["hint"] else _STAND_IN


def _tensor(name: str, meta: dict[str, Any]) -> Variable:
    sizes, strides = ([_symbolic(x) for x in meta[key]] for key in ("sizes", "strides"))
    shape, offset = tuple(size for size, _ in sizes), _symbolic(meta["storage_offset"])[1]
    traced_shape, traced_strides = (tuple(value for _, value in each) for each in (sizes, strides))
    return Variable(name, _dtype(meta["dtype"]), shape, None, traced_shape, traced_strides, offset)


class _GraphReader:
    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document

    def graph(self) -> AtenGraph:
        inputs, outputs = ([self.argument(*_only(x)) for x in self.document[key]] for key in ("inputs", "outputs"))
        calls = [self.call(node) for node in self.document["nodes"]]
        return AtenGraph([x if isinstance(x, Variable) else None for x in inputs], calls, outputs)

    def call(self, node: dict[str, Any]) -> Call:
        parts = node["target"].removeprefix("torch.ops.").split(".")
        given = [(x, self.argument(*_only(x["arg"]))) for x in node["inputs"]]
        args = tuple(value for x, value in given if x.get("kind") != _KEYWORD)
        keywords = {x["name"]: value for x, value in given if x.get("kind") == _KEYWORD}
        groups = (self.argument(*_only(x)) for x in node["outputs"])
        results = [x for group in groups for x in (group if isinstance(group, list) else [group])]
        variables = tuple(x if isinstance(x, Variable) else None for x in results)
        return Call(".".join(parts[:2]), ".".join(parts[2:]), args, keywords, variables)

    def argument(self, kind: str, content: Any) -> Any:
        if kind in _PLAIN or kind in _WITHOUT_EFFECT:
            return content if kind in _PLAIN else None
        if kind in _NUMBERS:
            inner, name = _only(content)
            if inner != "as_name":
                return self.argument(inner, name)
            formula, traced = _symbolic(self.document[f"{kind.removeprefix('as_')}_values"][name])
            return Variable(name, _NUMBERS[kind], formula=str(formula), traced_number=traced)
        match kind:
            case "as_tensor":
                return _tensor(content["name"], self.document["tensor_values"][content["name"]])
            case "as_optional_tensor":
                return self.argument(*_only(content))
            case "as_float":
                return float(content)  # infinities and NaN are written as text
            case "as_complex":
                return complex(float(content["real"]), float(content["imag"]))
            case "as_scalar_type":
                return _dtype(content)
            case "as_graph":
                return _GraphReader(content["graph"]).graph()
            case "as_tensors" | "as_optional_tensors" | "as_floats" | "as_sym_ints" | "as_sym_floats" | "as_sym_bools":
                return [self.argument(kind.removesuffix("s"), item) for item in content]
        raise UnsupportedError(
            f"the program has an argument of the kind {kind.removeprefix('as_')}, which Strida lacks"
        )
