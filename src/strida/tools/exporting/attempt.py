"""Generates the interpreter's host for one exported plan. All memory comes from the caller, so none can grow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from strida import tuning
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import BOOL, I32, I64, U8, U64, Builder, Index, Type, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable import format
from strida.executable.format import FIRST_ARRAY, Register, SlotWord
from strida.executable.interpreter import interpreter
from strida.executable.system_calls import clock
from strida.ir.dtypes import ALIGNMENT
from strida.ir.lowered import Pattern
from strida.runtime.plan import SEED_INPUT
from strida.tools.exporting import threads
from strida.tools.exporting.linking import address_of, global_variable, table
from strida.tools.exporting.package import Package
from strida.tools.exporting.planning import NativePlan
from strida.tools.exporting.statuses import Status, fail_if, is_null

_MOST_BYTES = {8: 2**52, 4: 2**31}  # by the bytes of a pointer; no memory is this large


def size_type(target: Target) -> Type:
    """C's size_t."""
    return Type("u", 8 * target.pointer_bytes)


def copy(k: Builder, target: Value, source: Value, size: Index) -> None:
    with k.when(k.value(size) > 0):
        operands = target.cast(U8.pointer), source.cast(U8.pointer), k.value(size), k.value(0, BOOL)
        k.effect("call", operands, "llvm.memcpy.p0.p0.i64")


class TensorStruct:
    """The header's: a pointer, a size_t, and then the rank and the shape in int64."""

    def __init__(self, tensors: Value, number: int, package: Package) -> None:
        target = package.target
        start = tensors + number * (2 * target.pointer_bytes + 8 * (1 + package.max_rank))
        self.fields = start.cast(size_type(target).pointer)
        self.rank = (self.fields + 2).cast(I64.pointer)
        self.shape = self.rank + 1

    def data(self) -> Value:
        return self.fields.load().cast(I64)

    def set_bytes(self, size: Value) -> None:
        assert self.fields.type.element
        (self.fields + 1).store(size.cast(self.fields.type.element))

    def is_short(self, size: Index) -> Value:
        return (self.fields + 1).load().cast(U64) < self.fields.builder.value(size).cast(U64)


