"""Fills in the files for a C program: the header, the example and those for CMake."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from strida.codegen.cpu.target import Target
from strida.ir.dtypes import ALIGNMENT
from strida.tools.exporting import glue, threads
from strida.tools.exporting.linking import link, public_bytes
from strida.tools.exporting.package import Described, Package
from strida.tools.exporting.statuses import Status
from strida.tools.exporting.templates import filled

PROJECT = "CMakeLists.txt"
_LAST_INFO = "{NULL, NULL, 0, 0, {0}, 0, 0, NULL}"


def files(
    package: Package, name: str, cpu: str, classes: Mapping[str, Sequence[str]]
) -> dict[str, Sequence[bytes | memoryview]]:
    """Without an operating system there are no files to read, so the weights are in the object."""
    target = package.target
    public = {f"{name}_{stem}": function for stem, function in glue.public_functions(package).items()}
    if not target.is_hosted:
        public[f"{name}_weights"] = public_bytes(f"{name}_weights", b"".join(package.weights.pieces), ALIGNMENT)
    object_name = f"{name}.obj" if target.system == "windows" else f"{name}.o"
    build = filled("target.cmake", name, object=object_name, libraries=_libraries(target))
    return {
        object_name: [link(public, target)],
        f"{name}.h": [_header(package, name, cpu, classes)],
        **({f"{name}.weights": package.weights.pieces} if target.is_hosted else {}),
        f"{name}_example.c": [_example(package, name) if target.is_hosted else _firmware_example(package, name)],
        f"{name}.strida.cmake": [build],
        PROJECT: [filled(PROJECT, name)],
    }


def _libraries(target: Target) -> str:
    has_pthreads_apart = target.system == "linux" and "android" not in target.triple
    return "" if target.system == "windows" else "m pthread" if has_pthreads_apart else "m"


def _header(package: Package, name: str, cpu: str, classes: Mapping[str, Sequence[str]]) -> bytes:
    outputs, lists = [], ""
    for number, output in enumerate(package.described_outputs()):
        listed = f"{name}_classes_{number}" if output.name in classes else "NULL"
        outputs.append(_info(output, listed))
        if output.name in classes:
            names = _rows([*(f'"{_escaped(text)}"' for text in classes[output.name]), "NULL"])
            lists += f"static const char *const {listed}[] = {{\n{names}\n}};\n\n"
    pool_bytes = f"{threads.FIXED_BYTES} + {threads.BYTES_PER_THREAD} * (size_t)(threads)"
    template = "hosted.h" if package.target.is_hosted else "firmware.h"
    extra = filled(template, name, max_threads=threads.MAX_THREADS, bytes=pool_bytes)
    return filled(
        "header.h",
        name,
        target=package.target.triple,
        cpu=cpu,
        libraries=" ".join(f"-l{library}" for library in _libraries(package.target).split()) or "nothing else",
        plans="\n".join(f" *   {_escaped(plan).replace('/', ' / ')}" for plan in package.coverage),
        input_count=len(package.inputs),
        output_count=len(outputs),
        max_rank=package.max_rank,
        weights_bytes=package.weights.size,
        state_bytes=package.state.size,
        workspace_bytes=package.workspace_bytes(),
        statuses=_rows(f"{name.upper()}_{status.name} = {status.value}" for status in Status),
        classes=lists,
        inputs=_rows([*map(_info, package.described_inputs()), _LAST_INFO]),
        outputs=_rows([*outputs, _LAST_INFO]),
        stack_kib=package.stack_bytes // 1024,
        for_the_system=extra.decode(),
        messages=_rows((f'"{_escaped(message)}"' for message in package.messages), depth=2),
    )


def _example(package: Package, name: str) -> bytes:
    shapes = ("x".join(map(str, package.example[info.name].shape)) for info in package.inputs)
    return filled("example.c", name, shapes="".join(f'"{shape}", ' for shape in shapes))


def _firmware_example(package: Package, name: str) -> bytes:
    registers, arrays = package.first_registers, [package.example[info.name] for info in package.inputs]
    inputs = {f"input_{number}": (x.nbytes, x.shape) for number, x in enumerate(arrays)}
    made = package.plans[0].executable.outputs[: len(package.outputs)]
    outputs = {f"output_{number}": (registers[x.size], ()) for number, x in enumerate(made)}

    def tensors(buffers: Mapping[str, tuple[int, Sequence[int]]]) -> str:
        structs = (f"{{{x}, {size}, {len(shape)}, {_shape(shape)}}}" for x, (size, shape) in buffers.items())
        return _rows([*structs, "{NULL, 0, 0, {0}}"])

    buffers = (f"static _Alignas(8) unsigned char {x}[{max(size, 1)}];" for x, (size, _) in (inputs | outputs).items())
    return filled("firmware.c", name, buffers="\n".join(buffers), inputs=tensors(inputs), outputs=tensors(outputs))


def _info(tensor: Described, classes: str = "NULL") -> str:
    name, dtype, shape, scale, zero_point = tensor
    meaning = f"{scale!r}, {zero_point}, {classes}"
    return f'{{"{_escaped(name)}", "{dtype}", {dtype.itemsize}, {len(shape)}, {_shape(shape)}, {meaning}}}'


def _shape(sizes: Sequence[int]) -> str:
    return f"{{{', '.join(map(str, sizes)) or 0}}}"


def _rows(rows: Iterable[str], depth: int = 1) -> str:
    return ",\n".join("    " * depth + row for row in rows)


def _escaped(text: str) -> str:
    """Text from a model, safe inside a C string. A question mark could begin a trigraph."""

    def written(byte: int) -> str:
        if byte in b'"\\?':
            return f"\\{chr(byte)}"
        return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"

    return "".join(map(written, text.encode(errors="replace")))
