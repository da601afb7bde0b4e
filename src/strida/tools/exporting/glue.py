"""Generates the functions of the C header. They do for a C program what the executor and CpuProgram do here."""

from __future__ import annotations

from collections.abc import Sequence

from strida.codegen.kernel.ir import I32, I64, U8, U64, Builder, Index, Value
from strida.codegen.kernel.llvm import Function, emit
from strida.executable import interpreter as runner
from strida.executable.format import FAILURE_ADDRESS, FIRST_ARRAY
from strida.executable.interpreter import WORTH_SHARING, Register
from strida.ir.dtypes import ALIGNMENT
from strida.ir.sizes import round_up
from strida.runtime.plan import SEED
from strida.tools.exporting import threads
from strida.tools.exporting.linking import link, table
from strida.tools.exporting.matching import Field, Matcher
from strida.tools.exporting.package import Package, Status
from strida.tools.exporting.planning import NativePlan
from strida.tools.exporting.threads import fail_if, is_null

_PATIENCE = 15_000_000  # nanoseconds between calls to wake any worker that has fallen asleep
_WORDS = I64.pointer


def object_file(package: Package, prefix: str) -> bytes:
    attempts = [_Attempt(package, plan).function() for plan in package.plans]
    public = {
        "measure": _measure(attempts),
        "run": _run(package, attempts),
        "reset": _reset(package),
        "pool_start": threads.start(package.target),
        "pool_stop": threads.stop(),
    }
    return link({f"{prefix}_{name}": function for name, function in public.items()}, package.target)


def _measure(attempts: Sequence[Function]) -> Function:
    """`int measure(state, inputs, outputs, int threads, size_t *workspace_bytes)`"""
    k = Builder([I64, _WORDS, _WORDS, I32, _WORDS], I32)
    state, inputs, outputs, thread_count, room = k.parameters
    fail_if(is_null(room) | (thread_count < 1) | (thread_count > threads.MAX_THREADS), Status.ERROR_ARGUMENT)
    nothing = k.value(0)
    _first_that_fits(k, attempts, [nothing, state, inputs, outputs, nothing, room, nothing, thread_count.cast(I64)])
    return emit(k, "measure")


def _run(package: Package, attempts: Sequence[Function]) -> Function:
    """`int run(weights, state, inputs, outputs, workspace, size_t workspace_bytes, pool)`"""
    k = Builder([I64, I64, _WORDS, _WORDS, I64, I64, I64], I32)
    weights, state, inputs, outputs, workspace, workspace_bytes, pool = k.parameters
    _check_weights(package, weights, state)
    fail_if(is_null(workspace), Status.ERROR_ARGUMENT)
    room, thread_count = k.variable(workspace_bytes), k.variable(1)
    with k.when(~is_null(pool)):
        thread_count.store(threads.count(pool.cast(_WORDS)))
    _first_that_fits(k, attempts, [weights, state, inputs, outputs, workspace, room, pool, thread_count.load()])
    return emit(k, "run_model")


def _reset(package: Package) -> Function:
    """`int reset(weights, state)`"""
    k = Builder([I64, I64], I32)
    weights, state = k.parameters
    _check_weights(package, weights, state)
    _copy(k, state, weights + ALIGNMENT, package.state.size)
    k.give(k.value(Status.OK, I32))
    return emit(k, "reset")


def _check_weights(package: Package, weights: Value, state: Value) -> None:
    fail_if(is_null(weights) | (is_null(state) & (package.state.size > 0)), Status.ERROR_ARGUMENT)
    fail_if(weights.cast(_WORDS).load().ne(package.stamp), Status.ERROR_WEIGHTS)


def _first_that_fits(k: Builder, attempts: Sequence[Function], arguments: Sequence[Value]) -> None:
    for attempt in attempts:
        status = k.emit("call", I32, arguments, attempt)
        with k.when(status.ne(Status.ERROR_SIZES)):
            k.give(status)
    k.give(k.value(Status.ERROR_SIZES, I32))


def _copy(k: Builder, target: Value, source: Value, size: int) -> None:
    if size:
        k.emit("call", U8.pointer, (target.cast(U8.pointer), source.cast(U8.pointer), k.value(size)), "memcpy")


