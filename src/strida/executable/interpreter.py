"""The native code that runs a plan: an interpreter for its instructions, and the threads that share each kernel.

A plan is data, an array of instructions over a file of 64-bit registers. It holds no addresses, so it can be cached,
and a new size needs no new code. The interpreter returns every few hundredths of a second so that Python can
notice a timeout or Ctrl-C, and carries on where it was when it is called again.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from strida.codegen.cpu.target import Target
from strida.codegen.kernel.ir import I32, I64, U8, Builder, Value
from strida.codegen.kernel.llvm import Function, emit


class Op(enum.IntEnum):
    """The operands a, b, c and d are register numbers. A target is a position in the code."""

    MULTIPLY_ADD = 0  # a = b * c + d
    FLOOR = enum.auto()  # a = b // c, or 0 if c is 0
    MAXIMUM = enum.auto()  # a = max(b, c)
    FETCH = enum.auto()  # a = the word at the address b + c
    SWAP = enum.auto()  # a, b = b, a
    UNLESS_LESS = enum.auto()  # go to the target c unless a < b
    UNLESS_TRUE = enum.auto()  # go to the target c unless the byte at the address a is set
    LAUNCH = (
        enum.auto()
    )  # the kernel at a, with b tasks, c work and d flops; then its most parts, a count, and arguments
    END = enum.auto()


INSTRUCTION = 5  # words


class Register(enum.IntEnum):
    """The registers with a fixed meaning. The caller sets them; a plan's own follow."""

    POSITION = 0  # of the next instruction
    TASK = enum.auto()  # the first that an interrupted kernel has still to do
    FLOPS = enum.auto()
    FAILURE = enum.auto()
    POOL = enum.auto()  # an address, or 0 to run on the calling thread alone
    PATIENCE = enum.auto()  # nanoseconds before a pause; 0 pauses after every kernel
    ARENA = enum.auto()
    SCRATCH = enum.auto()
    SCRATCH_STRIDE = enum.auto()
    DATA_OFFSET = enum.auto()  # where, within each input or output object, the address of its data lies
    LAST_LAUNCH = enum.auto()  # its position, for the profiler


class Shared(enum.IntEnum):
    """The words of a pool. What different threads write lies on different pairs of cache lines."""

    KERNEL = 0
    ARGUMENTS = enum.auto()
    FIRST = enum.auto()
    COUNT = enum.auto()
    PARTS = enum.auto()  # for each thread
    SCRATCH = enum.auto()
    SCRATCH_STRIDE = enum.auto()
    THREADS = 16
    RUNS = enum.auto()  # that are under way; workers stay awake for them
    OWNED = 32  # set while one run has a kernel out
    DONE = 48  # parts
    LEFT = 64  # parts that nobody has claimed; each thread's count lies `LINE` words after the last


LINE = 16
MAX_ARGUMENTS = 2048

# Work is counted roughly in floating-point operations, or about a twentieth of a nanosecond.
WORTH_SHARING = 150_000
_PART = 400_000  # of a kernel that a thread claims at once, if the kernel has that much
_WINDOW = 400_000_000  # that each thread does between chances to pause
_BETWEEN_CLOCKS = 5_000_000
_PER_INSTRUCTION = 200
_SPINS = 256  # before a waiting thread offers its core to others
_IDLE_NANOSECONDS = 1_000_000  # before a worker goes to sleep


def clock(k: Builder) -> Value:
    time = k.array(I64, 2)
    k.emit("call", I32, (time, k.value(1, I32)), "timespec_get")
    return time.load() * 1_000_000_000 + (time + 1).load()


def _elapsed(k: Builder, start: Value) -> Value:
    change = clock(k) - start
    return k.max(change, -change)  # someone may set the clock back


