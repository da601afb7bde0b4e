"""Everything that an export holds: the plans, and the weights, state and error codes that they share."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from strida.codegen.cpu.target import Target
from strida.errors import InputError, UnsupportedError
from strida.ir.dtypes import ALIGNMENT, Array
from strida.runtime.model import Model, session_of
from strida.runtime.plan import SEED_INPUT
from strida.tools.exporting.examples import Example
from strida.tools.exporting.planning import NativePlan, WholePlanner


class Status(enum.IntEnum):
    """What the C functions return."""

    ERROR_CAPACITY = -1  # below the others, as ERROR_INDEX has all the numbers above
    OK = 0
    ERROR_ARGUMENT = enum.auto()
    ERROR_SIZES = enum.auto()
    ERROR_MEMORY = enum.auto()
    ERROR_WEIGHTS = enum.auto()
    ERROR_THREADS = enum.auto()
    ERROR_INDEX = enum.auto()  # and upwards: one for each node that can meet a bad index


class Packed:
    """Arrays laid end to end, each on a cache line's boundary."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.offsets: dict[str, int] = {}
        self.pieces: list[bytes | memoryview] = []
        self.size = 0
        for key, array in arrays.items():
            padding = -array.nbytes % ALIGNMENT
            self.offsets[key] = self.size
            self.pieces += [array.ravel().view(np.uint8).data, bytes(padding)]
            self.size += array.nbytes + padding


class Package:
    def __init__(self, model: Model, examples: Sequence[Example], target: Target, capacity: int) -> None:
        self.target, self.inputs, self.outputs, self.capacity = target, model.inputs, model.outputs, capacity
        self.example = examples[0].arrays
        self.plans: list[NativePlan] = []
        executor, folded = session_of(model).compiled.executor, dict[str, Array]()
        for example in examples:
            values = example.arrays | {SEED_INPUT: np.array(0)}
            if all(plan.conditions.match(values) is None for plan in self.plans):
                self.plans.append(WholePlanner(executor, example, values).native_plan(target, capacity, folded))
        self._check_types(examples)
        self.coverage = [plan.describe({info.name for info in self.inputs}) for plan in self.plans]
        ranks = [x.rank for plan in self.plans for x in plan.outputs[: len(self.outputs)]]
        self.max_rank = max(1, *ranks, *(self.example[info.name].ndim for info in self.inputs))
        failures = (failure for plan in self.plans for failure in plan.executable.failures)
        self.failures = list(dict.fromkeys(node for kind, node in failures if kind == "index"))
        state = {name: model.state[name] for name in executor.analysis.graph.state}
        self.state = Packed(state)
        # The file begins with a stamp that the code checks, and the first state follows it.
        arrays = {f"state {name}": array for name, array in state.items()} | folded
        self.stamp = _stamp(arrays.items())
        self.weights = Packed({"stamp": np.array(self.stamp, "<i8")} | arrays)

    def _check_types(self, examples: Sequence[Example]) -> None:
        """The header states one type for each tensor."""
        for name, array in self.example.items():
            if any((other[name].dtype, other[name].ndim) != (array.dtype, array.ndim) for other, _ in examples):
                raise InputError(f"the examples differ in the type or rank of {name!r}")
        for number, info in enumerate(self.outputs):
            if len({plan.outputs[number].dtype for plan in self.plans}) > 1:
                raise UnsupportedError(f"cannot export {info.name!r}, whose type differs between the examples")


def _stamp(arrays: Iterable[tuple[str, Array]]) -> int:
    digest = hashlib.sha256()
    for key, array in arrays:
        digest.update(key.encode(errors="surrogatepass"))
        digest.update(array.ravel().view(np.uint8).data)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)