class _Attempt:
    """The function that runs one plan if it fits the call. Without a workspace it only measures.

    The workspace holds the registers, the new state, the arena and each thread's scratch memory, in that order.
    """

    def __init__(self, package: Package, plan: NativePlan) -> None:
        self.package, self.plan, self.assembly = package, plan, plan.assembly
        self.k = k = Builder([I64, I64, _WORDS, _WORDS, I64, _WORDS, I64, I64], I32)
        self.weights, self.state, inputs, outputs, self.workspace, self.room, self.pool, self.threads = k.parameters
        stride = Field.SHAPE + package.max_rank
        fail_if(is_null(inputs) & bool(package.inputs) | is_null(outputs), Status.ERROR_ARGUMENT)
        self.inputs = {info.name: inputs + number * stride for number, info in enumerate(package.inputs)}
        self.outputs = [(outputs + number * stride, plan.outputs[number]) for number in range(len(package.outputs))]
        self.sizes = Matcher(k)
        self.register_bytes = round_up(8 * len(self.assembly.registers), ALIGNMENT)

    def function(self) -> Function:
        k, sizes, patterns = self.k, self.sizes, self.plan.conditions.inputs
        self.match()
        given = [(self.inputs[pattern.name], pattern) for pattern in patterns if pattern.name in self.inputs]
        read = [(tensor, sizes.product([*x.shape, x.dtype.itemsize])) for tensor, x in given]
        written = [(tensor, sizes.product([*x.shape, x.dtype.itemsize])) for tensor, x in self.outputs]
        shapes = [[*map(sizes.evaluate, x.shape)] for _, x in self.outputs]
        arena, scratch = sizes.evaluate(self.assembly.arena), sizes.evaluate(self.assembly.scratch)
        sizes.require(~sizes.overflowed.load())
        threaded = (sizes.evaluate(self.assembly.largest_work) >= WORTH_SHARING) & (self.threads > 1)
        fixed = sizes.evaluate(ALIGNMENT + self.register_bytes + self.package.state.size)  # with room to align it
        needed = fixed + arena + scratch * self.threads
        for (tensor, _), shape in zip(self.outputs, shapes, strict=True):
            for word, value in enumerate([k.value(len(shape)), *shape], Field.RANK):
                (tensor + word).store(value)
        with k.when(is_null(self.workspace)):
            for tensor, size in written:
                (tensor + Field.BYTES).store(size)
            self.room.store(needed)
            k.give(k.value(Status.OK, I32))
        fail_if(self.room.load().cast(U64) < needed.cast(U64), Status.ERROR_MEMORY)
        for tensor, size in read + written:
            fail_if(is_null((tensor + Field.DATA).load()) & (size > 0), Status.ERROR_ARGUMENT)
            fail_if((tensor + Field.BYTES).load().cast(U64) < size.cast(U64), Status.ERROR_MEMORY)
        self.launch(arena, scratch, threaded)
        return emit(k, "attempt")

    def match(self) -> None:
        conditions, sizes = self.plan.conditions, self.sizes
        for pattern in conditions.inputs:
            if pattern.name in self.inputs:
                sizes.shape(pattern, self.inputs[pattern.name])
            if pattern.elements:
                sizes.require(sizes.product(pattern.shape).eq(len(pattern.elements)))
                self.check_readable(pattern.name, len(pattern.elements) * pattern.dtype.itemsize)
                sizes.elements(pattern, self.address(pattern.name))
        for guard in conditions.guards:
            sizes.guard(guard)

    def check_readable(self, name: str, size: int) -> None:
        if name in self.inputs:
            fail_if((self.inputs[name] + Field.BYTES).load().cast(U64) < size, Status.ERROR_MEMORY)
        else:
            fail_if(is_null(self.state), Status.ERROR_ARGUMENT)

    def address(self, name: str) -> Value:
        if name in self.inputs:
            return (self.inputs[name] + Field.DATA).load()
        if name != SEED:
            return self.state + self.package.state.offsets[name]
        seed = self.k.array(I64, 1)
        seed.store(runner.clock(self.k))
        return seed.cast(I64)

    def launch(self, arena_bytes: Value, scratch_bytes: Value, threaded: Value) -> None:
        k, assembly, state = self.k, self.assembly, self.package.state
        start = (self.workspace + (ALIGNMENT - 1)) & -ALIGNMENT
        registers, new_state = start.cast(_WORDS), start + self.sizes.evaluate(self.register_bytes)
        self.load_image(registers)
        arrays = [self.address(pattern.name) for pattern in self.plan.conditions.inputs]
        arrays += [(tensor + Field.DATA).load() for tensor, _ in self.outputs]
        arrays += [new_state + offset for offset in state.offsets.values()]
        pointers = k.array(I64, max(len(arrays), 1))  # the runner takes objects that hold the address of their data
        settings: dict[int, Index] = {
            Register.POOL: k.select(threaded, self.pool + 8 * threads.Word.SHARED, 0),
            Register.PATIENCE: _PATIENCE,
            Register.ARENA: new_state + state.size,
            Register.SCRATCH: new_state + state.size + arena_bytes,
            Register.SCRATCH_STRIDE: scratch_bytes,
            FAILURE_ADDRESS: (registers + Register.FAILURE).cast(I64),
        }
        settings |= {register: self.sizes.symbols[name] for name, register in assembly.symbols.items()}
        for number, address in enumerate(arrays):
            (pointers + number).store(address)
            settings[FIRST_ARRAY + number] = (pointers + number).cast(I64)
        for register, value in settings.items():
            (registers + register).store(value)
        self.interpret(registers, threaded)
        _copy(k, self.state, new_state, state.size)  # only now, so that a failed run leaves the state alone
        k.give(k.value(Status.OK, I32))

    def load_image(self, registers: Value) -> None:
        """The linker fills in the kernels' addresses. Those of the weights are known only now."""
        k, assembly = self.k, self.assembly
        functions = {function.name: function for function in self.plan.functions}
        image: list[int | Function] = list(assembly.registers)
        for name, register in assembly.kernels.items():
            image[register] = functions[name]
        for digest, register in assembly.constants.items():
            image[register] = self.package.weights.offsets[digest]
        _copy(k, registers, table(k, image), 8 * len(image))
        constants = table(k, list(assembly.constants.values()))
        for number in k.range(0, len(assembly.constants)):
            place = registers + (constants + number).load()
            place.store(place.load() + self.weights)

    def interpret(self, registers: Value, threaded: Value) -> None:
        k, package = self.k, self.package
        code = table(k, self.assembly.code)
        statuses = [Status.ERROR_INDEX + package.failures.index(node) for node in self.assembly.failures]
        with k.repeat():
            with k.when(threaded):
                threads.wake(self.pool.cast(_WORDS))
            paused = k.emit("call", I64, (code, registers), runner.interpreter(package.target))
            failure = (registers + Register.FAILURE).load()
            with k.when(failure.ne(0)):
                k.give((table(k, [Status.OK, *statuses]) + failure).load().cast(I32))
            k.leave_if(paused.eq(0))