def floor_divide(top: Value, divisor: Value) -> Value:
    """Rounds down, as sizes do, and gives 0 for a divisor of 0."""
    k = top.builder
    bottom = k.select(divisor.eq(0), 1, divisor)
    rounded_up = (top % bottom).ne(0) & ((top ^ bottom) < 0)
    return k.select(divisor.eq(0), 0, top // bottom - rounded_up.cast(I64))


def _observe(place: Value) -> Value:
    return place.builder.emit("observe", I64, (place,))


def _publish(place: Value, value: Value | int) -> None:
    place.builder.effect("publish", (place, place.builder.value(value)))


def _atomic(op: str, place: Value, value: Value | int) -> Value:
    """Returns the old content."""
    return place.builder.emit("atomic", I64, (place, place.builder.value(value)), op)


@contextmanager
def _spinning(k: Builder, target: Target) -> Iterator[Value]:
    """Repeats the enclosed check. Gives a flag that is true once in a while, when the thread has just yielded."""
    spins = k.variable(0)
    with k.repeat():
        spins.store(spins.load() + 1)
        weary = (spins.load() % _SPINS).eq(0)
        with k.when(weary):
            k.emit("call", I32, (), "sched_yield")
        yield weary
        if target.is_x86:
            k.effect("call", (), "llvm.x86.sse2.pause")


@functools.cache
def _help() -> Function:
    """Does this thread's parts of the current kernel, then any that others have not begun.

    Nobody waits for a thread that has claimed nothing, so one that is asleep or descheduled delays no run. The
    kernel is read only after a claim, which keeps it from being replaced.
    """
    k = Builder([I64.pointer, I64])
    pool, me = k.parameters
    threads = (pool + Shared.THREADS).load()
    for turn in k.range(me, me + threads):
        owner = k.select(turn < threads, turn, turn - threads)
        left, done = pool + Shared.LEFT + owner * LINE, k.variable(0)
        with k.repeat():
            k.leave_if(_observe(left) <= 0)
            ticket = _atomic("sub", left, 1)
            k.leave_if(ticket <= 0)
            kernel, arguments, first, count, parts, scratch, stride = ((pool + word).load() for word in range(7))
            part = (owner + 1) * parts - ticket
            start, stop = (first + count * (part + side) // (parts * threads) for side in (0, 1))
            with k.when(start < stop):
                memory = (scratch + me * stride).cast(U8.pointer)
                k.effect("call_pointer", (kernel.cast(U8.pointer), arguments.cast(I64.pointer), start, stop, memory))
            done.store(done.load() + 1)
        with k.when(done.load() > 0):
            _atomic("add", pool + Shared.DONE, done.load())
    return emit(k, "help")


@functools.cache
def worker(target: Target) -> Function:
    """`void worker(int64 *pool, int64 thread)` helps with kernels, until there have been none for a while."""
    k = Builder([I64.pointer, I64])
    pool, me = k.parameters
    busy = k.variable(clock(k))
    worked = k.variable(0)
    with _spinning(k, target) as weary:
        with k.when(_observe(pool + Shared.LEFT + me * LINE) > 0):
            k.effect("call", (pool, me), _help())
            worked.store(1)
        with k.when(weary):
            with k.when(worked.load().ne(0) | (_observe(pool + Shared.RUNS) > 0)):
                busy.store(clock(k))
                worked.store(0)
            k.leave_if(_elapsed(k, busy.load()) > _IDLE_NANOSECONDS)
    return emit(k, "worker")


@functools.cache
def interpreter(target: Target) -> Function:
    """`int64 run(int64 *code, int64 *registers)` returns 0 at the end and 1 for a pause."""
    return _Interpreter(target).function()


class _Interpreter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.k = k = Builder([I64.pointer, I64.pointer], I64)
        self.code, self.registers = k.parameters
        self.position, self.pool = k.variable(self.get(Register.POSITION)), self.get(Register.POOL).cast(I64.pointer)
        self.pooled = self.get(Register.POOL).ne(0)
        self.effort = k.variable(0)  # since the clock was last read

    def get(self, register: Value | int) -> Value:
        return (self.registers + register).load()

    def set(self, register: Value | int, value: Value | int) -> None:
        (self.registers + register).store(value)

    def function(self) -> Function:
        k, patience = self.k, self.get(Register.PATIENCE)
        started, status = k.variable(0), k.variable(1)
        with k.when(self.pooled):
            _atomic("add", self.pool + Shared.RUNS, 1)
        with k.repeat():
            at = self.code + self.position.load()
            self.position.store(self.position.load() + INSTRUCTION)
            self.effort.store(self.effort.load() + _PER_INSTRUCTION)
            for op in k.cases(at.load(), len(Op)):
                if op == Op.END:
                    status.store(0)
                    k.effect("leave")
                else:
                    self.execute(Op(op), at)
                if op == Op.LAUNCH:
                    k.leave_if(patience.eq(0))
            with k.when(self.effort.load() > _BETWEEN_CLOCKS):
                self.effort.store(0)
                with k.when(started.load().eq(0)):  # a short run never reads the clock
                    started.store(clock(k))
                overdue = patience.ne(0) & (_elapsed(k, started.load()) > patience)
                k.leave_if(overdue | self.get(Register.FAILURE).ne(0))
        self.set(Register.POSITION, self.position.load())
        with k.when(self.pooled):
            _atomic("sub", self.pool + Shared.RUNS, 1)
        k.give(status.load())
        return emit(k, "run")

    def execute(self, op: Op, at: Value) -> None:
        k, get = self.k, self.get
        a, b, c, d = ((at + operand).load() for operand in range(1, INSTRUCTION))
        match op:
            case Op.MULTIPLY_ADD:
                self.set(a, get(b) * get(c) + get(d))
            case Op.FLOOR:
                self.set(a, floor_divide(get(b), get(c)))
            case Op.MAXIMUM:
                self.set(a, k.max(get(b), get(c)))
            case Op.FETCH:
                self.set(a, (get(b) + get(c)).cast(I64.pointer).load())
            case Op.SWAP:
                first, second = get(a), get(b)
                self.set(a, second)
                self.set(b, first)
            case Op.UNLESS_LESS:
                self.position.store(k.select(get(a) < get(b), self.position.load(), c))
            case Op.UNLESS_TRUE:
                self.position.store(k.select(get(a).cast(U8.pointer).load().ne(0), self.position.load(), c))
            case Op.LAUNCH:
                self.launch(at + INSTRUCTION + 1, get(a), get(b), get(c), get(d), get((at + INSTRUCTION).load()))

    def launch(self, listed: Value, kernel: Value, tasks: Value, work: Value, flops: Value, most_parts: Value) -> None:
        """Runs the kernel, or a window of its tasks if it is so long that the run could not be stopped in time."""
        k, count = self.k, listed.load()
        self.set(Register.LAST_LAUNCH, self.position.load() - INSTRUCTION)
        arguments = k.array(I64, MAX_ARGUMENTS)
        for index in k.range(0, count):
            (arguments + index).store(self.get((listed + 1 + index).load()))
        first, stop, shared = self.get(Register.TASK), k.variable(tasks), k.variable(0)
        threads = k.variable(1)
        with k.when(self.pooled & (work >= WORTH_SHARING) & (tasks > 1) & (most_parts > 0)):
            threads.store((self.pool + Shared.THREADS).load())
            shared.store(1 - _atomic("xchg", self.pool + Shared.OWNED, 1))  # if another run has the pool, go alone
        with k.when(work > _WINDOW * threads.load()):
            windows = work // (_WINDOW * threads.load()) + 1
            stop.store(k.min(tasks, first + (tasks // (windows * threads.load()) + 1) * threads.load()))
        with k.when(shared.load().ne(0)):
            parts = k.min(work // (_PART * threads.load()) + 1, most_parts)
            self.share([kernel, arguments.cast(I64), first, stop.load() - first, parts], parts, threads.load())
        with k.otherwise():
            scratch = self.get(Register.SCRATCH).cast(U8.pointer)
            k.effect("call_pointer", (kernel.cast(U8.pointer), arguments, first, stop.load(), scratch))
        self.effort.store(self.effort.load() + work)
        finished = stop.load().eq(tasks)
        self.set(Register.TASK, k.select(finished, 0, stop.load()))
        self.set(Register.FLOPS, self.get(Register.FLOPS) + k.select(finished, flops, 0))
        self.position.store(self.position.load() + k.select(finished, count + 2, -INSTRUCTION))

    def share(self, job: list[Value], parts: Value, threads: Value) -> None:
        k, pool = self.k, self.pool
        for word, value in enumerate([*job, self.get(Register.SCRATCH), self.get(Register.SCRATCH_STRIDE)]):
            (pool + word).store(value)
        _publish(pool + Shared.DONE, 0)
        for thread in k.range(0, threads):
            _publish(pool + Shared.LEFT + thread * LINE, parts)
        k.effect("call", (pool, k.value(0)), _help())
        with _spinning(k, self.target):
            k.leave_if(_observe(pool + Shared.DONE).eq(parts * threads))
        _publish(pool + Shared.OWNED, 0)
