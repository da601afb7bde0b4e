"""Generates the interpreter's host for one exported plan. All memory comes from the caller, so none can grow."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

from strida import tuning
from strida.codegen.kernel.ir import I32, I64, U8, U64, Builder, Index, Type, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable import format
from strida.executable.format import FIRST_ARRAY, Register, SlotWord
from strida.executable.interpreter import interpreter
from strida.executable.threads import clock
from strida.ir.dtypes import ALIGNMENT
from strida.ir.lowered import Pattern
from strida.runtime.plan import SEED_INPUT
from strida.tools.exporting import threads
from strida.tools.exporting.linking import table
from strida.tools.exporting.package import Package, Status
from strida.tools.exporting.planning import NativePlan
from strida.tools.exporting.threads import fail_if, is_null

_WORDS = I64.pointer
_MOST_BYTES = 2**52  # no memory is this large


class Field(enum.IntEnum):
    """The words of the header's tensor struct."""

    DATA = 0
    BYTES = enum.auto()
    RANK = enum.auto()
    SHAPE = enum.auto()


def copy(k: Builder, target: Value, source: Value, size: Index) -> None:
    with k.when(k.value(size) > 0):
        k.emit("call", U8.pointer, (target.cast(U8.pointer), source.cast(U8.pointer), k.value(size)), "memcpy")


def _is_short(tensor: Value, size: Index) -> Value:
    return (tensor + Field.BYTES).load().cast(U64) < tensor.builder.value(size).cast(U64)


