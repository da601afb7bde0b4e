"""What an export's functions return."""

from __future__ import annotations

import enum

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, I64, Builder, Value
from strida.tools.exporting.processor_check import is_suitable


class Status(enum.IntEnum):
    ERROR_PROCESSOR = -2  # new ones go below the others, as ERROR_INDEX has all the numbers above
    ERROR_CAPACITY = -1
    OK = 0
    ERROR_ARGUMENT = enum.auto()
    ERROR_SIZES = enum.auto()
    ERROR_MEMORY = enum.auto()
    ERROR_WEIGHTS = enum.auto()
    ERROR_THREADS = enum.auto()
    ERROR_INDEX = enum.auto()  # and upwards: one for each node that can meet a bad index


def messages(capacity: int, indexing_nodes: list[str]) -> list[str]:
    """For each status, from the lowest."""
    return [
        "this processor lacks instructions that the code needs; export for a lesser one",
        f"a size that depends on data is beyond the capacity of {capacity}; export with a larger one",
        "no error",
        "a pointer is null, or the number of threads is out of range",
        "no exported plan covers these inputs, or the sizes that their data gives",
        "the workspace or a tensor has too few bytes",
        "the weights come from another export",
        "the threads could not be started",
        *(f"{node}: an index is out of range" for node in indexing_nodes),
    ]


def is_null(pointer: Value) -> Value:
    return pointer.cast(I64).eq(0)


def fail_if(condition: Value, status: Status) -> None:
    k = condition.builder
    with k.when(condition):
        k.give(k.value(status, I32))


def require_processor(k: Builder, target: Target) -> None:
    fail_if(~is_suitable(k, target), Status.ERROR_PROCESSOR)
