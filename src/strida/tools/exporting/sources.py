"""Fills in the C header and the example program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from string import Template

from strida.ir.dtypes import DType
from strida.ir.graph import TensorInfo
from strida.ir.sizes import Size
from strida.tools.exporting import threads
from strida.tools.exporting.package import Package, Status

_MESSAGES = {
    Status.OK: "no error",
    Status.ERROR_ARGUMENT: "a pointer is null, or the number of threads is out of range",
    Status.ERROR_SIZES: "no exported plan covers these inputs, or the sizes that their data gives",
    Status.ERROR_MEMORY: "the workspace or a tensor has too few bytes",
    Status.ERROR_WEIGHTS: "the weights come from another export",
    Status.ERROR_THREADS: "the threads could not be started",
}
_LAST_INFO = "{NULL, NULL, 0, 0, {0}, 0, 0, NULL}"


def header(package: Package, name: str, cpu: str, classes: Mapping[str, Sequence[str]]) -> str:
    inputs = []
    for info in package.inputs:
        array = package.example[info.name]
        inputs.append(_info(info, array.dtype, info.shape or ["open"] * array.ndim))
    outputs, lists = [], ""
    for number, info in enumerate(package.outputs):
        tensors = [plan.outputs[number] for plan in package.plans]
        axes = zip(*(x.shape for x in tensors), strict=False)
        shape = [sizes[0] if len(set(sizes)) == 1 else "open" for sizes in axes]
        listed = f"{name}_classes_{number}" if info.name in classes else "NULL"
        outputs.append(_info(info, tensors[0].dtype, shape, listed))
        if info.name in classes:
            names = _rows([*(f'"{_escaped(text)}"' for text in classes[info.name]), "NULL"])
            lists += f"static const char *const {listed}[] = {{\n{names}\n}};\n\n"
    messages = [*_MESSAGES.values(), *(f"{node}: an index is out of range" for node in package.failures)]
    return _fill(
        "header.h.in",
        name,
        target=package.target.triple,
        cpu=cpu,
        plans="\n".join(f" *   {_escaped(plan).replace('/', ' / ')}" for plan in package.coverage),
        input_count=len(inputs),
        output_count=len(outputs),
        max_rank=package.max_rank,
        weights_bytes=package.weights.size,
        state_bytes=package.state.size,
        max_threads=threads.MAX_THREADS,
        pool_bytes=f"{threads.FIXED_BYTES} + {threads.BYTES_PER_THREAD} * (size_t)(threads)",
        statuses=_rows(f"{name.upper()}_{status.name} = {status.value}" for status in Status),
        classes=lists,
        inputs=_rows([*inputs, _LAST_INFO]),
        outputs=_rows([*outputs, _LAST_INFO]),
        stack_kib=max(plan.stack_bytes for plan in package.plans) // 1024 + 1,
        capacity=package.capacity,
        messages=_rows((f'"{_escaped(message)}"' for message in messages), depth=2),
    )


def example(package: Package, name: str) -> str:
    shapes = ("x".join(map(str, package.example[info.name].shape)) for info in package.inputs)
    return _fill("example.c.in", name, shapes="".join(f'"{shape}", ' for shape in shapes))


def _fill(template: str, name: str, **fields: object) -> str:
    text = resources.files(__package__).joinpath(template).read_text("ascii")
    return Template(text).substitute(fields, name=name, NAME=name.upper())


def _info(info: TensorInfo, dtype: DType, shape: Sequence[Size | str], classes: str = "NULL") -> str:
    sizes = ", ".join(str(size if isinstance(size, int) else -1) for size in shape) or "0"
    meaning = f"{float(info.scale or 0)!r}, {info.zero_point or 0}, {classes}"
    return f'{{"{_escaped(info.name)}", "{dtype}", {dtype.itemsize}, {len(shape)}, {{{sizes}}}, {meaning}}}'


def _rows(rows: Iterable[str], depth: int = 1) -> str:
    return ",\n".join("    " * depth + row for row in rows)


def _escaped(text: str) -> str:
    """Text from a model, safe inside a C string. A question mark could begin a trigraph."""

    def written(byte: int) -> str:
        if byte in b'"\\?':
            return f"\\{chr(byte)}"
        return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"

    return "".join(map(written, text.encode(errors="replace")))