class Attempt:
    """The function that runs one plan if it fits the call. Without a workspace it only measures.

    The workspace holds the new state, and then the slots.
    """

    def __init__(self, package: Package, plan: NativePlan) -> None:
        self.package, self.plan, self.executable = package, plan, plan.executable
        self.k = k = Builder([I64, I64, _WORDS, _WORDS, I64, _WORDS, I64, I64], I32)
        self.weights, self.state, inputs, outputs, self.workspace, self.room, self.pool, self.threads = k.parameters
        stride = Field.SHAPE + package.max_rank
        fail_if(is_null(inputs) & bool(package.inputs) | is_null(outputs), Status.ERROR_ARGUMENT)
        self.inputs = {info.name: inputs + number * stride for number, info in enumerate(package.inputs)}
        count = len(package.outputs)
        self.outputs = [(outputs + number * stride, x) for number, x in enumerate(self.executable.outputs[:count])]
        new_state = zip(package.state.offsets.values(), self.executable.outputs[count:], strict=True)
        self.new_state = [(offset, x) for offset, x in new_state if x.replaces is None]  # what is not updated in place
        self.registers, self.code = k.array(I64, len(self.executable.registers)), table(k, self.executable.code)
        self.slots = k.array(I64, len(SlotWord) * len(self.executable.slots))

    def get(self, register: Index) -> Value:
        return (self.registers + register).load()

    def set(self, register: Index, value: Index) -> None:
        (self.registers + register).store(value)

    def interpret(self) -> Value:
        return self.k.emit("call", I64, (self.code, self.registers), interpreter(self.package.target))

    def function(self) -> Function:
        k, patterns = self.k, self.plan.conditions.patterns
        self.load_image()
        parameters = (value for pattern in patterns for value in self.parameters(pattern))
        for register, value in enumerate(parameters, self.executable.first_parameter):
            self.set(register, value)
        fail_if(self.interpret().ne(format.Status.BOUND), Status.ERROR_SIZES)
        fail_if(self.get(Register.MEMORY) > _MOST_BYTES, Status.ERROR_SIZES)
        start = (self.workspace + (ALIGNMENT - 1)) & -ALIGNMENT
        needed = self.lay_out_slots(start + self.package.state.size * bool(self.new_state)) - start + ALIGNMENT
        self.write_shapes()
        with k.when(is_null(self.workspace)):
            for tensor, x in self.outputs:
                (tensor + Field.BYTES).store(self.get(x.size))
            self.room.store(needed)
            k.give(k.value(Status.OK, I32))
        fail_if(self.room.load().cast(U64) < needed.cast(U64), Status.ERROR_MEMORY)
        sizes = zip(patterns, self.executable.input_sizes, strict=True)
        read = [(self.inputs[pattern.name], size) for pattern, size in sizes if pattern.name in self.inputs]
        for tensor, size in read + [(tensor, x.size) for tensor, x in self.outputs]:
            fail_if(is_null((tensor + Field.DATA).load()) & (self.get(size) > 0), Status.ERROR_ARGUMENT)
        for tensor, size in read + [(tensor, x.size) for tensor, x in self.outputs if not x.in_slot]:
            fail_if(_is_short(tensor, self.get(size)), Status.ERROR_MEMORY)
        self.point_at_arrays(start)
        self.run()
        self.deliver(start)
        return emit(k, "attempt")

    def load_image(self) -> None:
        """The linker fills in the kernels' addresses. Those of the weights are known only now."""
        k, executable = self.k, self.executable
        image: list[int | Function] = list(executable.registers)
        image[Register.PATIENCE] = tuning.PATIENCE  # between calls to wake any worker that has fallen asleep
        for (_, name), register in executable.kernels.items():
            image[register] = self.plan.functions[name]
        for (_, digest), register in executable.constants.items():
            image[register] = self.package.weights.offsets[digest]
        copy(k, self.registers, table(k, image), 8 * len(image))
        constants = table(k, list(executable.constants.values()))
        for number in k.range(0, len(executable.constants)):
            self.set(place := (constants + number).load(), self.get(place) + self.weights)
        self.set(Register.ADDRESS, self.registers.cast(I64))
        self.set(Register.SLOTS, self.slots.cast(I64))
        self.set(Register.THREADS, self.threads)

    def parameters(self, pattern: Pattern) -> Iterator[Index]:
        """As `Conditions.parameters` gives them."""
        count = len(pattern.elements or ())
        if (tensor := self.inputs.get(pattern.name)) is None:
            yield from self.package.example[pattern.name].shape if pattern.name != SEED_INPUT else ()
        else:
            fail_if((tensor + Field.RANK).load().ne(len(pattern.shape)), Status.ERROR_SIZES)
            yield from (shape := [(tensor + Field.SHAPE + axis).load() for axis in range(len(pattern.shape))])
            if count:
                fail_if(math.prod(shape, start=self.k.value(1)).ne(count), Status.ERROR_SIZES)
                fail_if(_is_short(tensor, count * pattern.dtype.itemsize), Status.ERROR_MEMORY)
        if count:
            fail_if(is_null(self.state if tensor is None else self.address(pattern.name)), Status.ERROR_ARGUMENT)
            element = Type("i" if pattern.dtype.kind == "i" else "u", 8 * pattern.dtype.itemsize)
            data = self.address(pattern.name).cast(element.pointer)
            yield from ((data + place).load().cast(I64) for place in range(count))

    def address(self, name: str) -> Value:
        if name in self.inputs:
            return (self.inputs[name] + Field.DATA).load()
        if name != SEED_INPUT:
            return self.state + self.package.state.offsets[name]
        seed = self.k.array(I64, 1)
        seed.store(clock(self.k))
        return seed.cast(I64)

    def lay_out_slots(self, start: Value) -> Value:
        """Gives where they end."""
        for slot in self.executable.slots:
            entry, size = self.slots + slot.number * len(SlotWord), self.get(slot.size)
            for word, value in zip(SlotWord, (start, size, self.k.value(0)), strict=True):
                (entry + word).store(value)
            start += (size + (ALIGNMENT - 1)) & -ALIGNMENT
        return start

    def write_shapes(self) -> None:
        for tensor, x in self.outputs:
            for word, value in enumerate([self.k.value(len(x.shape)), *map(self.get, x.shape)], Field.RANK):
                (tensor + word).store(value)

    def point_at_arrays(self, new_state: Value) -> None:
        """The interpreter takes objects that hold the address of their data."""
        arrays = dict(enumerate((self.address(x.name) for x in self.plan.conditions.patterns), FIRST_ARRAY))
        arrays |= {x.register: (tensor + Field.DATA).load() for tensor, x in self.outputs if not x.in_slot}
        arrays |= {x.register: new_state + offset for offset, x in self.new_state}
        pointers = self.k.array(I64, max(len(arrays), 1))
        for number, (register, address) in enumerate(arrays.items()):
            (pointers + number).store(address)
            self.set(register, (pointers + number).cast(I64))

    def run(self) -> None:
        k = self.k
        measured = [(tensor, x.size, self.get(x.size)) for tensor, x in self.outputs if x.in_slot]  # with their bounds
        self.set(Register.POOL, k.select(self.get(Register.THREADS) > 1, self.pool + 8 * threads.Word.SHARED, 0))
        status = k.variable(Status.OK)
        with k.when(self.until_stopped().ne(format.Status.DONE)):
            status.store((self.statuses() + self.get(Register.FAILURE)).load())
        with k.otherwise():
            self.write_shapes()
            for tensor, size, bound in measured:
                with k.when(_is_short(tensor, self.get(size)) | is_null((tensor + Field.DATA).load())):
                    shortage = k.select(self.get(size) > bound, k.value(Status.ERROR_CAPACITY), Status.ERROR_MEMORY)
                    status.store(k.select(self.get(size) > 0, shortage, status.load()))
        with k.when(status.load().ne(Status.OK)):
            self.roll_back()
            k.give(status.load().cast(I32))

    def statuses(self) -> Value:
        """A table of them, by a failure's number. With no failure, the interpreter has asked for more memory."""
        statuses = (
            Status.ERROR_INDEX + self.package.failures.index(node) if kind == "index" else Status.ERROR_SIZES
            for kind, node in self.executable.failures
        )
        return table(self.k, [Status.ERROR_CAPACITY, *statuses])

    def roll_back(self) -> None:
        if self.executable.rollback is not None:
            self.set(Register.POSITION, self.executable.rollback)
            self.set(Register.TASK, 0)
            self.set(Register.FAILURE, 0)
            self.until_stopped()

    def until_stopped(self) -> Value:
        k, status = self.k, self.k.variable(0)
        with k.repeat():
            with k.when(self.get(Register.POOL).ne(0)):
                threads.wake(self.pool.cast(_WORDS))
            status.store(self.interpret())
            k.leave_if(status.load().ne(format.Status.PAUSED) & status.load().ne(format.Status.COMMIT))
        return status.load()

    def deliver(self, new_state: Value) -> None:
        k = self.k
        for tensor, x in self.outputs:
            if x.in_slot:
                memory = (self.slots + self.get(x.register) * len(SlotWord) + SlotWord.MEMORY).load()
                copy(k, (tensor + Field.DATA).load(), memory, self.get(x.size))
        for offset, x in self.new_state:  # only now, so that a failed run leaves the state alone
            copy(k, self.state + offset, new_state + offset, self.get(x.size))
        k.give(k.value(Status.OK, I32))
