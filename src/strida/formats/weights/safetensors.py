"""Reads safetensors files. Their own library would copy each tensor, and has no bfloat16 for NumPy."""

from __future__ import annotations

import json
from pathlib import Path

from strida.errors import ModelError
from strida.formats.files import ModelFile
from strida.formats.weights.stored import Encoding, StoredTensor, check_extents, parsing

_ENCODINGS = {
    "BOOL": Encoding("bool", 1),
    "BF16": Encoding("bfloat16", 2),
    "F8_E4M3": Encoding("float8_e4m3fn", 1),
    "F8_E5M2": Encoding("float8_e5m2", 1),
    **{f"F{bits}": Encoding(f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": Encoding(f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": Encoding(f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


def read(path: Path) -> dict[str, StoredTensor]:
    data = ModelFile.open(path).data
    if data[:20] == b"version https://git-":
        raise ModelError(f"{path} is a Git LFS pointer, not the weights; fetch the real file with `git lfs pull`")
    with parsing(path):
        data_start = 8 + int.from_bytes(data[:8], "little")
        if data_start > len(data):
            raise ValueError(f"its header ends at byte {data_start} of {len(data)}")
        tensors = {}
        for name, entry in json.loads(data[8:data_start]).items():
            if name == "__metadata__":
                continue
            shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
            if entry["dtype"] not in _ENCODINGS:
                raise ValueError(f'"{name}" has the unknown type {entry["dtype"]}')
            if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
                raise ValueError(f'"{name}" has a size or an offset that is no natural number')
            tensors[name] = StoredTensor(data, data_start + start, shape, _ENCODINGS[entry["dtype"]])
            if tensors[name].end != data_start + end:
                raise ValueError(f'{end - start} bytes do not hold "{name}", which is {entry["dtype"]} {list(shape)}')
        check_extents(tensors, data_start, len(data))
    return tensors
