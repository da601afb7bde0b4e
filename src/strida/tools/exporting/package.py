"""Everything that an export holds: the plans, and the weights, state and error codes that they share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, U16
from strida.errors import InputError, UnsupportedError
from strida.executable.format import SlotWord
from strida.ir.dtypes import ALIGNMENT, Array, DType
from strida.ir.graph import TensorInfo
from strida.ir.sizes import hint, round_up
from strida.lazy import lazy
from strida.runtime.model import Model, session_of
from strida.runtime.plan import SEED_INPUT
from strida.tools.exporting import statuses
from strida.tools.exporting.coverage import in_words
from strida.tools.exporting.examples import Example
from strida.tools.exporting.planning import NativePlan, WholePlanner

_KERNEL_STACK = 4096  # bytes, for a kernel's own frame and those of its callers


class Described(NamedTuple):
    """An input or an output, as the export's user sees it."""

    name: str
    dtype: DType
    shape: list[int]  # -1 for a size that varies
    scale: float
    zero_point: int

    @classmethod
    def of(cls, info: TensorInfo, dtype: DType, shape: Sequence[object]) -> Described:
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        return cls(info.name, dtype, sizes, float(info.scale or 0), int(info.zero_point or 0))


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
        self.target, self.inputs, self.outputs = target, model.inputs, model.outputs
        self.example = examples[0].arrays
        self.plans: list[NativePlan] = []
        executor, folded = session_of(model).compiled.executor, dict[str, Array]()
        for example in examples:
            values = example.arrays | {SEED_INPUT: np.array(0)}
            if all(plan.conditions.match(values) is None for plan in self.plans):
                self.plans.append(WholePlanner(executor, example, values).native_plan(target, capacity, folded))
        self._check_types(examples)
        self.coverage = [in_words(plan.conditions, {info.name for info in self.inputs}) for plan in self.plans]
        self.code_type = U16 if all(max(plan.executable.code) < 2**16 for plan in self.plans) else I32
        self.most_arguments = max(plan.most_arguments for plan in self.plans)
        ranks = [x.rank for plan in self.plans for x in plan.outputs[: len(self.outputs)]]
        self.max_rank = max(1, *ranks, *(self.example[info.name].ndim for info in self.inputs))
        failures = (failure for plan in self.plans for failure in plan.executable.failures)
        self.failures = list(dict.fromkeys(node for kind, node in failures if kind == "index"))
        self.messages = statuses.messages(capacity, self.failures)
        state = {name: model.state[name] for name in executor.analysis.graph.state}
        self.state = Packed(state)
        self.source_bytes = self.state.size + max(plan.source_bytes for plan in self.plans)
        # The file begins with a stamp that the code checks, and the first state follows it.
        arrays = {f"state {name}": array for name, array in state.items()} | folded
        self.stamp = _stamp(arrays.items())
        self.weights = Packed({"stamp": np.array(self.stamp, "<i8")} | arrays)

    @property
    def stack_bytes(self) -> int:
        """Of the registers, the table of slots, a kernel's arguments, and the kernel."""
        words = max(len(x.executable.registers) + len(SlotWord) * len(x.executable.slots) for x in self.plans)
        return hint(round_up(8 * (words + self.most_arguments) + _KERNEL_STACK, 1024))

    def described_inputs(self) -> list[Described]:
        pairs = ((info, self.example[info.name]) for info in self.inputs)
        return [Described.of(info, array.dtype, info.shape or [None] * array.ndim) for info, array in pairs]

    def described_outputs(self) -> list[Described]:
        described = []
        for number, info in enumerate(self.outputs):
            tensors = [plan.outputs[number] for plan in self.plans]
            axes = zip(*(x.shape for x in tensors), strict=False)
            described.append(Described.of(info, tensors[0].dtype, [x[0] if len(set(x)) == 1 else None for x in axes]))
        return described

    @lazy
    def first_registers(self) -> list[int]:
        """The sizes of the first example."""
        return self.plans[0].registers_for(self.example | {SEED_INPUT: np.array(0)})

    def workspace_bytes(self) -> int:
        """What `measure` gives for the first example, on one thread."""
        plan, registers = self.plans[0], self.first_registers
        replaces_state = any(x.replaces is None for x in plan.executable.outputs[len(self.outputs) :])
        slots = (hint(round_up(registers[slot.size], ALIGNMENT)) for slot in plan.executable.slots)
        return sum(slots) + self.state.size * replaces_state + ALIGNMENT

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
