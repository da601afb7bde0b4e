"""The files for JavaScript: WebAssembly, its weights, and a module that loads them.

An object file is already a valid module, with its addresses as if it were linked alone. It only imports what a linker
would have made: the memory, the stack pointer and the table of functions.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from strida.codegen.cpu import jit
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.llvm import Function
from strida.errors import UnsupportedError
from strida.tools.exporting import glue
from strida.tools.exporting.linking import link, with_attributes
from strida.tools.exporting.package import Described, Package
from strida.tools.exporting.statuses import Status
from strida.tools.exporting.templates import filled

_RELAXED = "relaxed-simd"
_MAGIC_AND_VERSION = 8  # bytes
_CUSTOM_SECTION, _DATA_SECTION = 0, 11
_STACK_MARGIN = 256 << 10  # bytes; nothing guards the stack's end, and memory is cheap here
_ARRAYS = {  # narrow floats are handed over as their bits
    **{f"{kind}{bits}": f"{kind.title()}{bits}Array" for kind in ("int", "uint") for bits in (8, 16, 32)},
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
    "float32": "Float32Array",
    "float64": "Float64Array",
    "bool": "Uint8Array",
    "float16": "Uint16Array",
    "bfloat16": "Uint16Array",
}


def files(package: Package, name: str, classes: Mapping[str, Sequence[str]]) -> dict[str, Sequence[bytes | memoryview]]:
    """Relaxed SIMD makes a second module of the same kernels, in which each product is fused with its sum."""
    functions = glue.public_functions(package)
    public = {stem: with_attributes(function, f'"wasm-export-name"="{stem}"') for stem, function in functions.items()}
    modules = {f"{name}.wasm": _module(public, replace(package.target, features=package.target.features - {_RELAXED}))}
    if _RELAXED in package.target.features:
        modules[f"{name}.relaxed.wasm"] = _module(public, package.target)
    inputs, outputs = package.described_inputs(), package.described_outputs()
    data_bytes = max(len(x) for module in modules.values() for kind, x in _sections(module) if kind == _DATA_SECTION)
    model = {
        "inputs": [_info(x, None) for x in inputs],
        "outputs": [_info(x, classes.get(x.name)) for x in outputs],
        "plans": package.coverage,
        "statuses": {status.name: status.value for status in Status},
        "messages": package.messages,
        "hasRelaxed": _RELAXED in package.target.features,
        "maxRank": package.max_rank,
        "functions": len(jit.with_callees(public.values())),
        "stackEnd": data_bytes + package.stack_bytes + _STACK_MARGIN,
        "weightsBytes": package.weights.size,
        "stateBytes": package.state.size,
    }
    arrays = ", ".join(sorted({f"{x.dtype}: {_array(x)}" for x in inputs + outputs}))
    return {
        **{file: [module] for file, module in modules.items()},
        f"{name}.weights": package.weights.pieces,
        f"{name}.mjs": [filled("module.mjs", name, model=json.dumps(model), arrays=arrays)],
        f"{name}.d.mts": [
            filled("module.d.mts", name, inputs=_fields(inputs, "Input"), outputs=_fields(outputs, "Tensor"))
        ],
    }


def _module(public: Mapping[str, Function], target: Target) -> bytes:
    """Without the sections that only a linker would read."""
    code = link(public, target)
    return code[:_MAGIC_AND_VERSION] + b"".join(x for kind, x in _sections(code) if kind != _CUSTOM_SECTION)


def _sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    """Each is a byte for its kind, its length in LEB128, and its content."""
    start = _MAGIC_AND_VERSION
    while start < len(module):
        content = next(place for place in range(start + 1, len(module)) if module[place] < 0x80) + 1
        end = content + sum((byte & 0x7F) << 7 * n for n, byte in enumerate(module[start + 1 : content]))
        yield module[start], module[start:end]
        start = end


def _array(tensor: Described) -> str:
    if tensor.dtype.name not in _ARRAYS:
        raise UnsupportedError(f"cannot export {tensor.name!r}, as JavaScript has no array of {tensor.dtype}")
    return _ARRAYS[tensor.dtype.name]


def _info(tensor: Described, classes: Sequence[str] | None) -> dict[str, object]:
    quantised = {"scale": tensor.scale, "zeroPoint": tensor.zero_point} if tensor.scale else {}
    named = {"classes": classes} if classes else {}
    return {"name": tensor.name, "type": tensor.dtype.name, "shape": tensor.shape, **quantised, **named}


def _fields(tensors: Sequence[Described], type: str) -> str:
    return "\n".join(f"  {json.dumps(x.name)}: {type}<{_array(x)}>;" for x in tensors)
