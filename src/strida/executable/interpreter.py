"""The native code that runs an executable, in this process or in an exported program.

It returns every few hundredths of a second, so that its host can notice a timeout or Ctrl-C, and whenever it needs
memory or a copy between devices. When it is called again, it carries on where it was.
"""

from __future__ import annotations

import functools

from strida import tuning
from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import F64, I64, U8, Builder, Index, Type, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.format import (
    COMMAND_HEAD,
    COMMAND_WORDS,
    EXTRA_OPERANDS,
    INSTRUCTION,
    MAX_ARGUMENTS,
    MISFIT,
    Op,
    Register,
    SlotWord,
    Status,
)
from strida.executable.system_calls import clock, elapsed
from strida.executable.threads import Shared, atomic, share


@functools.cache
def interpreter(target: Target, word: Type = I64, most_arguments: int = MAX_ARGUMENTS) -> Function:
    """`int64 run(word *code, int64 *registers)` returns a Status.

    Without an operating system there are no threads and no clock, so it never shares a kernel or pauses.
    """
    return _Interpreter(target, word, most_arguments).function()


def _word(place: Value) -> Value:
    return place.load().cast(I64)


def _floor_divide(top: Value, divisor: Value) -> Value:
    """Rounds down, as sizes do, and gives 0 for a divisor of 0."""
    k = top.builder
    bottom = k.select(divisor.eq(0), 1, divisor)
    rounded_up = (top % bottom).ne(0) & ((top ^ bottom) < 0)
    return k.select(divisor.eq(0), 0, top // bottom - rounded_up.cast(I64))


class _Interpreter:
    def __init__(self, target: Target, word: Type, most_arguments: int) -> None:
        self.target, self.most_arguments = target, most_arguments
        self.k = k = Builder([word.pointer, I64.pointer], I64)
        self.code, self.registers = k.parameters
        self.position, self.pool = k.variable(self.get(Register.POSITION)), self.get(Register.POOL).cast(I64.pointer)
        self.pooled = self.get(Register.POOL).ne(0)
        self.effort = k.variable(0)  # since the clock was last read
        self.status = k.variable(Status.PAUSED)

    def get(self, register: Index) -> Value:
        return (self.registers + register).load()

    def set(self, register: Index, value: Index) -> None:
        (self.registers + register).store(value)

    def increase(self, register: Index, amount: Index) -> None:
        self.set(register, self.get(register) + amount)

    def stop(self, status: Index) -> None:
        self.status.store(status)
        self.k.effect("leave")

    def fail_if(self, condition: Value, failure: Index) -> None:
        """A bad index that came earlier may be the cause, so that one stands."""
        with self.k.when(condition):
            earlier = self.get(Register.FAILURE)
            self.set(Register.FAILURE, self.k.select(earlier.eq(0), failure, earlier))
            self.k.effect("leave")

    def function(self) -> Function:
        k, patience, started = self.k, self.get(Register.PATIENCE), self.k.variable(0)
        self.count_run("add")
        with k.repeat():
            at = self.code + self.position.load()
            self.position.store(self.position.load() + INSTRUCTION)
            self.effort.store(self.effort.load() + tuning.WORK_PER_INSTRUCTION)
            for op in k.cases(_word(at), len(Op)):
                self.execute(Op(op), at)
                if op in EXTRA_OPERANDS:
                    k.leave_if(patience.eq(0))
            with k.when(self.effort.load() > tuning.WORK_BETWEEN_CLOCKS):
                self.effort.store(0)
                k.leave_if(self.get(Register.FAILURE).ne(0))
                if self.target.is_hosted:
                    with k.when(started.load().eq(0)):  # a short run never reads the clock
                        started.store(clock(k, self.target))
                    k.leave_if(patience.ne(0) & (elapsed(k, self.target, started.load()) > patience))
        self.set(Register.POSITION, self.position.load())
        self.count_run("sub")
        k.give(k.select(self.get(Register.FAILURE).eq(0), self.status.load(), Status.FAILED))
        return emit(k, "run")

    def count_run(self, change: str) -> None:
        if self.target.is_hosted:
            with self.k.when(self.pooled):
                atomic(change, self.pool + Shared.RUNS, 1)

    def execute(self, op: Op, at: Value) -> None:
        k, get = self.k, self.get
        a, b, c, d = (_word(at + operand) for operand in range(1, INSTRUCTION))
        match op:
            case Op.MULTIPLY_ADD:  # a size that wrapped around would make too little memory look like enough
                result, rough = get(b) * get(c) + get(d), get(b).cast(F64) * get(c).cast(F64) + get(d).cast(F64)
                self.fail_if(k.function("fabs", rough - result.cast(F64)) > 2.0**62, MISFIT)
                self.set(a, result)
            case Op.FLOOR:
                self.set(a, _floor_divide(get(b), get(c)))
            case Op.MAXIMUM | Op.MINIMUM:
                self.set(a, (k.max if op == Op.MAXIMUM else k.min)(get(b), get(c)))
            case Op.FETCH | Op.FETCH_BYTE:
                self.set(a, (get(b) + get(c)).cast((I64 if op == Op.FETCH else U8).pointer).load().cast(I64))
            case Op.SWAP:
                first, second = get(a), get(b)
                self.set(a, second)
                self.set(b, first)
            case Op.UNLESS_LESS:
                self.position.store(k.select(get(a) < get(b), self.position.load(), c))
            case Op.REQUIRE:
                self.fail_if(get(a) > get(b), c)
            case Op.RESERVE:
                self.reserve(a, get(b), get(c), get(d))
            case Op.LAUNCH | Op.ENQUEUE:
                self.set(Register.LAST_LAUNCH, self.position.load() - INSTRUCTION)
                extra = [get(_word(at + INSTRUCTION + place)) for place in range(EXTRA_OPERANDS[op])]
                run = self.launch if op == Op.LAUNCH else self.enqueue
                run(at + INSTRUCTION + len(extra), *map(get, (a, b, c, d)), *extra)
            case Op.STOP:
                self.stop(a)

    def reserve(self, result: Value, slot: Value, size: Value, kept: Value) -> None:
        k, entry = self.k, self.get(Register.SLOTS).cast(I64.pointer) + slot * len(SlotWord)
        (entry + SlotWord.PEAK).store(k.max((entry + SlotWord.PEAK).load(), size))
        with k.when((entry + SlotWord.CAPACITY).load() < size):
            for register, value in enumerate((slot, size, kept), Register.REQUEST):
                self.set(register, value)
            self.position.store(self.position.load() - INSTRUCTION)
            self.stop(Status.GROW)
        self.set(result, (entry + SlotWord.MEMORY).load())

    def gather(self, listed: Value, arguments: Value) -> Value:
        """Copies the registers that an instruction lists. Gives their number."""
        for index in self.k.range(0, _word(listed)):
            (arguments + index).store(self.get(_word(listed + 1 + index)))
        return _word(listed)

    def enqueue(self, listed: Value, *operands: Value) -> None:
        kernel, groups, work, flops, most_work = operands
        command = self.get(Register.COMMANDS).cast(I64.pointer) + self.get(Register.QUEUED)
        count = self.gather(listed, command + COMMAND_HEAD)
        for word, value in enumerate((kernel, groups, count)):
            (command + word).store(value)
        self.position.store(self.position.load() + EXTRA_OPERANDS[Op.ENQUEUE] + 1 + count)
        self.increase(Register.QUEUED, COMMAND_HEAD + count)
        self.increase(Register.QUEUED_WORK, work)
        self.increase(Register.FLOPS, flops)
        is_full = self.get(Register.QUEUED) > COMMAND_WORDS - COMMAND_HEAD - MAX_ARGUMENTS
        self.k.leave_if(is_full | (self.get(Register.QUEUED_WORK) > most_work))

    def launch(self, listed: Value, *operands: Value) -> None:
        """Runs the kernel, or a window of its tasks if it is so long that the run could not be stopped in time."""
        kernel, tasks, work, flops, _, scratch, _ = operands
        k, arguments = self.k, self.k.array(I64, self.most_arguments)
        count = self.gather(listed, arguments)
        if self.target.is_hosted:
            stop = self.run_window(arguments, *operands)
        else:
            k.effect("call_pointer", (kernel.cast(U8.pointer), arguments, k.value(0), tasks, scratch.cast(U8.pointer)))
            stop = tasks
        self.effort.store(self.effort.load() + work)
        finished = stop.eq(tasks)
        self.set(Register.TASK, k.select(finished, 0, stop))
        self.increase(Register.FLOPS, k.select(finished, flops, 0))
        onwards = EXTRA_OPERANDS[Op.LAUNCH] + 1 + count
        self.position.store(self.position.load() + k.select(finished, onwards, -INSTRUCTION))

    def run_window(self, arguments: Value, *operands: Value) -> Value:
        """Gives the task at which it has stopped."""
        k, (kernel, tasks, work, _, most_parts, scratch, scratch_stride) = self.k, operands
        first, stop, shared, threads = self.get(Register.TASK), k.variable(tasks), k.variable(0), k.variable(1)
        with k.when(self.pooled & (work >= tuning.WORTH_SHARING) & (tasks > 1) & (most_parts > 0)):
            threads.store((self.pool + Shared.THREADS).load())
            shared.store(1 - atomic("xchg", self.pool + Shared.OWNED, 1))  # if another run has the pool, go alone
        with k.when(work > tuning.WINDOW_WORK * threads.load()):
            windows = work // (tuning.WINDOW_WORK * threads.load()) + 1
            stop.store(k.min(tasks, first + (tasks // (windows * threads.load()) + 1) * threads.load()))
        with k.when(shared.load().ne(0)):
            parts = k.min(work // (tuning.PART_WORK * threads.load()) + 1, most_parts)
            job = kernel, arguments.cast(I64), first, stop.load() - first, parts, scratch, scratch_stride
            share(self.target, self.pool, job, threads.load())
        with k.otherwise():
            k.effect("call_pointer", (kernel.cast(U8.pointer), arguments, first, stop.load(), scratch.cast(U8.pointer)))
        return stop.load()
