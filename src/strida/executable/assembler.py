"""Turns a plan's conditions and steps into an executable."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strida import tuning
from strida.codegen.call import Argument, BadIndex, Call, Report
from strida.codegen.driver import Code
from strida.executable.format import FIRST_ARRAY, MAX_ARGUMENTS, Executable, Failure, Op, Register, Status
from strida.executable.memory import Memory
from strida.executable.writer import Writer
from strida.ir.lowered import Lowered, is_size_symbol
from strida.ir.primitives import Loop, Measure, Update, Variable
from strida.ir.sizes import Atom, Size, Sym, expected, maximum, measured_in, minimum, total, varies_in_run
from strida.ir.tensor import IOTA, Buffer, Tensor
from strida.passes.schedule import Checkpoint, Commit, Control, Group, Step, Transfer

_CPU = 0
_MISFIT = Failure("misfit")
_GPU_INDEX_LIMIT = 2**31 - 2**16  # less what a grid may overhang
_TOO_LARGE = Failure("limit", f"on a GPU, a tensor must have fewer than {_GPU_INDEX_LIMIT:,} elements")


def assemble(
    lowered: Lowered,
    code: Code,
    digest_of: Callable[[Buffer], str],
    pauses: Sequence[int] = (0,),
    capacity: int | None = None,
) -> Executable:
    """`pauses` has, for each device, the work between the chances to stop a run there; the CPU goes by the clock.

    With `capacity`, the prologue also bounds what is measured, for a host that cannot let memory grow.
    """
    return _Assembler(lowered, code, digest_of, pauses, capacity).executable()


def _work(group: Group, call: Call) -> Size:
    """A rough cost, which decides whether threads share a kernel and how often a run can pause."""
    if group.device != _CPU:
        return group.flops + tuning.GPU_WORK_PER_BYTE * group.bytes_moved
    if isinstance(group.anchor, Update):
        return group.bytes_moved
    moved = total(x.buffer.size for x in group.anchor.operands) if group.anchor else 0
    elements = group.write.size * len(group.formula.terms) + moved
    return group.flops + tuning.WORK_PER_ELEMENT * elements + call.extra_work


class _Assembler:
    def __init__(
        self,
        lowered: Lowered,
        code: Code,
        digest_of: Callable[[Buffer], str],
        pauses: Sequence[int],
        capacity: int | None,
    ) -> None:
        self.lowered, self.code, self.pauses, self.capacity = lowered, code, pauses, capacity
        self.numbers = {group: number for number, group in enumerate(code.calls)}
        self.conditions, arrays = lowered.conditions, len(lowered.inputs) + len(lowered.outputs)
        self.w = Writer(arrays + len(self.conditions.expected()))
        self.w.executable.first_parameter = FIRST_ARRAY + arrays
        self.check_parameters()
        self.choose_threads()
        self.memory = Memory(self.w, lowered, code, digest_of, len(pauses), capacity)
        self.expectations = [guard for guard in lowered.guards if varies_in_run(guard.size)]
        self.measured: frozenset[Atom] = frozenset()  # the symbols that have a value here
        self.gpu = _CPU  # that the latest commands were for
        self.undos: list[Group] = []

    def executable(self) -> Executable:
        w = self.w
        self.block(self.code.steps)
        w.executable.outputs = self.memory.outputs()
        w.body += w.stop_words(Status.DONE)
        if self.undos:
            w.executable.rollback, self.gpu = len(w.body), -1
            for number, undo in reversed(list(enumerate(self.undos))):
                w.forget()
                self.switch_to(undo.device)
                skip = w.jump_unless_less(w.size(number), Register.CHECKPOINTS)
                self.launch(undo)
                w.land(skip)
            w.body += w.stop_words(Status.DONE)
        return w.finish()

    def check_parameters(self) -> None:
        w = self.w
        for register, size in enumerate(self.conditions.expected(), w.executable.first_parameter):
            if isinstance(size, Sym) and w.executable.symbols.setdefault(str(size), register) == register:
                if is_size_symbol(size):
                    w.require(2, size, _MISFIT)
                continue
            for low, high in ((register, w.size(size)), (w.size(size), register)):
                w.prologue += [Op.REQUIRE, low, high, w.failure(_MISFIT), 0]
        for guard in self.conditions.guards:
            w.guard(guard)

    def choose_threads(self) -> None:
        """All of them if any kernel is worth sharing, else one."""
        w, works = self.w, [_work(*pair) for pair in self.code.calls.items() if pair[0].device == _CPU]
        largest = maximum([0, *(expected(work) if varies_in_run(work) else work for work in works)])
        shares = w.size(minimum([largest // tuning.WORTH_SHARING, 1]))
        others = w.compute(w.prologue, Op.MULTIPLY_ADD, Register.THREADS, w.size(1), w.size(-1))
        w.prologue += [Op.MULTIPLY_ADD, Register.THREADS, others, shares, w.size(1)]

    def block(self, steps: Sequence[Step]) -> None:
        measured = self.measured
        for step in steps:
            if isinstance(step, Transfer):
                self.transfer(step)
                continue
            if isinstance(step, Commit):
                self.w.body += self.w.stop_words(Status.COMMIT)
                continue
            self.switch_to(step.undo.device if isinstance(step, Checkpoint) else step.device)
            match step:
                case Group():
                    self.reserve(step)
                    self.launch(step)
                case Checkpoint():
                    self.undos.append(step.undo)
                    self.w.move(self.w.body, Register.CHECKPOINTS, self.w.size(len(self.undos)))
                case Control(primitive=Loop() as loop):
                    self.loop(loop, step)
                case Control(primitive=Measure() as measure):
                    self.measure(measure, step)
                case Control():
                    self.branch(step)
        self.measured = measured

    def switch_to(self, device: int) -> None:
        """Commands are for one device at a time. All steps inside a branch or loop are on the same one."""
        if device not in (_CPU, self.gpu):
            self.w.body += self.w.stop_words(Status.SUBMIT) if self.gpu != _CPU else []
            self.w.move(self.w.body, Register.DEVICE, self.w.size(device))
            self.gpu = device

    def reserve(self, group: Group) -> None:
        """A variable's own size is set only after it has been written, and a stack keeps its earlier rows."""
        x = group.write
        if isinstance(x.buffer, Variable):
            self.memory.reserve(x.buffer, x.region.offset + x.unbroadcast().size, kept=x.region.offset)
        else:
            self.memory.reserve(x.buffer, x.buffer.size)

    def launch(self, group: Group) -> None:
        w, call = self.w, self.code.calls[group]
        assert len(call.arguments) <= MAX_ARGUMENTS, "fusion bounds the size of a kernel"
        with w.provided(group.conditions):
            if group.device == _CPU:
                op, extra = Op.LAUNCH, [w.size(call.most_parts), *self.memory.scratch(call.scratch)]
            else:
                op, extra = Op.ENQUEUE, [w.size(self.pauses[group.device])]
                self.check_indices(group, call)
            arguments = [self.argument(argument, group.device) for argument in call.arguments]
            sizes = [w.size(size) for size in (call.tasks, _work(group, call), group.flops)]
            kernel = w.named(w.executable.kernels, (group.device, call.source.name))
            w.executable.launches[len(w.body)] = self.numbers[group]
            w.body += [op, kernel, *sizes, *extra, len(arguments), *arguments]

    def check_indices(self, group: Group, call: Call) -> None:
        """A GPU's kernels hold them in 32 bits."""
        sizes = [x.buffer.size for x in group.tensors] + [x for x in call.arguments if isinstance(x, int | Sym)]
        for size in sizes:
            if not isinstance(size, int) or abs(size) >= _GPU_INDEX_LIMIT:
                self.w.require(size, _GPU_INDEX_LIMIT - 1, _TOO_LARGE)
                self.w.require(1 - _GPU_INDEX_LIMIT, size, _TOO_LARGE)

    def argument(self, argument: Argument, device: int) -> int:
        w = self.w
        if isinstance(argument, BadIndex):
            return w.size(w.failure(Failure("index", argument.origin)))
        if isinstance(argument, Report):
            return (
                self.memory.of_register(Register.FAILURE) if device == _CPU else w.named(w.executable.reports, device)
            )
        return self.memory.address(argument, device) if isinstance(argument, Tensor) else w.size(argument)

    def transfer(self, step: Transfer) -> None:
        self.memory.reserve(step.target, step.target.size)
        target = self.memory.address(step.target.tensor, step.device)
        source = self.memory.address(step.source.tensor, step.source_device)
        self.copy(target, step.device, source, step.source_device, step.target.size * step.target.dtype.itemsize)

    def copy(self, target: int, target_device: int, source: int, source_device: int, size: Size) -> None:
        w = self.w
        request = target, w.size(target_device), source, w.size(source_device), w.size(size)
        for place, register in enumerate(request, Register.REQUEST):
            w.move(w.body, place, register)
        w.body += w.stop_words(Status.COPY)

    def scalar(self, x: Tensor, device: int) -> int:
        """A new register that holds a boolean or an int64."""
        w = self.w
        if x.buffer is IOTA:
            return w.compute(w.body, Op.MULTIPLY_ADD, w.size(x.region.offset), w.size(1), w.size(0))
        address = self.memory.address(x, device)
        if device == _CPU:
            return w.compute(w.body, Op.FETCH if x.dtype.itemsize == 8 else Op.FETCH_BYTE, address, w.size(0))
        self.copy(self.memory.of_register(result := w.register()), _CPU, address, device, x.dtype.itemsize)
        return result

    def measure(self, measure: Measure, step: Control) -> None:
        w = self.w
        values = [self.scalar(x, step.device) for x in step.scalars]
        for symbol, value in zip(measure.symbols, values, strict=True):
            w.move(w.body, w.size(symbol), value)
        w.forget()
        if measure.operands[-1].buffer is not IOTA:  # else it only hands sizes on, to a trip or to a branch's end
            self.now_measured(*measure.symbols)

    def now_measured(self, *sizes: Size) -> None:
        """Checks each expectation as soon as all its symbols have their values."""
        new = frozenset[Atom]().union(*map(measured_in, sizes)) - self.measured
        self.measured |= new
        for guard in self.expectations:
            if (symbols := measured_in(guard.size)) <= self.measured and symbols & new:
                self.w.guard(guard)

    def branch(self, step: Control) -> None:
        w = self.w
        to_else = w.jump_unless_less(w.size(0), self.scalar(step.scalars[0], step.device))
        self.block(step.blocks[0])
        to_end = w.jump()
        w.land(to_else)
        self.block(step.blocks[1])
        w.land(to_end)

    def loop(self, loop: Loop, step: Control) -> None:
        w, measured = self.w, self.measured
        counter, one = w.size(loop.counter), w.size(1)
        w.move(w.body, counter, w.size(0))
        w.forget()
        top = len(w.body)
        exits = [] if loop.trips is None else [w.jump_unless_less(counter, w.size(loop.trips))]
        exits += [w.jump_unless_less(w.size(0), self.scalar(going, step.device)) for going in step.scalars]
        self.now_measured(loop.counter, *(old.size for old, _ in loop.swaps))
        self.block(step.blocks[0])
        for old, new in loop.swaps:
            self.memory.swap(old, new)
        w.body += [Op.MULTIPLY_ADD, counter, counter, one, one]
        w.jump(top)
        w.land(*exits)
        self.measured = measured