class Attempt:
    """The function that runs one plan if it fits the call. Without a workspace it only measures.

    The workspace holds the new state, and then the slots.
    """

    def __init__(self, package: Package, plan: NativePlan) -> None:
        self.package, self.plan, self.executable = package, plan, plan.executable
        self.target, self.k = package.target, (k := Builder([I64] * 8, I32))
        self.weights, self.state, inputs, outputs, self.workspace, room, self.pool, self.threads = k.parameters
        self.room = room.cast(size_type(self.target).pointer)
        fail_if(is_null(inputs) & bool(package.inputs) | is_null(outputs), Status.ERROR_ARGUMENT)
        self.inputs = {info.name: TensorStruct(inputs, number, package) for number, info in enumerate(package.inputs)}
        count = len(package.outputs)
        self.outputs = [(TensorStruct(outputs, n, package), x) for n, x in enumerate(self.executable.outputs[:count])]
        new_state = zip(package.state.offsets.values(), self.executable.outputs[count:], strict=True)
        self.new_state = [(offset, x) for offset, x in new_state if x.replaces is None]  # what is not updated in place
        self.registers = k.array(I64, len(self.executable.registers))
        self.code = table(k, self.executable.code, package.code_type)
        self.slots = k.array(I64, len(SlotWord) * len(self.executable.slots))

    def get(self, register: Index) -> Value:
        return (self.registers + register).load()

    def set(self, register: Index, value: Index) -> None:
        (self.registers + register).store(value)

    def interpret(self) -> Value:
        function = interpreter(self.target, self.package.code_type, self.package.most_arguments)
        return self.k.emit("call", I64, (self.code, self.registers), function)

    def function(self) -> Function:
        k, patterns = self.k, self.plan.conditions.patterns
        self.load_image()
        parameters = (value for pattern in patterns for value in self.parameters(pattern))
        for register, value in enumerate(parameters, self.executable.first_parameter):
            self.set(register, value)
        fail_if(self.interpret().ne(format.Status.BOUND), Status.ERROR_SIZES)
        fail_if(self.get(Register.MEMORY) > _MOST_BYTES[self.target.pointer_bytes], Status.ERROR_SIZES)
        start = (self.workspace + (ALIGNMENT - 1)) & -ALIGNMENT
        needed = self.lay_out_slots(start + self.package.state.size * bool(self.new_state)) - start + ALIGNMENT
        self.write_shapes()
        with k.when(is_null(self.workspace)):
            for tensor, x in self.outputs:
                tensor.set_bytes(self.get(x.size))
            self.room.store(needed.cast(size_type(self.target)))
            k.give(k.value(Status.OK, I32))
        fail_if(self.room.load().cast(U64) < needed.cast(U64), Status.ERROR_MEMORY)
        sizes = zip(patterns, self.executable.input_sizes, strict=True)
        read = [(self.inputs[pattern.name], size) for pattern, size in sizes if pattern.name in self.inputs]
        for tensor, size in read + [(tensor, x.size) for tensor, x in self.outputs]:
            fail_if(is_null(tensor.data()) & (self.get(size) > 0), Status.ERROR_ARGUMENT)
        for tensor, size in read + [(tensor, x.size) for tensor, x in self.outputs if not x.in_slot]:
            fail_if(tensor.is_short(self.get(size)), Status.ERROR_MEMORY)
        self.point_at_arrays(start)
        self.run()
        self.deliver(start)
        return emit(k, "attempt")

    def load_image(self) -> None:
        k, executable = self.k, self.executable
        image = list(executable.registers)
        image[Register.PATIENCE] = tuning.PATIENCE  # between calls to wake any worker that has fallen asleep
        for (_, digest), register in executable.constants.items():
            image[register] = self.package.weights.offsets[digest]
        copy(k, self.registers, table(k, image), 8 * len(image))
        for (_, name), register in executable.kernels.items():
            self.set(register, address_of(k, self.plan.functions[name]).cast(I64))
        constants = table(k, list(executable.constants.values()), self.package.code_type)
        for number in k.range(0, len(executable.constants)):
            self.set(place := (constants + number).load().cast(I64), self.get(place) + self.weights)
        self.set(Register.ADDRESS, self.registers.cast(I64))
        self.set(Register.SLOTS, self.slots.cast(I64))
        self.set(Register.THREADS, self.threads)

    def parameters(self, pattern: Pattern) -> Iterator[Index]:
        """As `Conditions.parameters` gives them."""
        count = len(pattern.elements or ())
        if (tensor := self.inputs.get(pattern.name)) is None:
            yield from self.package.example[pattern.name].shape if pattern.name != SEED_INPUT else ()
        else:
            fail_if(tensor.rank.load().ne(len(pattern.shape)), Status.ERROR_SIZES)
            yield from (shape := [(tensor.shape + axis).load() for axis in range(len(pattern.shape))])
            if count:
                fail_if(math.prod(shape, start=self.k.value(1)).ne(count), Status.ERROR_SIZES)
                fail_if(tensor.is_short(count * pattern.dtype.itemsize), Status.ERROR_MEMORY)
        if count:
            fail_if(is_null(self.state if tensor is None else self.address(pattern.name)), Status.ERROR_ARGUMENT)
            element = Type("i" if pattern.dtype.kind == "i" else "u", 8 * pattern.dtype.itemsize)
            data = self.address(pattern.name).cast(element.pointer)
            yield from ((data + place).load().cast(I64) for place in range(count))

    def address(self, name: str) -> Value:
        if name in self.inputs:
            return self.inputs[name].data()
        if name != SEED_INPUT:
            return self.state + self.package.state.offsets[name]
        seed = self.k.array(I64, 1)
        if not self.target.is_hosted:
            runs = global_variable(self.k, "runs")
            runs.store(runs.load() + 1)
            seed.store(runs.load().cast(I64))
        else:
            seed.store(clock(self.k, self.target))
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
            for word, value in enumerate([self.k.value(len(x.shape)), *map(self.get, x.shape)]):
                (tensor.rank + word).store(value)

    def point_at_arrays(self, new_state: Value) -> None:
        """The interpreter takes objects that hold the address of their data."""
        arrays = dict(enumerate((self.address(x.name) for x in self.plan.conditions.patterns), FIRST_ARRAY))
        arrays |= {x.register: tensor.data() for tensor, x in self.outputs if not x.in_slot}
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
                with k.when(tensor.is_short(self.get(size)) | is_null(tensor.data())):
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
            if self.target.is_hosted:
                with k.when(self.get(Register.POOL).ne(0)):
                    threads.Pool(self.pool, self.target).wake()
            status.store(self.interpret())
            k.leave_if(status.load().ne(format.Status.PAUSED) & status.load().ne(format.Status.COMMIT))
        return status.load()

    def deliver(self, new_state: Value) -> None:
        k = self.k
        for tensor, x in self.outputs:
            if x.in_slot:
                memory = (self.slots + self.get(x.register) * len(SlotWord) + SlotWord.MEMORY).load()
                copy(k, tensor.data(), memory, self.get(x.size))
        for offset, x in self.new_state:  # only now, so that a failed run leaves the state alone
            copy(k, self.state + offset, new_state + offset, self.get(x.size))
        k.give(k.value(Status.OK, I32))
